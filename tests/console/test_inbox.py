import re

from playwright.sync_api import expect
from temporalio.converter import DataConverter

from endstop import Budget, Client, Worker
from endstop.testing import call
from tests.console.agents import AGENTS, PLANS, REFUNDS
from tests.console.looking import HOSTILE, button, check_page, tab_to
from tests.console.site import wait
from tests.runs.test_reads import Zip, variant
from tests.support.runs import item_id

LONG_ID = 2**63 + 1


def card_of(page, run):
    return page.get_by_role("article").filter(has=page.get_by_role("link", name=run.id, exact=True))


def test_a_person_signs_in_and_approves_edits_denies_and_answers(site, page):
    page.refusals += ["401", "409"]
    labels = {"test": "deciding"}
    note = f"{HOSTILE} pay\u202eme\u200b{'long' * 60}"
    plain = site.start("plain", [call("refund", order=1, cents=6000)], ["Done."], labels=labels)
    edited = site.start("edited", [call("refund", order=LONG_ID, cents=9000, note=note)], ["Done."], labels=labels)
    denied = site.start("denied", [call("refund", order=3, cents=7000)], ["Done."], labels=labels)
    asking = site.start("asking", [call("ask_user", question="Which order?")], ["Done."], labels=labels)

    page.goto(f"{site.url}#/inbox?label=test%3Ddeciding")
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("The token isn't valid.")
    check_page(page)
    page.keyboard.type("the-shared-token\n")
    expect(page.get_by_role("article")).to_have_count(4)

    # By keyboard alone. The token is shared, so the first decision asks for a name.
    tab_to(page, button(card_of(page, plain), "Approve"))
    page.keyboard.press("Enter")
    expect(page.get_by_label("Your name")).to_be_focused()
    page.keyboard.type("first-line\n")
    expect(card_of(page, plain).get_by_text("Approved by first-line")).to_be_focused()

    card = card_of(page, edited)
    for text in ("desk", "test=deciding", "just now", "More than $50.", str(LONG_ID), HOSTILE, "payU+202EmeU+200B"):
        expect(card).to_contain_text(text)
    button(card, "Edit…").click()
    original = (box := card.get_by_label("Arguments")).input_value()
    assert "pay\\u202Eme" in original
    for wrong, reason in (("nine", "must be JSON"), ("-5", "greater than 0")):
        box.fill(original.replace("9000", wrong))
        button(card, "Approve as edited").click()
        expect(card.get_by_role("alert")).to_contain_text(reason)
        expect(box).to_have_value(original.replace("9000", wrong))
    check_page(page)
    box.fill(original.replace("9000", "4500"))
    button(card, "Approve").click()
    expect(card.get_by_role("alert")).to_contain_text("You have changed the arguments")
    button(card, "Approve as edited").click()

    button(card := card_of(page, denied), "Deny…").click()
    page.keyboard.type("Out of warranty.")
    button(card, "Deny").click()
    (card := card_of(page, asking)).get_by_label("Your answer").fill("1042")
    button(card, "Answer").click()
    expect(page.get_by_text("0 waiting", exact=True)).to_be_visible()

    assert [wait(run.result()).parsed for run in (plain, edited, denied, asking)] == ["Done."] * 4
    decided = [site.events(run.id, "decided")[0] for run in (plain, edited, denied, asking)]
    assert {each.by for each in decided} == {"first-line"}
    assert [each.text or each.decision for each in decided] == ["approved", "approved", "Out of warranty.", "1042"]
    assert (LONG_ID, 4500, note) in REFUNDS
    button(page, "Clear settled").click()
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    button(page, "Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_what_others_do_meanwhile_disturbs_nobody(site, page, visit):
    page.refusals += ["401"]
    labels, plan = {"tenant": "acme", "test": "others"}, ([call("refund", order=4, cents=6000)], ["Done."])
    first = site.start("first", *plan, labels=labels)
    visit("/inbox?label=test%3Dothers", token="lead-token")
    assert "token" not in page.url
    expect(card_of(page, first)).to_be_visible()
    second = site.start("second", *plan, labels=labels)
    button(card := card_of(page, second), "Deny…").click()
    page.keyboard.type("Half a thought")
    (approve := button(card, "Approve")).hover()
    place = approve.bounding_box()

    wait(first.deny(wait(item_id(first, "call_1")), by="night-shift"))
    wait(second.steer("Don't refund it after all!"))
    site.start("third", *plan, labels=labels)
    expect(card_of(page, first)).to_contain_text("Denied by night-shift")
    expect(card).to_contain_text("New message")
    expect(page.get_by_role("article")).to_have_count(3)
    assert approve.bounding_box() == place
    expect(card.get_by_label("Reason")).to_be_focused()

    # Nobody approves past a message that they haven't been shown.
    approve.click()
    expect(card).to_contain_text("Don't refund it after all!")
    assert wait(second.status()).state == "needs_approval"

    page.context.clear_cookies()
    page.get_by_label("Token").fill("lead-token")
    button(page, "Sign in").click()
    expect(card.get_by_label("Reason")).to_have_value("Half a thought")
    button(card, "Deny").click()
    wait(second.result())
    assert site.events("second", "decided")[0].by == "acme-lead"

    visit("/inbox?label=test%3Dothers", token="viewer-token")
    expect(page.get_by_role("article")).to_have_text([re.compile("third.*but not decide it", re.DOTALL)])
    expect(button(page, "Approve")).to_have_count(0)
    page.get_by_role("link", name="third").click()
    expect(page.get_by_role("region", name="Steps")).to_contain_text("refund needs approval")
    expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)


def test_the_inbox_tells_of_a_paused_run_and_of_one_that_it_cannot_read(site, page, visit):
    labels, plan = {"test": "held"}, [call("refund", order=5, cents=6000)]
    paused = site.start("held", plan, ["Done."], labels=labels)
    visit("/inbox?label=test%3Dheld")
    expect(card_of(page, paused)).to_be_visible()
    wait(paused.pause())
    expect(card_of(page, paused)).to_contain_text("its run is paused")

    PLANS["Handle a secret."] = (plan, ["Done."])
    secret = Client(
        variant(site.client, data_converter=DataConverter(payload_codec=Zip())).temporal, task_queue="secret"
    )
    wait((worker := Worker(secret, AGENTS)).__aenter__())
    try:
        run = wait(secret.start("desk", "Handle a secret.", labels=labels))
        expect(page.get_by_text("1 encrypted run may be waiting")).to_be_visible()
        wait(secret.delete(run.id, force=True))
    finally:
        wait(worker.__aexit__(None, None, None))


def test_a_person_raises_a_budget(site, page, visit):
    page.refusals += ["401", "409"]
    agent = AGENTS[0].with_(budget=Budget(max_llm_calls=1, on_max="ask"))
    labels = {"tenant": "acme", "test": "budget"}
    run = site.start("unfunded", [call("refund", order=8, cents=100)], ["Done."], agent=agent, labels=labels)
    visit("/inbox?label=test%3Dbudget&kind=budget", token="lead-token")
    for text in ("More budget", "The run has reached max_llm_calls=1.", "Next: refund (1)."):
        expect(card := card_of(page, run)).to_contain_text(text)
    expect(card.get_by_role("cell")).to_have_text(["1", "1", "2"])
    check_page(page)
    button(card, "Edit…").click()
    card.get_by_label("Model calls").fill("1")
    button(card, "Approve as edited").click()
    expect(card).to_contain_text("be more than 1")
    card.get_by_label("Model calls").fill("5")
    button(card, "Approve as edited").click()
    expect(card).to_contain_text("Approved with changes by acme-lead")
    assert wait(run.result()).ending == "success"

"""What a page says of the things that were sent: after a reload, in a second tab, for a second user, with no worker."""

import re
import threading
from contextlib import contextmanager

from playwright.sync_api import expect

from endstop import Budget, Client, Worker
from endstop.testing import call
from tests.console.agents import AGENTS, PLANS, REFUNDS, picture
from tests.console.looking import button, check_page, until
from tests.console.site import TOKEN, wait
from tests.console.test_inbox import card_of

NO_WORKER = "No worker is running, so"
KEPT = """() => new Promise((resolve) => {
    indexedDB.open(`endstop:${location.pathname}`).onsuccess = ({ target }) => {
        const request = target.result.transaction("kept").objectStore("kept").getAll();
        request.onsuccess = () => resolve(JSON.stringify(request.result));
    };
})"""


@contextmanager
def working(client):
    wait((worker := Worker(client, AGENTS, heartbeat_timeout=30, drain_timeout=0.1, wait_for_code=0)).__aenter__())
    try:
        yield
    finally:
        wait(worker.__aexit__(None, None, None))


def start(client, id, *plan, **options):
    PLANS[input := f"Handle {id}."] = plan
    return wait(client.start("desk", input, id=id, **options))


def lose_first_reply(page, url):
    """The server gets the request, and the page never hears of that. Returns the bodies of all that were sent."""
    bodies = []

    def handle(route):
        bodies.append(route.request.post_data_json)
        if len(bodies) > 1:
            return route.continue_()
        route.fetch()
        return route.abort()

    page.refusals.append("ERR_FAILED")
    page.context.route(url, handle)
    return bodies


def test_with_no_worker_nothing_is_shown_as_done_and_every_browser_reads_the_same(site, page, visit, browser):
    away, labels = Client(site.client.temporal, task_queue="away"), {"tenant": "acme", "test": "away"}
    with working(away):
        plain, edited = (
            start(away, id, [call("refund", order=21, cents=6000)], ["Done."], labels=labels)
            for id in ("away-plain", "away-edited")
        )
        writing = start(away, "away-writing", ["Half a", threading.Event()], labels=labels)
        visit("/inbox?label=test%3Daway", token="lead-token")
        expect(page.get_by_role("article")).to_have_count(2)
        other = browser.new_page()
        other.goto(f"{site.url}#/runs/away-writing?token={TOKEN}")
        expect(other.locator(".live")).to_contain_text("Half a")

    button(card_of(page, plain), "Approve").click()
    button(card := card_of(page, edited), "Edit…").click()
    card.get_by_label("Arguments").fill(wrong := '{"order": 21, "cents": -5}')
    button(card, "Approve as edited").click()

    expect(other.get_by_text(NO_WORKER)).to_be_visible()
    expect(other.locator(".pulse:visible")).to_have_count(0)
    other.get_by_label("Tell the model something").fill("Be brief.")
    button(other, "Steer").click()
    button(other, "Cancel…").click()
    button(other, "Cancel the run").click()
    underway = [re.compile("Steering.*Accepted.*Be brief"), re.compile("Cancel.*Accepted, and not yet done")]
    expect(other.locator(".underway > li")).to_have_text(underway)
    other.reload()
    expect(other.locator(".underway > li")).to_have_text(underway)
    expect(button(other, "Cancel…")).to_have_count(0)

    for _ in range(2):
        expect(card_of(page, plain)).to_contain_text("Accepted, and waiting for a worker: approved by")
        expect(card).to_contain_text("waiting for a worker: approved with changes")
        expect(card.get_by_label("Arguments")).to_be_hidden()
        expect(page.get_by_text("0 waiting, 2 accepted")).to_be_visible()
        expect(page.get_by_text(NO_WORKER)).to_be_visible()
        expect(button(page, "Approve")).to_have_count(0)
        check_page(page)
        page.reload()
    expect(page.get_by_text(NO_WORKER)).to_be_visible()

    with working(away):
        expect(card_of(page, plain).locator(".outcome")).to_have_text("Approved by acme-lead")
        expect(card.get_by_role("alert")).to_contain_text("greater than 0")
        expect(card.get_by_label("Arguments")).to_have_value(wrong)
        expect(card.get_by_label("Arguments")).to_be_visible()
        expect(page.get_by_text(NO_WORKER)).to_have_count(0)
        card.get_by_label("Arguments").fill('{"order": 21, "cents": 4321}')
        button(card, "Approve as edited").click()
        expect(card.locator(".outcome")).to_have_text("Approved with changes by acme-lead")
        expect(card.locator(".changes")).to_contain_text("4321")
        expect(card.locator(".problem")).to_be_empty()
        assert wait(edited.result()).parsed == "Done." and (21, 4321, "") in REFUNDS
        # The step that the first worker left is given up only after its heartbeats have stopped for long enough.
        expect(other.get_by_text(NO_WORKER)).to_have_count(0)
        expect(other.locator(".underway > li").filter(has_text="Steering")).to_have_count(0)
        wait(away.delete(writing.id, force=True))
    other.close()


def test_nothing_is_lost_doubled_or_reordered_by_a_lost_reply_an_outage_or_a_closed_tab(site, page, visit):
    never, labels = threading.Event(), {"tenant": "acme"}
    site.start("shaky", [call("refund", order=22, cents=6000)], ["So far", never], labels=labels)
    visit("/runs/shaky", token="lead-token")
    approvals = lose_first_reply(page, "**/approve")
    button(page, "Approve").click()
    until(page, lambda: len(approvals) == 2)
    expect(page.locator(".live")).to_contain_text("So far")
    expect(page.locator(".underway > li, .item")).to_have_count(0)

    page.context.route("**/steer", lambda route: route.abort())
    page.locator("input[type=file]").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": picture()})
    for text in ("First.", "Second."):
        page.get_by_label("Tell the model something").fill(text)
        button(page, "Steer").click()
        expect(page.locator(".underway")).to_contain_text(text)
    page.reload()
    (second := page.context.new_page()).goto(page.url)
    for tab in (page, second):
        unsent = [re.compile("Not sent yet.*First.*a.png"), re.compile("Sending.*Second")]
        expect(tab.locator(".underway > li")).to_have_text(unsent)
    page.goto("about:blank")
    steering = lose_first_reply(page, "**/steer")
    expect(second.locator(".underway > li")).to_have_count(0)
    assert steering[0] == steering[1] and len(steering) == 3
    steered = site.events("shaky", "steered")
    assert [(each.text[:6], len(each.files)) for each in steered] == [("First.", 1), ("Second", 0)]
    assert site.events("shaky", "signal_refused") == []
    expect(second.locator("#connection")).to_be_empty()

    button(second, "Cancel…").click()
    button(second, "Cancel the run").click()
    expect(second.get_by_role("region", name="Result")).to_contain_text("So far")
    expect(second.locator(".underway > li")).to_have_count(0)


def test_all_that_was_one_users_goes_from_every_tab_when_another_comes(site, page, visit):
    page.refusals += ["401"]
    plan = [call("refund", order=23, cents=6000)], ["Done."]
    runs = {each: site.start(f"of-{each}", *plan, labels={"shop": each}) for each in ("north", "south")}

    def type_a_reason(tab, shop):
        button(card_of(tab, runs[shop]), "Deny…").click()
        tab.get_by_label("Reason").fill(f"Secret of the {shop}")
        until(tab, lambda: f"Secret of the {shop}" in tab.evaluate(KEPT))

    def has_only(tab, shop):
        expect(tab.get_by_role("article").get_by_role("link")).to_have_text([f"of-{shop}"])
        expect(tab.get_by_label("Reason")).to_have_value("")
        assert "Secret" not in tab.evaluate(KEPT)

    visit("/inbox", token="north-token")
    type_a_reason(page, "north")
    (second := page.context.new_page()).goto(f"{site.url}#/runs/of-north")
    expect(second.get_by_label("Reason")).to_have_value("Secret of the north")

    # Both principals are called "sam".
    page.goto(f"{site.url}#/inbox?token=south-token")
    for tab in (page, second):
        has_only(tab, "south")
    assert "north" not in second.url

    # No tab hears of this sign-in, so it is the server that stops them.
    type_a_reason(page, "south")
    page.context.request.post(f"{site.url}v1/session", data={"token": "north-token"})
    for tab in (page, second):
        has_only(tab, "north")

    type_a_reason(second, "north")
    button(page, "Sign out").click()
    for tab in (page, second):
        expect(tab.get_by_role("heading", name="Sign in")).to_be_visible()
        assert "north" not in tab.content() + tab.evaluate(KEPT)
    page.get_by_label("Token").fill("south-token")
    button(page, "Sign in").click()
    has_only(second, "south")


def test_a_long_inbox_has_the_oldest_first_a_next_page_and_a_search(site, page, visit):
    labels = {"test": "many"}
    calls = [call("refund", order=5000 + each, cents=6000) for each in range(50)]
    site.start("many", calls, agent=AGENTS[0].with_(budget=Budget(max_tool_calls=50)), labels=labels)
    visit("/inbox?label=test%3Dmany")
    expect(page.get_by_text("50 waiting")).to_be_visible()
    newest = site.start("many-newest", [call("ask_user", question="Which colour?")], labels=labels)
    expect(page.get_by_text("51 waiting")).to_be_visible()
    expect(page.get_by_role("article")).to_have_count(50)
    page.get_by_role("link", name="Next page").click()
    expect(page.get_by_role("article")).to_have_text([re.compile("Which colour")])
    page.get_by_label("Search").fill("REFUND 5017")
    page.keyboard.press("Enter")
    expect(page.get_by_role("article")).to_have_text([re.compile("order5017")])
    check_page(page)
    for id in ("many", newest.id):
        wait(site.client.get(id).cancel())

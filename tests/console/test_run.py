import re
import threading

from playwright.sync_api import expect

from endstop.models import ModelError
from endstop.testing import call, reasoning
from tests.console.agents import PLANS, REFUNDS
from tests.console.looking import HOSTILE, button, check_page, set_hidden, until
from tests.console.site import TEMPORAL_UI, wait
from tests.support.runs import item_id


def confirm(page, opener, verb):
    button(page, opener).click()
    button(page.get_by_role("dialog"), verb).click()


def test_a_run_is_watched_steered_cancelled_retried_undone_and_forked(site, page, visit):
    more, never = threading.Event(), threading.Event()
    PLANS["Check the warranty."] = [["It has two years."]]
    lookups = [call("fetch_evidence"), call("look_up", query=HOSTILE), call("researcher", task="Check the warranty.")]
    plan = [["Let me 🔎 look. ", more, HOSTILE, *lookups], [call("refund", order=7, cents=6000)], ["Half of", never]]
    run = site.start("order/7", *plan)
    visit("/runs/order%2F7")
    steps, side = page.get_by_role("region", name="Steps"), page.get_by_label("About the run")
    expect(steps).to_contain_text("Let me 🔎 look.")
    expect(page.locator(".controls > :visible")).to_have_text(["Pause", "Cancel…"])

    button(page, "Pause").click()
    expect(button(page, "Resume")).to_be_focused()
    page.get_by_label("Tell the model something").fill("Be kind.")
    page.keyboard.press("Enter")
    expect(steps).to_contain_text("Be kind.")
    more.set()
    button(page, "Resume").click()
    expect(steps.get_by_role("article")).to_contain_text("More than $50.")
    expect(steps.get_by_text(f"Let me 🔎 look. {HOSTILE}")).to_have_count(1)
    steps.locator("summary", has_text="look_up").click()
    expect(steps).to_contain_text(f"Found: {HOSTILE}")
    expect(steps.get_by_role("img", name="tank.png")).to_have_js_property("naturalWidth", 160)
    with page.expect_download() as download:
        steps.get_by_role("link", name="receipt.pdf").click()
    assert download.value.path().read_bytes().startswith(b"%PDF")
    expect(side.get_by_role("meter", name="Model calls")).to_have_attribute("max", "12")
    expect(side.get_by_role("meter", name="Model calls")).to_have_attribute("value", "2")
    expect(side.get_by_role("link", name="researcher")).to_have_attribute("href", "#/runs/order%2F7%2Fcall_3")
    in_temporal = f"{TEMPORAL_UI}/namespaces/default/workflows/order%2F7"
    expect(side.get_by_role("link", name="Temporal UI")).to_have_attribute("href", in_temporal)
    check_page(page)

    wait(run.approve(wait(item_id(run, "call_4")), by="night-shift"))
    expect(steps).to_contain_text("Approved by night-shift")
    expect(steps.get_by_role("article")).to_have_count(0)
    expect(page.get_by_label("Effects")).to_contain_text(re.compile(r"refundorder: 7.*\"done"))
    expect(steps).to_contain_text("Half of")
    confirm(page, "Cancel…", "Go back")
    assert wait(run.status()).state == "running"
    confirm(page, "Cancel…", "Cancel the run")
    expect(page.get_by_label("Result")).to_contain_text("cancelled")
    expect(page.locator(".controls > :visible")).to_have_text(["Retry…", "Fork…", "Undo…"])

    PLANS["Handle order/7."] = [["All is settled."]]
    button(page, "Retry…").click()
    page.get_by_role("dialog").get_by_label("Model calls").fill("20")
    check_page(page)
    button(page, "Retry").click()
    expect(page.get_by_label("Result")).to_contain_text("All is settled.")
    expect(page.get_by_role("heading", level=1)).to_have_text("order/7/retry")
    expect(side).to_contain_text("1 of 20")
    confirm(page, "Undo…", "Undo the effects")
    expect(page.get_by_role("heading", level=1)).to_have_text("order/7/retry/undo")
    expect(page.get_by_label("Result")).to_be_visible()
    assert REFUNDS.count(("taken back", 7)) == 1

    page.goto(f"{site.url}#/runs/order%2F7")
    expect(page.get_by_label("Effects")).to_contain_text(re.compile("refundorder: 7.*undone"))
    expect(button(page, "Undo…")).to_be_hidden()
    button(page, "Fork…").click()
    page.get_by_label("Step, from 1 to 3").fill("2")
    button(page, "Fork").click()
    expect(page.locator(".banner")).to_contain_text("A fork of order/7 at step 2")
    expect(steps).to_contain_text("A rehearsal")
    until(page, lambda: site.open_streams == 0)


def test_live_text_outlasts_a_hidden_tab_a_restart_and_a_failed_call(site, page, visit):
    page.refusals += ["ERR_"]
    gates = [threading.Event() for _ in range(4)]
    tries = iter(
        [
            ["One 🙂", gates[0], " two", gates[1], " three", gates[2], ModelError("transient", "Lost.", retry_after=0)],
            ["Anew.", call("submit_output", reply="Yes"), gates[3]],
        ]
    )
    site.start("streaming", lambda request: next(tries), agent="judge")
    visit("/runs/streaming")
    steps, live = page.get_by_role("region", name="Steps"), page.locator(".live .prose:not(.reasoning)")
    expect(live).to_have_text("One 🙂")

    set_hidden(page, True)
    until(page, lambda: site.open_streams == 0)
    gates[0].set()
    set_hidden(page, False)
    expect(live).to_have_text("One 🙂 two")

    site.stop_serving()
    try:
        expect(page.get_by_text("Reconnecting…")).to_be_visible()
        gates[1].set()
    finally:
        site.serve()
    expect(live).to_have_text("One 🙂 two three")
    expect(page.get_by_text("Reconnecting…")).to_be_hidden()

    gates[2].set()
    expect(live).to_have_text("Anew.")
    expect(page.locator(".live")).to_contain_text('{"reply":"Yes"}')
    gates[3].set()
    expect(page.get_by_label("Result")).to_contain_text("replyYes")
    kinds = ["input", "model 1", "model 2", "end"]
    expect(steps.locator(".kind")).to_have_text(kinds)
    expect(steps).not_to_contain_text("three")


def test_reasoning_is_shown_while_it_is_written_and_is_then_folded(site, page, visit):
    go = threading.Event()
    site.start("thinking", [reasoning(HOSTILE), go, "Done."], agent="reader")
    visit("/runs/thinking")
    expect(page.locator(".live .reasoning")).to_have_text(HOSTILE)
    go.set()
    steps = page.get_by_role("region", name="Steps")
    steps.locator("summary", has_text="Reasoning").click()
    expect(steps.locator("details", has_text="Reasoning")).to_contain_text(HOSTILE)
    check_page(page)


def test_a_long_journal_is_paged_and_only_part_of_it_is_in_the_page(site, page, visit):
    # Calls to a tool that isn't there are the quickest way to many events.
    rounds = [[call(f"tool_{round}_{number}") for number in range(60)] for round in range(10)]
    go = threading.Event()
    site.start("long", [go, *rounds[0]], *rounds[1:], ["The end."], agent="reader")
    visit("/runs/long")
    steps, rows = page.get_by_role("region", name="Steps"), page.locator(".rows > li")
    expect(steps).to_contain_text("Handle long.")
    go.set()
    expect(rows.last).to_have_text(re.compile("success"))
    expect(page.get_by_label("Result")).to_be_in_viewport()
    assert rows.count() == 500
    page.reload()
    expect(page.get_by_label("Result")).to_be_in_viewport()
    assert 100 < rows.count() <= 250

    def shown():
        return [int(each) for each in rows.evaluate_all("all => all.map(row => row.dataset.cursor)")]

    seen = set(shown())
    while (earlier := button(steps, "Show earlier")).is_visible():
        first = shown()[0]
        earlier.click()
        expect(rows.first).not_to_have_attribute("data-cursor", str(first))
        expect(page.locator(f"[data-cursor='{first}']")).to_be_in_viewport()
        cursors = shown()
        assert len(cursors) <= 500 and cursors == sorted(set(cursors))
        seen |= set(cursors)
    assert seen >= {event.cursor for event in site.events("long", "tool_ended")}
    button(steps, "Go to the latest").click()
    expect(rows.last).to_have_text(re.compile("success"))
    button(steps, "Go to the start").click()
    expect(steps.get_by_text("Handle long.")).to_be_in_viewport()
    last = shown()[-1]
    button(steps, "Show later").click()
    expect(rows.last).not_to_have_attribute("data-cursor", str(last))

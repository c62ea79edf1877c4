"""Finding a bad run or turn, and retrying, forking and undoing it. The models are scripted."""

import os
import re
from contextlib import ExitStack
from itertools import count

import pytest
from playwright.sync_api import expect

from endstop import AgentConfig, Budget, Client, Quota, Worker, tool
from endstop.models import ModelError
from endstop.testing import ScriptedModel, call, cited
from tests.console import site as sites
from tests.console.agents import MODEL, PLANS, PRICES, REFUNDS, look_up, refund
from tests.console.looking import HOSTILE, button, check_page, until
from tests.console.office import entered
from tests.console.site import wait
from tests.support.databases import eventually, outlive_retention

FAILURE = ModelError("config", "No key.")
# The hotels whose cancellations fail, and each cancellation that was tried.
CLOSED, CANCELLED = set(), []


def cancel_room(hotel: str) -> None:
    CANCELLED.append(hotel)
    if hotel in CLOSED:
        raise ConnectionError(f"{hotel} doesn't answer.")


@tool(undo=cancel_room)
def book_room(hotel: str) -> str:
    return "Booked."


@tool
def send_mail(to: str) -> str:
    return "Sent."


@tool(read_only=True, deferred=True)
def weather(city: str) -> str:
    """The weather in a city."""
    return "Rain."


trips = AgentConfig(
    name="trips",
    model=MODEL,
    prices=PRICES,
    tools=[look_up, refund, book_room, send_mail],
    budget=Budget(max_duration=600),
)
GUIDE = ScriptedModel(
    call("find_tools", query="weather"),
    [call("weather", city="Oslo"), call("weather", city="Bergen")],
    ["**Rain** in Oslo. ", cited("Bring a coat.", "https://example.org/oslo", title=HOSTILE)],
)
guide = AgentConfig(name="guide", model=GUIDE.name, tools=[weather], budget=Budget(max_tool_calls=1))


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    """One with a database, which would otherwise archive the runs of all the other tests."""
    folder = tmp_path_factory.mktemp("mending")
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "OTEL_", "ENDSTOP_STREAM"))]:
                patch.delenv(name)
            (profiles := folder / "temporal.toml").touch()
            patch.setenv("TEMPORAL_CONFIG_FILE", str(profiles))
            patch.setenv("ENDSTOP_DATABASE_URL", f"sqlite:///{folder}/endstop.db")
            patch.setattr(sites, "AGENTS", [trips, guide])
            site = sites.Site(folder, stack)
        yield site


def confirm(page, opener, verb):
    button(page, opener).click()
    button(page.get_by_role("dialog"), verb).click()


def await_listed(site, number, **filters):
    async def are_listed():
        return len([run async for run in site.client.list(**filters)]) == number

    wait(eventually(are_listed))


def test_failures_are_found_and_a_turn_is_forked_undone_and_retried(site, page, visit):
    for id, plan in {"old-1": [[FAILURE]], "fine-1": [["Done."]]}.items():
        wait(site.start(id, *plan, agent="trips").result())
    wait(outlive_retention(site.client, "old-1"))
    PLANS.update({"Hello.": [["Good day."]], "Pay me.": [[call("refund", order=31, cents=5)], [FAILURE]]})
    chat = site.client.conversation("talk", "trips")
    for id, text in {"m1": "Hello.", "m2": "Pay me."}.items():
        wait(wait(chat.send(text, id=id)).result())
    await_listed(site, 2, failed=True)

    visit("/runs?range=1h")
    rows = page.get_by_role("table", name="Runs").locator("tbody tr")
    page.get_by_label("Id, or its start").fill("old")
    page.keyboard.press("Enter")
    expect(rows).to_have_text([re.compile("old-1")])
    expect(page.get_by_role("combobox", name="Started")).to_have_value("all")
    page.get_by_label("Id, or its start").fill("")
    page.get_by_role("combobox", name="Ending").select_option(label="Any failure")
    expect(rows).to_have_text([re.compile("talk.*1 failed turn"), re.compile("old-1")])
    rows.first.hover()
    site.start("new-1", [FAILURE], agent="trips")
    expect(rows).to_have_count(3)
    check_page(page)
    rows.get_by_role("link", name="old-1").click()
    expect(page.get_by_label("Result")).to_contain_text("No key.")
    page.go_back()
    page.get_by_role("combobox", name="Ending").select_option(label="a turn: invalid config")
    expect(rows).to_have_count(1)
    rows.get_by_role("link").click()

    steps, banner = page.get_by_role("region", name="Steps"), page.locator(".banner")
    expect(steps.get_by_role("link", name="Retry, fork or undo this turn")).to_have_count(1)
    page.get_by_label("Failed turns").get_by_role("link", name="Pay me.").click()
    expect(page.get_by_label("Result")).to_contain_text("No key.")
    expect(steps).not_to_contain_text("Good day.")
    check_page(page)
    confirm(page, "Fork…", "Fork")
    expect(steps.locator("summary", has_text="refund")).to_contain_text("rehearsed")
    banner.get_by_role("link", name="talk, turn m2").click()
    confirm(page, "Undo…", "Undo the effects")
    expect(page.locator(".heading")).to_contain_text("all undone")
    banner.get_by_role("link", name="talk, turn m2").click()
    PLANS["Pay me."] = [["It is settled."]]
    confirm(page, "Retry…", "Retry")
    expect(page.get_by_label("Result")).to_contain_text("It is settled.")
    banner.get_by_role("link", name="talk, turn m2").click()
    expect(banner).to_contain_text(re.compile(r"It was retried as talk, turn retry@\d+ success"))
    expect(page.locator(".controls > :visible")).to_have_text(["Fork…"])
    assert [each for each in REFUNDS if 31 in each] == [(31, 5, ""), ("taken back", 31)]


def test_a_turns_retry_that_awaits_a_worker_is_no_error_and_then_appears(site, page, visit):
    page.refusals += ["404"]
    client = Client(site.client.temporal, task_queue="night")
    PLANS["Are you there?"] = [[FAILURE]]
    with entered(Worker(client, [trips], drain_timeout=0.1)):
        wait(wait(client.conversation("night", "trips").send("Are you there?", id="m1")).result())
    visit("/runs/night?message=never-sent")
    expect(page.get_by_text("There is no such turn")).to_be_visible()
    visit("/runs/night?message=m1")
    confirm(page, "Retry…", "Retry")
    expect(page.get_by_text("This turn hasn't begun yet")).to_be_visible()
    expect(page.get_by_text("No worker is running")).to_be_visible()

    PLANS["Are you there?"] = [["I am."]]
    with entered(Worker(client, [trips], drain_timeout=0.1)):
        expect(page.get_by_label("Result")).to_contain_text("I am.")
        expect(page.locator(".no-worker:visible, .notice:visible")).to_have_count(0)
        page.get_by_role("link", name="night", exact=True).click()
        expect(page.get_by_label("Failed turns")).to_contain_text("It has been retried.")


def test_a_run_that_failed_is_forked_on_a_phone_and_compared(site, page, visit):
    wait(site.start("keyless", [call("look_up", query="Oslo")], [FAILURE], agent="trips").result())
    PLANS["Handle keyless."] = [[call("look_up", query="Oslo")], ["Found it."]]
    page.set_viewport_size({"width": 375, "height": 600})
    visit("/runs/keyless")
    button(page, "Fork…").click()
    expect(button(page, "Fork")).to_be_in_viewport(ratio=1)
    button(page, "Fork").click()
    page.get_by_role("link", name="Compare the two").click()
    halves = page.locator(".pair", has_text="Step 2").locator(".half")
    expect(halves).to_contain_text(["It ended with no reply at this step.", "Found it."])


def test_a_fork_has_its_originals_step_numbers_and_stands_beside_it(site, page, visit):
    first = [[call("look_up", query="Oslo")], [call("book_room", hotel="Harbour"), call("look_up", query="Trains")]]
    wait(site.start("trip", *first, [call("send_mail", to="ann")], ["Ann knows."], agent="trips").result())
    PLANS["Handle trip."] = [*first, [call("send_mail", to=HOSTILE)], ["Bo knows."]]
    visit("/runs/trip")
    button(page, "Fork…").click()
    page.get_by_label("Step, from 1 to 4").fill("2")
    page.get_by_role("dialog").get_by_label("Instructions").fill("Tell Bo.")
    button(page, "Fork").click()

    steps = page.get_by_role("region", name="Steps")
    expect(page.get_by_label("Result")).to_contain_text("Bo knows.")
    page.reload()
    expect(steps.locator(".of-model .kind")).to_have_text(["model 2", "model 3", "model 4"])
    for name, mark in {"book_room": "rehearsed", "look_up": "ok", "send_mail": "rehearsed, no result"}.items():
        expect(steps.locator("summary", has_text=name).locator(".badge")).to_have_text(mark)
    steps.get_by_text("Step 1, kept from the original").click()
    expect(steps.locator(".kept")).to_contain_text('look_upquery: "Oslo"')
    check_page(page)

    page.get_by_role("link", name="Compare the two").click()
    expect(page.locator(".verdict")).to_have_text("They part at step 3, where they make different calls.")
    titles = ["Instructionsdiffers", "Step 2same", "Step 3differs", "Step 4differs", "Outcome"]
    expect(page.locator(".pair > h2")).to_have_text(titles)
    expect(page.locator(".pair", has_text="Step 4").locator(".half")).to_contain_text(["Ann knows.", "Bo knows."])
    check_page(page)

    page.go_back()
    button(page, "Fork…").click()
    page.get_by_label("Step, from 2 to 4").fill("4")
    button(page, "Fork").click()
    expect(steps.locator(".of-model .kind")).to_have_text(["model 4"])
    await_listed(site, 2, id_prefix="trip/fork-")
    page.goto(f"{site.url}#/runs/trip")
    expect(page.get_by_label("Related runs").get_by_role("link")).to_have_text(["Fork at step 2", "Compare"])
    page.goto(f"{site.url}#/runs?id=trip%2F")
    expect(page.locator(".runs .name")).to_contain_text(["fork, rehearsal"] * 2)


def test_an_undo_says_what_still_stands_and_can_be_finished(site, page, visit):
    CLOSED.add("Fjord")
    calls = [call("book_room", hotel="Park"), call("book_room", hotel="Fjord"), call("send_mail", to="cy")]
    wait(site.start("booking", *([each] for each in calls), [FAILURE], agent="trips").result())
    visit("/runs/booking")
    confirm(page, "Undo…", "Undo the effects")
    heading, result = page.locator(".heading"), page.get_by_label("Result")
    expect(heading).to_contain_text("undo failed")
    page.reload()
    expect(heading).to_contain_text("undo failed")
    expect(page.locator("#screen")).not_to_contain_text("success")
    expect(page.locator(".of-undo")).to_contain_text(['"Fjord"undo failed', '"Park"undone'])
    expect(result.locator(".standing")).to_contain_text(["Fjord doesn't answer.", 'to: "cy"'])
    check_page(page)

    page.locator(".banner").get_by_role("link", name="booking").click()
    expect(page.locator(".banner")).to_contain_text("It has had an undo.")
    button(page, "Undo…").click()
    expect(page.get_by_role("dialog").locator(".call")).to_contain_text(["cy", "Fjord"])
    page.get_by_label("Call each undo that failed again").check()
    check_page(page)

    def lose_the_reply(route):
        wait(site.client.get(route.fetch().json()["undo_id"]).result())
        route.abort()

    page.refusals += ["ERR_FAILED"]
    page.route("**/undo", lose_the_reply, times=1)
    button(page, "Undo the effects").click()
    expect(heading).to_contain_text("booking/undo-2undo failed")
    assert CANCELLED.count("Fjord") == 2

    CLOSED.clear()
    button(page, "Undo the rest…").click()
    page.get_by_label("Call each undo that failed again").check()
    button(page, "Undo the effects").click()
    expect(heading).to_contain_text("booking/undo-3partly undone")
    expect(result).to_contain_text("2 of 3 effects undone")
    assert CANCELLED.count("Park") == 1

    PLANS["Handle booking."] = [["Settled."]]
    page.locator(".banner").get_by_role("link", name="booking").click()
    button(page, "Retry…").click()
    page.get_by_label("Working time in seconds").fill("1200")
    page.get_by_label("Deadline in seconds").fill("1800")
    button(page, "Retry").click()
    expect(result).to_contain_text("Settled.")
    budget = site.events("booking/retry", "run_started")[0].budget
    assert (budget.max_duration, budget.deadline) == (1200, 1800)
    expect(button(page, "Undo…")).to_be_visible()

    wait((mail := site.start("mail", [calls[2]], ["Done."], agent="trips")).result())
    wait(mail.undo())
    page.goto(f"{site.url}#/runs/mail%2Fundo")
    expect(heading).to_contain_text("nothing undone")


def test_a_tenants_staff_retry_and_fork_with_no_worker_and_a_viewer_only_follows_the_links(site, page, visit):
    client = Client(site.client.temporal, task_queue="unattended")

    async def fail():
        async with Worker(client, [trips]):
            await (await client.start("trips", "Hold on.", id="alone", labels={"tenant": "acme"})).result()

    PLANS["Hold on."] = [[FAILURE]]
    wait(fail())
    visit("/runs/alone", token="lead-token")
    banner = page.locator(".banner")
    for verb, words in {"Fork": "A fork of alone at step 1.", "Retry": "A retry of alone."}.items():
        confirm(page, f"{verb}…", verb)
        expect(banner).to_contain_text(words)
        banner.get_by_role("link", name="alone").click()
    await_listed(site, 2, id_prefix="alone/")
    visit("/runs/alone", token="viewer-token")
    expect(page.get_by_label("Related runs").locator("li")).to_contain_text(["Retryrunning", "Fork at step 1running"])
    expect(page.locator(".controls > :visible")).to_have_count(0)
    page.get_by_role("link", name="Compare").click()
    expect(page.locator(".verdict")).to_have_text("One of them is still running.")


def test_steps_show_searches_citations_found_tools_and_a_run_that_was_cut_short(site, page, visit):
    wait(site.start("advice", agent="guide").result())
    visit("/runs/advice")
    steps, result = page.get_by_role("region", name="Steps"), page.get_by_label("Result")
    expect(steps).to_contain_text("Found 1 tool: weather")
    search = steps.locator("details", has_text="by the provider")
    search.locator("summary").click()
    for where in (search, result.get_by_label("Sources")):
        expect(where.get_by_role("link", name=HOSTILE)).to_have_attribute("href", "https://example.org/oslo")
    expect(result.locator("strong")).to_have_text("Rain")
    expect(result).to_contain_text("Cut short: guide wanted more tool calls than the 1 that it was allowed")
    expect(button(page, "Retry…")).to_be_visible()
    check_page(page)


def test_a_wait_under_a_quota_is_no_failure_of_the_model(site, page, visit):
    labels = {"tenant": "thrifty"}
    wait(site.client.set_quota(Quota("small", labels=labels, usd=0.001, period="month", when_spent="wait")))
    for number in count():  # A worker takes a moment to learn of a quota.
        run = site.start(f"thrifty-{number}", ["At last."], agent="trips", labels=labels)
        until(page, lambda run=run: wait(run.status()).state != "running")
        if wait(run.status()).state == "waiting":
            break
    visit(f"/runs/{run.id}")
    expect(page.locator(".waiting")).to_contain_text("The next model call is held back. The quota 'small' is spent")
    expect(page.locator(".of-quota .note.wary").first).to_contain_text("The call wasn't sent.")
    wait(site.client.delete_quota("small"))
    expect(page.get_by_label("Result")).to_contain_text("At last.")
    expect(page.locator(".waiting")).to_have_count(0)

"""Costs, quotas and failed notifications. Each scripted call has 2,200 tokens, and costs $0.009 if it has a price."""

import re
import threading
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from endstop import Quota
from endstop.models import ModelError
from endstop.testing import call
from tests.console.agents import PLANS
from tests.console.looking import HOSTILE, button, check_page, until
from tests.console.office import Office, Served
from tests.console.site import TOKEN, wait
from tests.support.databases import archived, without_database
from tests.support.runs import seen

ACME = {"tenant": "acme"}


@pytest.fixture
def office(site, tmp_path):
    with ExitStack() as stack:
        yield Office(site, tmp_path, stack)


def go(page, site, route, token=TOKEN):
    page.goto("about:blank")
    page.goto(f"{site.url}#{route}{'&' if '?' in route else '?'}token={token}")


def screens(page):
    return page.get_by_role("navigation", name="Screens").get_by_role("link")


def lines(page, by):
    return page.get_by_role("table", name=f"Cost by {by}").locator("tbody tr, tfoot tr")


def line(*cells):
    return re.compile(r"^\s*" + r"\s*".join(map(re.escape, cells)) + r"\s*$")


def test_costs_add_up_by_each_grouping_and_say_what_is_not_exact(office, page):
    PLANS["Look it up."] = [["Found."]]
    handing = [call("researcher", task="Look it up.")], [call("transfer_to_billing")], ["Done."]
    runs = [
        office.start("order-1", *handing, labels=ACME | {"plan": "pro"}),
        office.start("order-2", [call("look_up", query="x")], [ModelError("permanent", "No.")], labels=ACME),
        office.start("unpriced", ["Done."], agent="reader", labels={"tenant": HOSTILE}),
        office.start("cut-short", ["Once upon", threading.Event()]),
    ]
    wait(seen(runs[-1], "text_delta"))
    wait(runs[-1].cancel())
    estimate = [wait(run.result()) for run in runs][-1].usage.cost_usd
    wait(archived(office.client, *(run.id for run in runs), "order-1/call_1"))

    go(page, office, "/costs?range=30d")
    expect(screens(page)).to_have_text(["Inbox", "Runs", "Chat", "Costs", "Quotas", "Notifications"])
    expect(lines(page, "tenant").locator("th")).to_have_text(
        ["acme", "No tenant 1 estimated", f"{HOSTILE} 1 unpriced", "Total 1 estimated 1 unpriced"]
    )
    total = f"≥ ${0.045 + estimate:.4f}"
    expect(lines(page, "tenant").locator("td:last-child")).to_have_text(
        ["$0.0450", f"≈ ${estimate:.4f}", "unknown", total]
    )
    expect(page.get_by_role("region", name="Total")).to_contain_text(total.rstrip("0"))
    expect(page.get_by_text("leaves out 1 model call with no known price")).to_be_visible()
    check_page(page)

    page.get_by_role("link", name="acme", exact=True).click()
    page.reload()
    expect(lines(page, "agent").locator("th")).to_have_text(["desk", "billing", "researcher", "Total"])
    expect(lines(page, "agent").locator("td:last-child")).to_have_text(["$0.0270", "$0.0090", "$0.0090", "$0.0450"])
    page.get_by_role("link", name="researcher").click()
    expect(lines(page, "model").first).to_have_text(line("script/clerk", "1", "2.2K", "$0.0090"))

    # In the list, the desk's runs have their sub-agent's and their handoff's calls too, and so has the total.
    page.go_back()
    page.get_by_role("link", name="2 runs of desk").click()
    rows, totals = page.get_by_role("table", name="Runs").locator("tbody tr"), page.get_by_label("Totals")
    expect(rows.locator("td:last-child")).to_have_count(2)
    expect(totals.locator("figcaption strong")).to_have_text(["2", "$0.045"])
    for query, costs, total in (
        ("ending=failure", ["$0.009"], "$0.009"),
        ("id=order-1", ["$0.036"], "$0.036"),
        ("id=order-1&sub_agents=listed", ["$0.036", "$0.009"], "$0.036"),
    ):
        page.goto(f"{office.url}#/runs?{query}")
        expect(rows.locator("td:last-child")).to_have_text(costs)
        expect(totals.locator("figcaption strong")).to_have_text([str(len(costs)), total])

    page.goto(f"{office.url}#/costs?range=30d")
    page.get_by_role("combobox", name="Group by").select_option(label="Another label…")
    page.get_by_label("Its name").fill("plan")
    page.keyboard.press("Enter")
    expect(lines(page, "plan").first).to_have_text(line("pro", "1", "4", "8.8K", "$0.0360"))
    page.goto(f"{office.url}#/costs?from=2020-01-01&to=2020-01-31")
    expect(page.get_by_text("Nothing was spent")).to_be_visible()

    go(page, office, "/costs?range=30d&by=tenant", token="lead-token")
    expect(screens(page)).to_have_text(["Inbox", "Runs", "Chat", "Costs", "Quotas"])
    expect(lines(page, "tenant").locator("th")).to_have_text(["acme", "Total"])
    for screen in ("costs", "quotas", "notifications"):
        go(page, office, f"/{screen}", token="customer-token")
        expect(page.get_by_text(f"This token can't see {screen}")).to_be_visible()
    assert not {"Costs", "Quotas", "Notifications"} & set(screens(page).all_inner_texts())

    with ExitStack() as stack:
        plain = Served(without_database(office.client), stack)
        go(page, plain, "/costs?range=30d")
        expect(page.get_by_text("This server has no database, so there is no ledger.")).to_be_visible()
        expect(lines(page, "tenant").first).to_have_text(re.compile(r"acme partial.*≥ \$0.0450"))
        expect(page.get_by_text("Don't invoice from this total.")).to_be_visible()
        page.get_by_role("combobox", name="Group by").select_option("model")
        expect(page.get_by_text("Cost by model needs a database")).to_be_visible()
        for screen in ("Quotas", "Notifications"):
            screens(page).filter(has_text=screen).click()
            expect(page.get_by_text(f"{screen} are kept in a database.")).to_be_visible()
        page.goto("about:blank")


def test_quotas_show_what_is_used_and_a_tenant_sees_only_its_own(office, page):
    go(page, office, "/quotas")
    expect(page.get_by_text("There are no quotas")).to_be_visible()
    wait(office.client.set_quota(Quota("monthly", per="tenant", usd=0.01, period="month")))
    wait(office.client.set_quota(Quota("pace", max_concurrent_calls=1)))
    wait(office.start("spends", [call("look_up", query="x")], ["Done."], labels=ACME).result())
    wait(office.start("nearly", ["Done."], labels={"tenant": HOSTILE}).result())
    wait(seen(held := office.start("held", ["Once upon", goes_on := threading.Event()]), "text_delta"))

    page.reload()
    monthly, pace = (page.get_by_role("region", name=name) for name in ("monthly", "pace"))
    expect(monthly).to_contain_text("$0.01 a month for each tenant. Once it is spent, runs end.")
    expect(monthly.locator("tbody tr")).to_have_text(
        [line("acme spent", "$0.018 of $0.01"), line(f"{HOSTILE} nearly spent", "$0.009 of $0.01")]
    )
    expect(pace.locator("tbody tr")).to_have_text([line("Together at its limit", "1 of 1")])
    check_page(page)
    goes_on.set()
    wait(held.result())

    go(page, office, "/quotas", token="lead-token")
    expect(monthly.locator("tbody th")).to_have_text(["acme spent"])
    expect(pace).to_have_count(0)


def test_a_notification_that_is_sent_again_is_listed_until_it_is_delivered_and_comes_once(office, page, browser):
    page.refusals += ["ERR_FAILED"]
    office.receiver.answer = lambda _: 410
    for id in ("order-1", "order-2", HOSTILE):
        wait(office.start(id, ["Done."], labels=ACME).result())
    go(page, office, "/notifications")
    cards = page.get_by_role("list", name="Failed notifications").get_by_role("listitem")
    expect(cards).to_contain_text([HOSTILE, "order-2", "order-1"])
    expect(cards.last).to_have_text(re.compile(r"given up.*ended \(success\).*To crm: .*410.*Tried once"))
    check_page(page)

    # With no worker, and the first answer lost on its way back.
    office.stop_working()
    office.receiver.answer, asked = lambda _: 204, []

    def lose_the_first_answer(route):
        asked.append(answer := route.fetch())
        route.abort() if len(asked) == 1 else route.fulfill(response=answer)

    page.route("**/notifications/resend", lose_the_first_answer)
    button(cards.last, "Send again").click()
    until(page, lambda: len(asked) == 2)
    assert [answer.json()["count"] for answer in asked] == [1, 0]
    queued = re.compile("^queued again.*isn't delivered yet.$")
    expect(cards.last).to_have_text(queued)
    expect(cards.last).to_be_focused()
    page.reload()
    expect(cards.last).to_have_text(queued)

    with browser.new_context() as elsewhere:
        go(other := elsewhere.new_page(), office, "/notifications", token="viewer-token")
        expect(other.get_by_role("listitem")).to_contain_text(["given up", "given up", "queued again"])
        expect(other.locator("#screen button:visible")).to_have_count(0)

    button(page, "Send all again…").click()
    button(page, "Send all again").click()
    expect(cards).to_have_text([queued] * 3)
    office.work()
    expect(page.get_by_text("No notification is failing")).to_be_visible()
    assert sorted(told["run_id"] for told in office.receiver.taken) == sorted(["order-1", "order-2", HOSTILE])


def test_an_undos_notification_is_not_called_a_success(office, page):
    office.receiver.answer = lambda _: 410
    wait((run := office.start("regretted", [call("refund", order=41, cents=5)], ["Done."])).result())
    wait(run.undo())
    go(page, office, "/notifications")
    expect(page.get_by_role("listitem").filter(has_text="regretted/undo").locator("strong")).to_have_text("undo ended")

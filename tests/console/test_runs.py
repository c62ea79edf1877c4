import re

from playwright.sync_api import expect

from endstop.models import ModelError
from tests.console.looking import HOSTILE, check_page, until
from tests.console.site import wait


def test_runs_are_filtered_paged_and_added_up(site, page, visit):
    page.refusals += ["422", "404"]
    labels = {"test": "listing"}
    runs = [site.start(f"sale-{number}", ["Done."], labels=labels) for number in range(25)]
    runs.append(site.start(HOSTILE, [ModelError("permanent", "No.")], labels=labels | {"tenant": "a, b"}))
    runs.append(site.start("unpriced", ["Done."], agent="reader", labels=labels))
    for run in runs:
        wait(run.result())
    until(page, lambda: sum(wait(site.client.usage(labels=labels))[0].endings.values()) == 27)

    visit("/runs?label=test%3Dlisting")
    rows, totals = page.get_by_role("table", name="Runs").locator("tbody tr"), page.get_by_label("Totals")
    expect(rows).to_have_count(25)
    for text in ("27runs", "26 succeeded", "1 failed", "≥ $0.22"):
        expect(totals).to_contain_text(text)
    expect(totals.get_by_role("img")).to_have_count(2)
    page.set_viewport_size({"width": 375, "height": 800})
    expect(rows.first).to_be_in_viewport()
    page.set_viewport_size({"width": 1200, "height": 800})
    totals.get_by_text("These figures as a table").click()
    expect(totals.get_by_role("table")).to_contain_text("1 llm permanent error")
    check_page(page)
    seen = rows.get_by_role("link").all_inner_texts()
    page.get_by_role("link", name="Older").click()
    expect(rows).to_have_count(2)
    assert sorted(seen + rows.get_by_role("link").all_inner_texts()) == sorted(run.id for run in runs)

    page.get_by_label("Agent").first.select_option("reader")
    expect(rows).to_have_text([re.compile("unpriced.*unknown$")])
    expect(totals).to_contain_text("unknowncost")
    at_least = """async (amounts) => {
        const { cost } = await import("./console/format.js");
        return amounts.map((amount) => cost({ cost_usd: amount, unpriced_calls: 1 }));
    }"""
    assert page.evaluate(at_least, [0.216, 0.7 + 0.1]) == ["≥ $0.21", "≥ $0.80"]
    page.go_back()
    expect(rows).to_have_count(2)
    page.get_by_role("combobox", name="Ending").select_option("llm_permanent_error")
    expect(rows).to_have_count(1)
    page.get_by_label("Labels").fill("test=listing, tenant=a, b")
    page.keyboard.press("Enter")
    page.reload()
    expect(page.get_by_role("combobox", name="Ending")).to_have_value("llm_permanent_error")
    expect(rows).to_have_count(1)
    check_page(page)
    rows.get_by_role("link").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(HOSTILE)
    expect(page.get_by_label("Result")).to_contain_text("llm permanent error")

    page.goto(f"{site.url}#/runs?until=2020-01-01T00:00:00Z")
    expect(page.get_by_text("No runs here")).to_be_visible()
    expect(page.get_by_label("Until")).to_have_value(re.compile("20(19|20)-"))
    page.goto(f"{site.url}#/runs?label=acme")
    expect(page.get_by_role("alert")).to_contain_text("NAME=VALUE")
    page.goto(f"{site.url}#/runs/never-was")
    expect(page.get_by_text("There is no such run")).to_be_visible()

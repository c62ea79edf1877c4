"""What the console's tests ask of a page."""

from playwright.sync_api import expect

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script><a href=javascript:alert(3)>x</a>"


def button(where, name):
    return where.get_by_role("button", name=name, exact=True)


def check_page(page):
    """Hostile markup made no element, each field has a label, and nothing scrolls sideways on a phone."""
    expect(page.locator("body script, img[onerror], a[href^=javascript]")).to_have_count(0)
    unlabelled = "all => all.filter(each => !each.hidden && !each.labels.length && !each.ariaLabel).length"
    assert page.locator("input, select, textarea").evaluate_all(unlabelled) == 0
    wide = page.viewport_size
    page.set_viewport_size({"width": 375, "height": 700})
    too_wide = "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.className)"
    assert page.locator("html, .timeline, .side, .panel, dialog").evaluate_all(too_wide) == []
    page.set_viewport_size(wide)


def tab_to(page, target):
    for _ in range(40):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError("The keyboard can't reach it.")


def set_hidden(page, is_hidden):
    """A headless browser never hides a tab."""
    page.evaluate(
        """value => {
            Object.defineProperty(document, "hidden", {value, configurable: true});
            document.dispatchEvent(new Event("visibilitychange"));
        }""",
        is_hidden,
    )


def until(page, is_so):
    for _ in range(1500):
        if is_so():
            return
        page.wait_for_timeout(20)
    raise AssertionError("It never came about.")

import os
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.console.site import TOKEN, Site

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PATIENCE_MS = 30_000


@pytest.fixture(scope="package")
def browser():
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("The console's tests need `chromium` on the PATH.")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=path, args=QUIET))
        browser.close()


@pytest.fixture(scope="package")
def site(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:  # This is made before `isolated` has hidden them.
            for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "OTEL_", "ENDSTOP_STREAM"))]:
                patch.delenv(name)
            (profiles := folder / "temporal.toml").touch()
            patch.setenv("TEMPORAL_CONFIG_FILE", str(profiles))
            site = Site(folder, stack)
        yield site


@pytest.fixture
def page(browser):
    """The test fails on any exception, breach of the content policy or other error in the browser's console.

    The browser logs each refused request too, so a test that expects some names them in `page.refusals`.
    """
    context, errors = browser.new_context(viewport={"width": 1200, "height": 800}, locale="en-GB"), []
    context.set_default_timeout(PATIENCE_MS)
    page = context.new_page()
    page.refusals = []
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", lambda line: line.type in ("error", "warning") and errors.append(line.text))
    yield page
    context.close()

    def is_expected(text):
        return text.startswith("Failed to load resource") and any(each in text for each in page.refusals)

    assert [text for text in errors if not is_expected(text)] == []


@pytest.fixture
def visit(site, page):
    """`visit(route)` signs in by a link to that route."""

    def visit(route, token=TOKEN):
        page.goto("about:blank")
        page.goto(f"{site.url}#{route}{'&' if '?' in route else '?'}token={token}")
        expect(page.get_by_role("navigation", name="Screens")).to_be_visible()

    return visit

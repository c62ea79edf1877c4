"""A customer's own page, on another port of loopback, calls the API from a real browser."""

import pytest
from fastapi import FastAPI
from fastapi.responses import HTMLResponse

from endstop.api import create_app
from tests.api.harness import running
from tests.console.agents import PLANS
from tests.console.site import PEOPLE, TOKEN

CALL = """async ([url, options]) => {
    const response = await fetch(url, options).catch(() => null);
    return response ? [response.status, await response.text()] : "blocked";
}"""
JSON = {"Content-Type": "application/json"}
BEARER = {"Authorization": "Bearer customer-token"}


@pytest.fixture
def anywhere(browser):
    """Unlike `page`, it lets the browser complain."""
    yield (context := browser.new_context()).new_page()
    context.close()


def test_a_listed_origin_calls_and_streams_with_a_token_and_never_with_the_cookie(site, anywhere):
    (shop := FastAPI()).get("/")(lambda: HTMLResponse("<title>Shop</title>"))
    auth = lambda request: PEOPLE.get(request.headers.get("authorization"))  # noqa: E731
    PLANS["From the shop."] = [["Welcome."]]
    with (
        running(shop) as listed,
        running(shop) as unlisted,
        running(create_app(site.client, token=TOKEN, auth=auth, origins=[listed])) as api,
    ):

        def fetch(path, **options):
            return anywhere.evaluate(CALL, [f"{api}/v1{path}", options])

        def start(id, **options):
            body = f'{{"agent": "desk", "input": "From the shop.", "id": "{id}"}}'
            return fetch("/runs", method="POST", body=body, **options)

        anywhere.goto(f"{api}/#token={TOKEN}")
        anywhere.get_by_role("navigation", name="Screens").wait_for()
        assert fetch("/me")[0] == 200

        anywhere.goto(listed)
        assert start("from-the-shop", headers=JSON | BEARER)[0] == 202
        status, stream = fetch("/runs/from-the-shop/events", headers=BEARER | {"Last-Event-ID": "1"})
        assert status == 200 and "Welcome." in stream and "run_started" not in stream
        assert fetch("/me", headers={"Authorization": "Bearer wrong"})[0] == 401

        # Both are the same site, so the browser would send the operator's cookie.
        assert fetch("/me", credentials="include") == "blocked"
        for headers in (JSON | {"X-Endstop": "1"}, JSON, {}):
            assert start("forged", headers=headers, credentials="include") == "blocked"
        assert fetch("/session", method="POST", headers=JSON, body='{"token": "customer-token"}')[0] == 403

        anywhere.goto(unlisted)
        assert start("forged", headers=JSON | BEARER) == "blocked"

        anywhere.goto(api)
        assert fetch("/runs/forged")[0] == 404

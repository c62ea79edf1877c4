"""The app on a real uvicorn, on loopback, and a caller of it.

Outside this folder, import the fixture: `from tests.api.harness import api  # noqa: F401`.
"""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from urllib.parse import quote

import httpx2
import pytest

from endstop.api import Principal, create_app, serving

TOKEN = "the-token-that-may-do-all"
STAFF = ["read", "inspect", "start", "control", "decide"]
# Each is its own bearer token.
PRINCIPALS = {
    "acme": Principal("ann", may=STAFF, labels={"tenant": "acme"}, context={"tenant": "acme"}),
    "globex": Principal("gus", may=STAFF, labels={"tenant": "globex"}, context={"tenant": "globex"}),
    "customer": Principal("cy", labels={"tenant": "acme"}),
    "approver": Principal("dana", may=["read", "decide"]),
    "viewer": Principal("val", may=["read"]),
}


def by_table(principals):
    """An auth function that looks the bearer token up."""

    async def auth(request):
        return principals.get(request.headers.get("authorization", "").removeprefix("Bearer "))

    return auth


def path_of(run_id, rest=""):
    return f"/v1/runs/{quote(run_id, safe='')}{rest}"


@contextmanager
def running(app):
    """Gives the app's URL. It is served from another thread, so the caller may block."""
    with serving.listen("127.0.0.1", 0) as listener, serving.served(app, listener):
        yield serving.url_of(listener)


class Http(httpx2.AsyncClient):
    """A caller with one token, or with none. `url` has no slash at its end."""

    def __init__(self, url, token=TOKEN, **options):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        # On a busy machine, the server may close an idle connection just as it is used again.
        options["limits"] = httpx2.Limits(max_connections=100, max_keepalive_connections=0)
        # It speaks only plain HTTP, and loading the certificates would take longer than most tests.
        super().__init__(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False, **options)
        self.url = url

    async def ok(self, method, path, body=None, **options):
        """The JSON of an answer that must be a success."""
        response = await self.request(method, path, json=body, **options)
        assert response.is_success, (response.status_code, response.text)
        return response.json()

    async def start(self, agent="desk", input="Go.", **fields):
        return (await self.ok("POST", "/v1/runs", {"agent": agent, "input": input, **fields}))["id"]

    async def result(self, run_id, **query):
        response = await self.get(path_of(run_id, "/result"), params={"wait": 50, **query})
        assert response.status_code == 200, response.text
        return response.json()

    async def control(self, run_id, name, /, **body):
        return await self.ok("POST", path_of(run_id, f"/{name}"), body or None)

    @asynccontextmanager
    async def events(self, run_id, after=None):
        """Gives an iterator over a stream's events. `sse_id` is each one's id, or None."""
        headers = {} if after is None else {"Last-Event-ID": str(after)}
        async with self.stream("GET", path_of(run_id, "/events"), headers=headers) as response:
            assert response.status_code == 200, await response.aread()
            yield read_events(response)

    async def until(self, run_id, type, after=None):
        """The first event of this type."""
        async with self.events(run_id, after) as events:
            async for event in events:
                if event["type"] == type:
                    return event
        raise AssertionError(f"The stream ended with no {type}.")


async def read_events(response):
    fields = {}
    async for line in response.aiter_lines():
        name, _, value = line.partition(": ")
        if line:
            fields[name] = value
            continue
        if "data" in fields:
            event = json.loads(fields["data"])
            assert fields.get("event", event["type"]) == event["type"]
            yield event | {"sse_id": int(fields["id"]) if "id" in fields else None}
        fields = {}


class Served:
    def __init__(self, app, url, stack):
        self.app, self.url, self._stack = app, url, stack

    def caller(self, token=TOKEN, **options):
        self._stack.push_async_callback((http := Http(self.url, token, **options)).aclose)
        return http


@pytest.fixture
async def api(client):
    """`api(**options)` serves `create_app` until the test ends. It takes `TOKEN` and the keys of `PRINCIPALS`.

    `api().url` is its address, and `api().caller("acme")` an HTTP client with that token.
    """
    async with AsyncExitStack() as stack:

        def api(**options):
            app = create_app(**{"client": client, "token": TOKEN, "auth": by_table(PRINCIPALS)} | options)
            return Served(app, stack.enter_context(running(app)), stack)

        yield api


async def eventually(read, holds):
    """What `read` gives once it `holds`, since Temporal's listings lag."""
    async with asyncio.timeout(60):
        while not holds(found := await read()):
            await asyncio.sleep(0.1)
    return found

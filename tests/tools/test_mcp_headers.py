"""An MCP server whose headers depend on the run."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from endstop import AgentConfig, ControlError, ToolContext
from endstop.exceptions import ConfigError
from endstop.tools import MCPServer
from tests.support import calls
from tests.support.mcp_server import HTTPServer, pid_in_call
from tests.support.provider import call, say
from tests.support.runs import histories, seen

pytestmark = pytest.mark.slow

SECRET = "s3cr3t-0123456789"
MODEL = "claude-sonnet-5-5"


@pytest.fixture(scope="module")
def http():
    with HTTPServer(token=SECRET, legacy=True) as process:
        yield process


def by_tenant(ctx):
    return {"Authorization": f"Bearer {SECRET}", "X-Tenant": ctx.context["tenant"]}


@pytest.fixture
async def server(http):
    yield (server := MCPServer("demo", url=http.url, headers=by_tenant))
    await server.close()


async def tool_of(server, tenant, name):
    tools = await server.for_run(ToolContext(context={"tenant": tenant})).tools()
    return next(tool for tool in tools if tool.name == f"demo__{name}")


async def session_of(server, tenant):
    return await calls.call(await tool_of(server, tenant, "header"), name="mcp-session-id")


async def outputs(run):
    await run.result()
    return [(message.status, message.content) for message in await run.transcript() if message.role == "tool"]


async def test_runs_at_once_each_have_their_own_headers_and_session(http, client, serve, provider):
    @asynccontextmanager
    async def vault():
        yield {"token": SECRET}

    async def headers(ctx):
        return {"Authorization": f"Bearer {ctx.deps['token']}", "X-Tenant": ctx.context["tenant"]}

    names = ["x-tenant", "authorization", "mcp-session-id"]
    provider.respond = lambda r: call("demo__header", name=names[n]) if (n := len(r.results)) < 3 else say("Done.")
    server = MCPServer("demo", url=http.url, headers=headers, only=["header"])
    await serve(agent := AgentConfig(name="agent", model=MODEL, tools=[server], deps=vault))
    tenants = ["acme", "zeta"] * 2
    runs = [await client.start(agent, f"I am {tenant}.", context={"tenant": tenant}) for tenant in tenants]
    said = [[content for _, content in await outputs(run)] for run in runs]
    assert [each[:2] for each in said] == [[tenant, "[redacted]"] for tenant in tenants]
    assert said[0][2] == said[2][2] != said[1][2] == said[3][2]
    for body in (str(request.body) for request in provider.requests):
        assert ("for acme." in body) == ("I am acme." in body) != ("for zeta." in body)
    [history] = await histories(client, runs[0].id)
    recorded = b"".join(event.SerializeToString() for event in history.events)
    assert b"[redacted]" in recorded
    assert SECRET.encode() not in recorded


async def test_an_edit_is_checked_and_run_with_the_headers_of_the_moment(http, client, serve, provider):
    keys = {"acme": "first"}

    def headers(ctx):
        return by_tenant(ctx) | {"X-Edition": keys[ctx.context["tenant"]]}

    server = MCPServer("demo", url=http.url, headers=headers, approval=True)
    provider.script(call("demo__header", name="x-tenant"), say("Done."))
    await serve(agent := AgentConfig(name="agent", model=MODEL, tools=[server]))
    run = await client.start(agent, "Go.", context={"tenant": "acme"})
    id = (await seen(run, "asked")).pending.id
    with pytest.raises(ControlError, match="not of type 'string'"):
        await run.approve(id, {"name": 1})
    keys["acme"] = "second"
    await run.approve(id, {"name": "x-edition"})
    [(status, content)] = await outputs(run)
    assert status == "ok"
    assert content.endswith("second")


async def test_a_function_that_raises_stops_the_call_or_the_run(http, client, serve, provider, monkeypatch):
    monkeypatch.setattr("endstop.activities.lifecycle.prepare.LISTING_ATTEMPTS", 1)
    tokens = {"acme": SECRET}

    async def headers(ctx):
        return {"Authorization": f"Bearer {tokens[ctx.context['tenant']]}"}

    provider.script(lambda _: tokens.clear() or call("demo__pid"), say("Done."))
    server = MCPServer("demo", url=http.url, headers=headers)
    await serve(agent := AgentConfig(name="agent", model=MODEL, tools=[server]))
    complaint = "The headers function of MCP server 'demo' failed. KeyError: 'acme'"
    [(status, content)] = await outputs(await client.start(agent, "Go.", context={"tenant": "acme"}))
    assert status == "not_run"
    assert complaint in content
    error = (await (await client.start(agent, "Go.", context={"tenant": "acme"})).result()).error
    assert error.category == "invalid_config"
    assert complaint in error.message


@pytest.mark.parametrize("given", [None, SECRET, {"Key": 1}, {"Key": f"{SECRET}\nx"}, {1: SECRET}])
def test_what_is_not_headers_is_refused_and_not_quoted(http, given):
    with pytest.raises(ConfigError, match="MCP server 'demo'") as caught:
        MCPServer("demo", url=http.url, headers=lambda ctx: given).for_run(ToolContext())
    assert SECRET not in str(caught.value)


async def test_nothing_is_listed_without_a_run(server):
    with pytest.raises(ConfigError, match="depend on the run"):
        await server.tools()


async def test_only_the_oldest_idle_sessions_are_closed(server, monkeypatch, tmp_path):
    monkeypatch.setattr("endstop.tools.mcp.pool.MOST_IDLE", 2)
    busy = await session_of(server, "busy")
    hanging = asyncio.create_task(calls.call(await tool_of(server, "busy", "hang"), marker=str(tmp_path / "m")))
    await pid_in_call(tmp_path / "m")
    kept, old = await session_of(server, "kept"), await session_of(server, "old")
    held = await tool_of(server, "old", "header")
    [session] = [*server._pool._entries.values()][-1].connection._sessions
    assert await session_of(server, "kept") == kept
    await session_of(server, "new")
    await calls.until(session.task.done)
    assert await session_of(server, "kept") == kept
    # A tool that was looked up before its session closed still has its own headers, and stays within the bound.
    assert await calls.call(held, name="x-tenant") == "old"
    assert await session_of(server, "old") != old
    assert len(server._pool._entries) == 3
    assert await session_of(server, "busy") == busy
    assert not hanging.done()
    hanging.cancel()

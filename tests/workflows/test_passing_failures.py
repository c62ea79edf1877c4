"""What is away when a run starts is waited for."""

import asyncio

from endstop import AgentConfig, Budget
from endstop.activities.temporal.peers import TemporalPeers
from endstop.testing import run_in_memory
from endstop.tools import MCPServer
from endstop.tools.base import Toolset
from tests.support.mcp_server import HTTPServer
from tests.support.provider import call, say
from tests.support.runs import statuses

MODEL = "compat/local"


class Flaky(Toolset):
    def __init__(self, error=None):
        super().__init__("flaky")
        self.error, self.listings = error, 0

    async def tools(self):
        self.listings += 1
        if self.error:
            raise self.error
        return []

    async def close(self):
        pass


async def waiting(run):
    async with asyncio.timeout(60):
        while not (status := await run.status()).waiting_for:
            assert status.state != "ended", await run.result()
            await asyncio.sleep(0.05)
    return status


async def test_runs_that_start_while_an_mcp_server_is_away_wait_for_it(serve, client, provider):
    provider.respond = lambda request: say("3") if request.results else call("kit__add", a=1, b=2)
    server = HTTPServer()
    agent = AgentConfig(name="sums", model=MODEL, tools=[MCPServer("kit", url=server.url)])
    await serve(agent, retry_span=600)
    chat = client.conversation(f"{client.task_queue}-chat", agent)
    runs = [await client.start(agent, "Add."), await chat.send("Add.")]
    for run in runs:
        status = await waiting(run)
        assert "'kit' can't be listed" in status.waiting_for
        assert status.retry_at
    with server:
        assert [(await run.result()).parsed for run in runs] == ["3", "3"]
    assert await statuses(runs[0]) == ["ok"]


async def test_the_wait_has_a_bound_and_its_ending_names_the_cause(serve, client):
    agent = AgentConfig(name="sums", model=MODEL, tools=[Flaky(ConnectionRefusedError("No route."))])
    await serve(agent, retry_span=0.3)
    error = (await (await client.start(agent, "Go.")).result()).error
    assert error.category == "invalid_config"
    assert "No route. The run waited" in error.message


async def test_a_run_that_waits_to_start_can_be_cancelled(serve, client):
    agent = AgentConfig(name="sums", model=MODEL, tools=[Flaky(TimeoutError())])
    await serve(agent, retry_span=600)
    await waiting(run := await client.start(agent, "Go."))
    await run.cancel()
    assert (await run.result()).ending == "cancelled"


async def test_a_server_that_refuses_the_token_fails_the_run_at_once(serve, client):
    with HTTPServer(token="right") as server:
        tools = [MCPServer("kit", url=server.url, headers={"Authorization": "Bearer wrong"})]
        await serve(agent := AgentConfig(name="sums", model=MODEL, tools=tools), retry_span=600)
        error = (await (await client.start(agent, "Go.")).result()).error
    assert error.category == "invalid_config"
    assert "HTTP 401" in error.message
    assert "waited" not in error.message


async def test_what_has_never_answered_is_waited_for_less_long_and_the_budget_has_the_last_word():
    async def waited(**budget):
        tools = [Flaky(ConnectionRefusedError())]
        result = await run_in_memory(AgentConfig(name="sums", model=MODEL, tools=tools, budget=Budget(**budget)), "Go.")
        return result.error.message.rpartition("waited ")[2]

    assert await waited() == "30 s for it."
    assert await waited(max_outage=3_600) == "3600 s for it."
    assert await waited(max_outage=3_600, deadline=10) == "10 s for it."


async def test_an_instructions_function_is_waited_for_only_if_it_lost_a_connection(provider):
    provider.script(say("Done."))
    errors = [ConnectionResetError(), TimeoutError()]

    def instructions(ctx):
        if errors:
            raise errors.pop()
        return "Help."

    agent = AgentConfig(name="sums", model=MODEL, instructions=instructions)
    assert (await run_in_memory(agent, "Go.")).parsed == "Done."
    errors += [KeyError("plan"), KeyError("plan")]
    assert (await run_in_memory(agent, "Go.")).ending == "invalid_config"
    assert len(errors) == 1


async def test_a_run_starts_once_its_tools_are_back_although_a_dead_worker_is_still_listed(
    serve, client, provider, monkeypatch
):
    async def always(self, declined_by):
        toolset.error = None  # It comes back just after this worker has tried it.
        return True

    monkeypatch.setattr(TemporalPeers, "may_have_others", always)
    toolset = Flaky(ConnectionRefusedError())
    provider.script(say("Done."))
    await serve(agent := AgentConfig(name="sums", model=MODEL, tools=[toolset]))
    async with asyncio.timeout(30):
        assert (await (await client.start(agent, "Go.")).result()).parsed == "Done."

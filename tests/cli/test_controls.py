import signal

import pytest

from endstop import AgentConfig, AgentResult, RunStatus, RunSummary, ToolResult, ask_user, tool
from endstop.testing import ScriptedModel, call
from tests.support.runs import journal, seen


@tool(approval=True)
def refund(cents: int) -> str:
    """Refund."""
    return f"refunded {cents}"


def desk(*calls, name="desk"):
    def recount(request):
        return " | ".join(m.text for m in request.messages[1:] if m.text)

    return AgentConfig(name=name, model=ScriptedModel(calls, recount).name, tools=[refund, ask_user])


@pytest.fixture
def impatient(monkeypatch):
    """These tests have no worker, so there is no slow one to wait for."""
    monkeypatch.setattr("endstop.runs.reading.reader.QUERY_PATIENCE", 0.1)
    monkeypatch.setattr("endstop.cli.pollers.PATIENCE", 0.1)


async def test_a_run_is_started_steered_approved_and_read(cli, client, serve):
    await serve(desk(call("refund", cents=100)))
    started = await cli("start", "desk", "Refund it.")
    run = client.get(id := started.out.strip())
    await seen(run, "asked")

    assert "cents: 100" in (await cli("show", id)).out
    shown = (await cli("show", id, "--json")).json
    assert (shown["status"]["state"], shown["result"]) == ("needs_approval", None)
    assert shown["pending"][0]["arguments"] == {"cents": 100} and shown["events"][-1]["type"] == "asked"
    assert RunStatus(**(await cli("pause", id, "--json")).json).state == "paused"
    assert (await cli("steer", id, "-", "--id", "s1", stdin=b"Be kind.")).status == 0
    assert (await cli("steer", id, "Be kind.", "--id", "s1")).status == 0
    refused = await cli("approve", id, "--arguments", '{"cents": "many"}')
    assert refused.status == 2 and "cents" in refused.err
    assert (await cli("approve", id, "--arguments", '{"cents": 50}')).status == 0
    assert (await cli("resume", id)).status == 0

    ended = await cli("result", id, "--json")
    assert ended.status == 0 and AgentResult(**ended.json) == await run.result()
    assert ended.json["parsed"].endswith("refunded 50 | Be kind.")
    assert [event.by for event in await journal(run, "decided")] == ["dana"]
    events = [event.model_dump(mode="json") for event in await journal(run)]
    assert (await cli("watch", id, "--json", "--cursor", "2")).json_lines == events[2:]
    transcript = (await cli("show", id, "--json", "--transcript")).json["transcript"]
    assert ToolResult(**transcript[2]).status == "ok"
    late = await cli("steer", id, "More.")
    assert late.status == 2 and "has ended" in late.err
    assert (await cli("cancel", id))[:2] == (0, f"{id} has ended as success.\n")


async def test_an_item_is_named_only_when_several_are_pending(cli, run):
    handle = await run(desk(call("refund", cents=100), call("ask_user", question="Which card?")))
    await seen(handle, "asked", 2)
    ids = {item.kind: item.id for item in await handle.pending()}

    unclear = await cli("deny", handle.id)
    assert unclear.status == 2 and all(id in unclear.err for id in ids.values())
    assert (await cli("deny", handle.id, ids["approval"], "--reason", "Too much.")).status == 0
    assert (await cli("answer", handle.id, ids["question"])).status == 2
    assert (await cli("answer", handle.id, "The blue one.")).status == 0

    assert (await handle.result()).parsed.endswith("Too much. | The blue one.")
    assert "awaits nothing" in (await cli("approve", handle.id)).err


async def test_runs_are_listed_by_agent_state_and_ending(cli, client, serve):
    agent = AgentConfig(
        name=client.task_queue, model=ScriptedModel("Hi.", call("refund", cents=1)).name, tools=[refund]
    )
    await serve(agent)
    await (ended := await client.start(agent, "Go.")).result()
    await seen(waiting := await client.start(agent, "Go."), "asked")

    async def ids(*flags):
        listed = await cli("list", "--agent", agent.name, "--json", *flags)
        return [RunSummary(**row).id for row in listed.json_lines]

    # The server's index lags.
    while await ids("--state", "needs_approval") != [waiting.id] or not await ids("--ending", "success"):
        pass
    assert await ids("--ending", "success") == [ended.id] and await ids("--ending", "cancelled") == []
    table = await cli("list", "--agent", agent.name, "--limit", "1")
    assert [row.split()[2] for row in table.out.splitlines()] == ["STATE", "needs_approval"]
    assert "--limit 0" in table.err
    assert (await cli("list", "--ending", "fine")).status == 2
    assert "is an ending" in (await cli("list", "--state", "success")).err


async def test_with_no_worker_the_commands_say_so(cli, launch, client, impatient):
    started = await cli("start", "desk", "Go.", "--json")
    id = started.json["id"]
    waiting = [launch("result", id), launch("watch", id, "--json")]
    for outcome in (started, await cli("steer", id, "Hurry."), await cli("pause", id)):
        assert outcome.status == 0 and f"No worker is polling the task queue '{client.task_queue}'" in outcome.err
    for process in waiting:
        await process.expect("No worker is polling")
        process.signal(signal.SIGINT)
        assert (await process.outcome()).status == 130
    assert (await client.get(id).status()).state == "paused"


async def test_a_run_cancelled_with_no_worker_is_open_to_every_command_until_one_comes(cli, client, serve, impatient):
    id = (await cli("start", "desk", "Go.")).out.strip()
    assert (await cli("cancel", id)).out == f"Cancelling {id}.\n"
    shown = await cli("show", id)
    assert "running" in shown.out and "No worker is polling" in shown.err
    assert "an earlier run, which goes on" in (await cli("start", "desk", "Again.", "--id", id)).err
    await serve(desk())
    assert (await client.get(id).result()).ending == (await client.get(id).status()).ending == "cancelled"


async def test_a_killed_worker_that_the_server_still_lists_is_not_believed(cli, launch, client, agents, impatient):
    worker = launch("worker", agents("desk = AgentConfig(name='desk', model=ScriptedModel('Hi.').name)"))
    assert (await (await client.start("desk", "Go.")).result()).parsed == "Hi."
    worker.signal(signal.SIGKILL)
    await worker.outcome()

    assert "1 worker polled" in (await cli("doctor")).out
    assert "No worker is polling" in (await cli("start", "desk", "Go.")).err

"""Asking again for an undo that left something, on a real server. The model is scripted."""

import asyncio

import pytest

from endstop import AgentConfig, ConfigError, ControlError, tool
from endstop.loop import versions
from endstop.records.events import UndoEnded
from endstop.records.spec import UndoTarget
from endstop.runs.deleting import deleter
from endstop.runs.reading import undos
from tests.support.provider import call, http_error, say

FAIL = http_error(400)
CALLED, BROKEN, HELD = [], set(), set()


async def cancel(what: str):
    CALLED.append(what)
    if what in BROKEN:
        raise OSError("The line is down.")
    while what in HELD:
        await asyncio.sleep(0.02)


@tool(undo=cancel)
def book(what: str) -> str:
    return "Booked."


helper = AgentConfig(name="helper", model="compat/local", tools=[book])
trip = AgentConfig(name="trip", model="compat/local", tools=[book, helper.as_tool()])


@pytest.fixture(autouse=True)
def fresh():
    for each in (CALLED, BROKEN, HELD):
        each.clear()


def booking(*things):
    return [call("book", what=what) for what in things]


def states(effects):
    return {each.arguments["what"]: each.state for each in effects}


async def test_what_no_worker_could_begin_goes_on_once_however_many_ask(client, serve, provider, monkeypatch):
    provider.script(*booking("flight"), call("helper", task="Go."), *booking("car"), say("Booked."), say("Done."))
    worker = await serve(trip)
    await (run := await client.start(trip, "Go.")).result()
    await worker.__aexit__()
    worker = await serve(trip.with_(name="other", tools=[]))
    assert set(states(await run.undo()).values()) == {"undo_failed"}
    await worker.__aexit__()
    await serve(trip)
    for effects in await asyncio.gather(*(client.get(run.id).undo() for _ in range(3))):
        assert set(states(effects).values()) == {"undone"}
    await run.undo(retry_failed=True)
    assert CALLED == ["car", "flight"]
    monkeypatch.setattr(deleter, "GONE_PATIENCE", 0)
    wanted = {run.id + below + undo for below in ("", "/call_2") for undo in ("", "/undo", "/undo-2")}
    assert set((await client.delete(run.id)).runs) == wanted


async def test_a_failed_undo_is_tried_again_only_on_purpose_also_below_a_retry(run, provider):
    BROKEN.update(["flight", "car"])
    provider.script(*booking("flight", "room"), call("helper", task="Go."), *booking("car"), say("Booked."), FAIL)
    first = await run(trip.with_(on_error="undo"))
    await first.result()
    BROKEN.clear()
    assert states(await first.undo()) == {"flight": "undo_failed", "room": "undone", "car": "undo_failed"}
    provider.script(say("Done."))
    await (again := await first.retry()).result()
    await again.undo()
    assert CALLED == ["car", "room", "flight"]
    with pytest.raises(ConfigError, match="True or False"):
        await again.undo(retry_failed="no")
    for effects in await asyncio.gather(again.undo(retry_failed=True), again.undo(retry_failed=True)):
        assert set(states(effects).values()) == {"undone"}
    assert CALLED[3:] == ["car", "flight"]


@pytest.mark.parametrize(("how", "room"), [("cancel", "undone"), ("terminate", "undo_failed")])
async def test_an_undo_that_was_stopped_halfway_goes_on(client, run, provider, how, room):
    HELD.add("room")
    provider.script(*booking("flight", "room", "car"), say("Done."))
    await (started := await run(trip)).result()
    waiting = asyncio.create_task(started.undo())
    async with asyncio.timeout(90):
        while "room" not in CALLED:
            await asyncio.sleep(0.02)
    with pytest.raises(ControlError, match="under way"):
        await started.undo(retry_failed=True)
    await getattr(client.temporal.get_workflow_handle(f"{started.id}/undo"), how)()
    HELD.clear()
    assert states(await waiting) == {"flight": "done", "room": room, "car": "undone"}
    assert states(await started.undo()) == {"flight": "undone", "room": room, "car": "undone"}
    assert CALLED == ["car", "room", "flight"]


async def test_a_turns_undo_is_finished_by_its_handle(client, serve, provider):
    BROKEN.add("room")
    provider.script(say("Hello."), *booking("room"), FAIL)
    await serve(careful := trip.with_(on_error="undo"))
    chat = client.conversation(client.task_queue, careful)
    await chat.send("Hello.")
    await (turn := await chat.send("Book.")).result()
    BROKEN.clear()
    assert states(await turn.undo()) == {"room": "undo_failed"}
    assert (
        states(await turn.undo(retry_failed=True)) == states(await client.get(chat.id).effects()) == {"room": "undone"}
    )


@pytest.mark.parametrize(
    ("state", "detail", "is_due"),
    [
        ("undone", "", False),
        ("undo_failed", "[failed] OSError: No refunds.", False),
        ("undo_failed", f"Its worker was lost. {versions.VERSIONS[2].words.undo_may_have_run}", False),
        ("undo_failed", "The worker no longer has this tool's undo.", True),
        ("undo_failed", "Its undo couldn't be called. ValueError: too large", True),
        ("undo_failed", versions.VERSIONS[2].words.not_taken.format(queue="q", timeout=1), True),
        ("unknown", "Nothing confirms that it happened, so it was not undone.", True),
    ],
)
async def test_the_words_of_the_last_release_say_whether_an_undo_was_called(state, detail, is_due):
    async def journals(id, after):
        yield UndoEnded(call_id="call_1", tool="book", state=state, detail=detail)

    tries = undos.latest_tries(await undos.attempts(journals, UndoTarget(run_id="a"), before=2))
    assert undos.is_due(tries["call_1"], retry_failed=False) == is_due

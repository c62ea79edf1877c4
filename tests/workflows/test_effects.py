"""What a run did, and undoing it."""

import asyncio
import os

import pytest
from pydantic import BaseModel

from endstop import AgentConfig, Allow, Budget, ConfigError, ControlError, Rewrite, ToolContext, WaitFor, tool
from endstop.testing import run_in_memory
from tests.support.provider import call, calls, hang, http_error, say
from tests.support.runs import seen

FAIL = http_error(400)
LOG = []


class Booking(BaseModel):
    reference: str


def cancel(ctx: ToolContext, what: str, result: Booking | None):
    if what == "stubborn":
        raise OSError("No refunds.")
    if what == "fatal" and os.environ.get("DIES_IN_UNDO"):
        os._exit(1)
    LOG.append((what, result and result.reference, ctx.context.get("who")))


@tool(undo=cancel, verify=lambda what: what == "halfway")
async def book(what: str) -> Booking:
    if what in ("halfway", "doubtful"):
        raise OSError("The line broke.")
    if what == "slow":
        await asyncio.Future()
    return Booking(reference=f"ref-{what}")


@tool
def mail(text: str = "") -> str:
    return "Sent."


@tool(read_only=True)
def look(text: str = "") -> str:
    return "x" * 3_000


@tool(approval=True)
def pay() -> str:
    return "Paid."


@tool(undo=lambda result: LOG.append(result))
def job() -> WaitFor:
    return WaitFor("job-1")


helper = AgentConfig(name="helper", model="compat/local", tools=[book])
trip = AgentConfig(name="trip", model="compat/local", tools=[book, mail, look, pay, job, helper.as_tool()])


@pytest.fixture(autouse=True)
def empty_log():
    LOG.clear()


def booking(*things):
    return [call("book", what=what) for what in things]


def brief(effects):
    return [(each.arguments.get("what", each.tool), each.state) for each in effects]


async def test_effects_outlast_compaction_continue_as_new_and_termination(client, serve, provider):
    looks = [call("look", text=str(number)) for number in range(4)]
    turns = [*booking("flight"), *looks, call("helper", task="Go."), *booking("car"), say("Booked.")]
    last = calls(("book", {"what": "doubtful"}), ("book", {}), ("pay", {}), ("job", {}), ("book", {"what": "slow"}))
    script = iter([*turns, call("mail"), last])
    provider.respond = lambda request: say("Summary.") if "condense" in request.system else next(script)
    await serve(trip, max_history_events=20)
    run = await client.start(trip.with_(context_window=2_500, budget=Budget(max_tool_calls=20)), "Go.")
    await asyncio.gather(
        seen(run, "compacted"), seen(run, "wait_started"), seen(run, "asked"), seen(run, "tool_ended", 9)
    )
    wanted = {("flight", "done"), ("car", "done"), ("mail", "done"), ("job", "done")}
    wanted |= {("doubtful", "unknown"), ("slow", "unknown")}
    assert set(brief(await run.effects())) == wanted
    await client.temporal.get_workflow_handle(run.id).terminate()
    effects = await run.effects()
    assert (set(brief(effects)), [each.run_id for each in effects[:2]]) == (wanted, [run.id, f"{run.id}/call_6"])
    assert {each.arguments["what"] for each in effects if each.needs_attention} == {"doubtful", "slow"}
    await run.undo()
    assert LOG == ["job-1", ("car", "ref-car", None), ("flight", "ref-flight", None)]


async def test_an_error_undoes_newest_first_and_one_failure_stops_nothing(run, provider):
    delegated = [call("helper", task="Go."), *booking("car"), say("Booked.")]
    provider.script(*booking("flight", "stubborn"), *delegated, call("mail"), *booking("halfway", "doubtful"), FAIL)
    started = await run(trip.with_(on_error="undo"), context={"who": "acme"})
    result = await started.result()
    assert LOG == [("halfway", None, "acme"), ("car", "ref-car", "acme"), ("flight", "ref-flight", "acme")]
    assert brief(effects := await started.effects()) == [
        *[("flight", "undone"), ("stubborn", "undo_failed"), ("car", "undone"), ("mail", "done")],
        *[("halfway", "undone"), ("doubtful", "unknown")],
    ]
    assert (result.ending, len(result.undone), len(result.warnings)) == ("llm_permanent_error", 3, 2)
    assert "No refunds." in effects[1].detail
    assert (await started.undo(), len(LOG)) == (effects, 3)


async def test_by_hand_it_happens_once_however_many_ask(client, run, provider):
    provider.script(*booking("flight"), hang("So far"), say("I see."))
    started = await run(trip)
    await provider.until(requests=2)
    with pytest.raises(ControlError, match="hasn't ended"):
        await started.undo()
    await started.cancel()
    assert ((await started.result()).ending, LOG) == ("cancelled", [])
    for effects in await asyncio.gather(*(client.get(started.id).undo() for _ in range(3))):
        assert brief(effects) == [("flight", "undone")]
    assert (len(LOG), (await started.result()).ending) == (1, "cancelled")
    await (await client.start(trip, "Is it booked?", after=started.id)).result()
    assert 'book {"what":"flight"}: undone' in provider.requests[-1].user_texts[-2]


async def test_an_undo_whose_worker_dies_is_not_repeated_and_the_rest_go_on(
    client, serve, spawn, provider, monkeypatch
):
    provider.script(*booking("flight", "fatal"), FAIL)
    monkeypatch.setenv("DIES_IN_UNDO", "1")
    doomed = await spawn(__name__, heartbeat_interval=1, heartbeat_timeout=3)
    monkeypatch.delenv("DIES_IN_UNDO")
    run = await client.start(trip.with_(on_error="undo"), "Go.")
    await doomed.wait()
    await serve(trip)
    await run.result()
    assert brief(effects := await run.effects()) == [("flight", "undone"), ("fatal", "undo_failed")]
    assert (LOG, "may have taken effect" in effects[1].detail) == ([("flight", "ref-flight", None)], True)


async def test_a_sub_agent_that_undid_itself_is_not_undone_again(provider):
    provider.script(call("helper", task="Go."), *booking("car"), FAIL, *booking("flight"), FAIL)
    boss = AgentConfig(
        name="boss",
        model="compat/local",
        tools=[book, helper.with_(on_error="undo").as_tool()],
        on_error="undo",
        policy=lambda call, context: Rewrite({"what": "train"}) if call.arguments.get("what") == "flight" else Allow(),
    )
    await run_in_memory(boss, "Go.")
    assert [what for what, _, _ in LOG] == ["car", "train"]
    assert 'were then undone: book {"what":"car"}.' in provider.requests[3].results[0]


@pytest.mark.parametrize("ending", ["success", "deadline"])
async def test_only_an_error_undoes_and_a_deadline_does_not_cut_that_short(ending, provider):
    provider.script(*booking("flight"), say("Done.") if ending == "success" else call("job"))
    result = await run_in_memory(trip.with_(on_error="undo", budget=Budget(deadline=3_000)), "Go.")
    assert (result.ending, len(LOG)) == (ending, 0 if ending == "success" else 2)


async def test_more_effects_than_a_page(provider):
    provider.script(*[calls(*[("book", {"what": f"{row}.{n}"}) for n in range(60)]) for row in range(2)], FAIL)
    await run_in_memory(trip.with_(on_error="undo", budget=Budget(max_tool_calls=200)), "Go.")
    assert (len({what for what, _, _ in LOG}), [what[0] for what, _, _ in LOG]) == (120, ["1"] * 60 + ["0"] * 60)


async def test_a_conversation_undoes_only_the_turn_that_failed(client, serve, provider):
    provider.script(*booking("flight"), say("Booked."), *booking("hotel"), FAIL, say("Sorry."))
    await serve(careful := trip.with_(on_error="undo"))
    chat = client.conversation(client.task_queue, careful)
    turns = [await chat.send(text) for text in "abc"]
    await turns[-1].result()
    assert [brief(await turn.effects()) for turn in turns] == [[("flight", "done")], [("hotel", "undone")], []]
    assert brief(await client.get(chat.id).effects()) == [("flight", "done"), ("hotel", "undone")]
    assert 'so their effects no longer stand: book {"what":"hotel"}.' in provider.requests[-1].user_texts[-2]
    assert (brief(await turns[1].undo()), len(LOG)) == ([("hotel", "undone")], 1)
    assert (brief(await turns[0].undo()), len(LOG)) == ([("flight", "undone")], 2)


async def test_an_undo_that_is_deployed_afterwards_serves_too(client, serve, provider):
    provider.script(*booking("flight"), FAIL)
    worker = await serve(trip.with_(tools=[tool(book.function)]))
    await (run := await client.start("trip", "Go.")).result()
    await worker.__aexit__()
    await serve(trip)
    assert (brief(await run.undo()), LOG) == ([("flight", "undone")], [("flight", "ref-flight", None)])


@pytest.mark.parametrize("options", [{"undo": lambda other: None}, {"undo": cancel, "read_only": True}, {"undo": "no"}])
def test_an_undo_that_cant_be(options):
    with pytest.raises(ConfigError, match="The undo of tool"):
        tool(**options)(book.function)

"""Retries and forks: second chances that repeat nothing."""

import asyncio

import pytest

from endstop import AgentConfig, Ask, Budget, ConfigError, ControlError, SyncClient, ToolContext, ask_user, tool
from endstop.memory import SQLiteMemory
from endstop.tools import sleep
from tests.support.provider import MODELS, call, calls, hang, http_error, refusal, say
from tests.support.runs import journal, results, seen

FAIL = http_error(400)
LOG = []


@tool(undo=lambda cents: LOG.append(-cents), approval=lambda cents: cents > 100)
def charge(ctx: ToolContext, cents: int, currency: str = "EUR") -> str:
    LOG.append(cents)
    return f"Charge {len(LOG)} for {ctx.context.get('who')}."


@tool(read_only=True)
def look(page: int = 0) -> str:
    return f"Seen {len(LOG)}. " + "x" * (3_000 * bool(page))


helper = AgentConfig(name="helper", model="compat/local", tools=[charge])
shop = AgentConfig(name="shop", model="compat/local", tools=[charge, look, ask_user, sleep, helper.as_tool()])


@pytest.fixture(autouse=True)
def empty_log():
    LOG.clear()


async def test_a_retry_goes_on_with_nothing_repeated_or_invented(client, run, provider):
    provider.script(call("charge", cents=5), FAIL, calls(("charge", {"cents": 7}), ("look", {})), say("Done."))
    mine = shop.with_(instructions="Mine.", budget=Budget(max_tool_calls=1))
    first = await run(mine, context={"who": "acme"}, allowed_tools=["charge"])
    await first.result()
    options = {"model": MODELS["responses"], "budget": Budget(max_tool_calls=2)}
    one, other = await asyncio.gather(first.retry(**options), client.get(first.id).retry(**options))
    assert (one.id, (await one.result()).parsed, LOG) == (other.id, "Done.", [5, 7])
    failed, again, last = provider.requests[1:]
    assert (again.api, again.system, again.user_texts, again.results) == ("responses", "Mine.", ["Go."], failed.results)
    assert last.results[1:] == ["Charge 2 for acme.", "[denied] This tool is not allowed in this run."]
    assert [each.arguments["cents"] for each in await one.effects()] == [5, 7]
    with pytest.raises(ControlError, match="succeeded"):
        await one.retry()
    with pytest.raises(ControlError, match="which undoes both"):
        await first.undo()
    await one.undo()
    assert LOG == [5, 7, -7, -5]


async def test_a_retry_is_told_what_was_undone_and_nothing_is_undone_twice(run, provider):
    provider.script(call("charge", cents=5), FAIL, call("charge", cents=6), refusal(), say("Done."))
    first = await run(shop.with_(on_error="undo"))
    await first.result()
    await (second := await first.retry()).result()
    third = await second.retry()
    assert ((await third.result()).parsed, third.id, LOG) == ("Done.", f"{first.id}/retry-2", [5, -5, 6, -6])
    assert provider.requests[2].user_texts[-1].endswith('no longer stand:\n- charge {"cents":5}: undone')
    assert provider.requests[-1].texts("assistant") == []


async def test_a_retry_of_a_terminated_run_has_its_steering_and_hears_of_its_sub_agent(client, run, provider):
    provider.script(call("helper", task="Go."), call("charge", cents=5), hang(), say("Done."))
    first = await run(shop)
    await provider.until(requests=3)
    await first.steer("Hurry.")
    await client.temporal.get_workflow_handle(first.id).terminate()
    assert (await (await first.retry()).result()).parsed == "Done."
    *_, steering, news = provider.requests[-1].user_texts
    assert (steering, news.endswith('charge {"cents":5}: done')) == ("Hurry.", True)
    with pytest.raises(ControlError, match="sub-agent's run"):
        await client.get(f"{first.id}/call_1").fork()


async def test_a_run_that_never_began_is_retried_on_todays_deploy(client, serve, provider):
    provider.script(say("Done."))
    worker = await serve(helper)
    first = await client.start("shop", task := "t" * 20_000)
    assert (await first.result()).ending == "invalid_config"
    await worker.__aexit__()
    await serve(shop)
    result = await asyncio.to_thread(lambda: SyncClient.connect().get(first.id).retry().result())
    assert (result.parsed, provider.requests[0].user_texts) == ("Done.", [task])


async def test_a_fork_causes_no_effect_and_asks_nobody(client, run, provider, tmp_path):
    records, memory = [], SQLiteMemory(tmp_path / "memory.db", scope=None)
    full = shop.with_(hooks=[records.append], memory=memory, accept=lambda answer, context: answer == "Done." or Ask())
    below = [call("helper", task="Go."), call("charge", cents=9), say("Below.")]
    provider.script(call("look"), call("charge", cents=500), *below, say("Done."))
    original = await run(full)
    await original.approve((await seen(original, "asked")).pending.id)
    await original.result()
    hooked, asked = (
        len(records),
        [("look", {}), ("charge", {"currency": "EUR", "cents": 500}), ("charge", {"cents": 501})],
    )
    provider.script(
        calls(*asked, ("ask_user", {"question": "Sure?"}), ("sleep", {"seconds": 9_999})), *below, say("Other.")
    )
    trial = await original.fork(step=2, instructions="Be bold.", model=MODELS["messages"])
    result = await trial.result()
    assert (result.parsed, LOG, len(records), await trial.effects()) == ("Other.", [500, 9], hooked, [])
    first = provider.requests[6]
    assert (first.api, first.system.startswith("Be bold."), first.results) == ("messages", True, ["Seen 0. "])
    assert [(each.status, each.content[:8]) for each in (await results(trial))[1:6]] == [
        *[("ok", "Seen 2. "), ("ok", "Charge 1"), ("not_run", "This is "), ("not_run", "This is "), ("ok", "The time")]
    ]
    assert provider.requests[-2].results == ["Charge 2 for None."]
    [started] = await journal(trial, "run_started")
    assert (started.fork_of, started.fork_step, started.instructions) == (original.id, 2, "Be bold.")
    assert "Other." not in str(memory.recall({}, "Go."))


async def test_a_fork_has_the_transcript_as_it_was_before_compaction_in_an_earlier_execution(client, serve, provider):
    script = iter(
        [*(call("look", page=page) for page in range(1, 7)), say("Done."), call("charge", cents=1), say("Live.")]
    )
    provider.respond = lambda request: say("Summary.") if "condense" in request.system else next(script)
    await serve(shop, max_history_events=20)
    await (original := await client.start(shop.with_(context_window=2_500), "Go.")).result()
    assert await journal(original, "compacted")
    trial = await original.fork(step=3, agent=shop, live_tools=True, id=client.task_queue)
    assert ((await trial.result()).parsed, LOG) == ("Live.", [1])
    assert provider.requests[-2].body["messages"] == provider.requests[2].body["messages"]
    for step in (0, 99):
        with pytest.raises(ConfigError, match="step"):
            await original.fork(step=step)

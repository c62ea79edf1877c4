"""Sleeps, waits for a delivery, checkpoints and schedules."""

import asyncio
from datetime import timedelta

import pytest

from endstop import AgentConfig, Budget, ConfigError, ControlError, RunNotFoundError, ToolContext, WaitFor, tool
from endstop.testing import run_in_memory
from endstop.tools import sleep
from tests.support.provider import call, calls, hang, say
from tests.support.runs import journal, results, seen, statuses


@tool
def export(job: str, seconds: float = 3_600) -> WaitFor:
    return WaitFor(job, timeout=seconds)


@tool(idempotent=True)
async def crawl(ctx: ToolContext) -> str:
    """Does one page in each of its first attempts, and then stays."""
    if (page := (ctx.last_checkpoint or {"page": 0})["page"] + 1) == int(ctx.context["pages"]):
        return f"Ended on page {page}."
    ctx.checkpoint({"page": page})
    return await asyncio.Future()


waiter = AgentConfig(name="waiter", model="compat/local", tools=[export, sleep, crawl])


async def described(client, run):
    return (await client.temporal.get_workflow_handle(run.id).describe()).raw_description


async def test_a_wait_holds_nothing_and_outlasts_its_worker_and_continue_as_new(client, serve, provider):
    provider.script(call("export", job="job-1"), say("Exported."))
    worker = await serve(waiter, max_history_events=1)
    run = await client.start(waiter, "Go.")
    started = await seen(run, "wait_started")
    await worker.__aexit__()
    status = await run.status()
    assert (status.state, status.waits, started.wait.key) == ("waiting", (started.wait,), "job-1")
    assert not (await described(client, run)).pending_activities
    await run.deliver("job-1", {"rows": 12})
    await run.deliver("job-1", {"rows": 13})
    await serve(waiter, max_history_events=1)
    assert ((await run.result()).parsed, provider.requests[1].results) == ("Exported.", ['{"rows":12}'])
    assert [event.is_repeat for event in await journal(run, "delivered")] == [False, True]


async def test_the_ui_and_the_list_say_what_is_awaited(client, run, provider):
    provider.script(call("export", job="job-1"))
    started = await run(waiter)
    await seen(started, "wait_started")
    metadata = await client.temporal.get_workflow_handle(started.id).query("__temporal_workflow_metadata")
    assert "Waits for `job-1` until" in metadata.current_details
    while started.id not in [each.id async for each in client.list(state="waiting")]:
        await asyncio.sleep(0.05)
    await started.cancel()
    assert ((await started.result()).ending, await statuses(started)) == ("cancelled", ["cancelled"])


async def test_an_early_delivery_is_kept_and_they_are_bounded(client, serve, provider):
    provider.script(calls(("export", {"job": "0"}), ("export", {"job": "none", "seconds": 0.01})), say("Done."))
    run = await client.start(waiter, "Go.")
    for number in range(100):
        await client.temporal.get_workflow_handle(run.id).signal("deliver", {"key": str(number), "payload": "Early."})
    with pytest.raises(ControlError, match="At most 100 deliveries"):
        await run.deliver("one more")
    with pytest.raises(ControlError, match="may take 32,000 bytes"):
        await run.deliver("large", "x" * 40_000)
    await serve(waiter)
    await run.result()
    assert [(each.status, each.content[:12]) for each in await results(run)] == [
        ("ok", "Early."),
        ("timed_out", "Nothing was "),
    ]


async def test_a_sleep_ends_by_the_clock_or_by_steering(run, provider):
    provider.script(call("sleep", seconds=0.01), call("sleep", seconds=86_400), say("Awake."))
    started = await run(waiter)
    await seen(started, "wait_started", 2)
    await started.steer("Wake up.")
    assert (await started.result()).parsed == "Awake."
    assert [text[:13] for text in provider.requests[-1].results] == ["The time has ", "A message wok"]
    assert provider.requests[-1].user_texts[-1] == "Wake up."


async def test_a_delivery_reaches_a_sub_agent_through_its_parent(run, provider):
    provider.script(
        call("waiter", task="Go."), call("export", job="a"), call("export", job="b"), say("Both."), say("!")
    )
    started = await run(AgentConfig(name="boss", model="compat/local", tools=[waiter.as_tool()]))
    await started.deliver("b", "Second.")
    while (status := await started.status()).state != "waiting":
        await asyncio.sleep(0.05)
    assert [(wait.call_id, wait.key) for wait in status.waits] == [("call_1.call_1", "a")]
    await started.deliver("a", "First.")
    assert ((await started.result()).parsed, provider.requests[3].results) == ("!", ["First.", "Second."])


@pytest.mark.slow
async def test_waiting_is_no_working_time_but_the_deadline_holds(provider):
    in_a_process = tool(process=True, name="export")(export.function)
    patient = waiter.with_(name="patient", tools=[sleep, in_a_process], budget=Budget(max_duration=3_000))
    provider.script(
        call("sleep", seconds=9_000), calls(("export", {"job": "a"}), ("export", {"job": "b"})), say("Done.")
    )
    assert (await run_in_memory(patient, "Go.", deliver={"a": 0}.get)).parsed == "Done."
    assert [text[:11] for text in provider.requests[-1].results[1:]] == ["0", "[timed_out]"]
    provider.script(call("sleep", seconds=9_000))
    assert (await run_in_memory(patient.with_(budget=Budget(deadline=3_000)), "Go.")).ending == "deadline"


@pytest.mark.parametrize("arguments", [("",), (7,), ("a", 0), ("a", timedelta(days=400))])
def test_a_wait_has_a_key_and_an_end(arguments):
    with pytest.raises(ConfigError):
        WaitFor(*arguments)


async def has_checkpoint(client, run, page):
    while True:
        for each in (await described(client, run)).pending_activities:
            if any(b'{\\"page\\":%d}' % page in payload.data for payload in each.heartbeat_details.payloads):
                return
        await asyncio.sleep(0.05)


async def test_a_checkpoint_outlasts_a_kill_and_more_drains_than_there_are_attempts(client, serve, spawn, provider):
    provider.script(call("crawl"), say("Done."))
    doomed = await spawn(__name__, heartbeat_interval=1, heartbeat_timeout=3)
    run = await client.start("waiter", "Go.", context={"pages": 5})
    await has_checkpoint(client, run, 1)
    await doomed.kill()
    for page in (2, 3, 4):
        worker = await serve(waiter)
        await has_checkpoint(client, run, page)
        await worker.__aexit__()
    await serve(waiter)
    await run.result()
    assert provider.requests[1].results == ["Ended on page 5."]


async def test_a_checkpoint_that_cant_be_kept_fails_the_call(provider):
    @tool
    def hoard(ctx: ToolContext) -> None:
        ctx.checkpoint("x" * 70_000)

    provider.script(call("hoard"), say("Done."))
    await run_in_memory(waiter.with_(tools=[hoard]), "Go.")
    assert "A checkpoint may take 64,000 bytes" in provider.requests[1].results[0]


async def runs_of(schedule, count):
    while len(found := (await schedule.describe()).runs) < count:
        await asyncio.sleep(0.1)
    return found


async def test_a_schedule_is_made_changed_paused_listed_and_deleted(client, serve, provider):
    provider.respond = lambda request: say(request.user_texts[0])
    await serve(waiter)
    id = client.task_queue
    schedule = await client.schedule(waiter, "Nightly.", id=id, cron="0 3 * * *", timezone="Asia/Tokyo")
    assert ((shown := await schedule.describe()).next_at.hour, shown.when) == (18, "0 3 * * * Asia/Tokyo")
    await schedule.pause()
    await client.schedule("waiter", "Often.", id=id, every=1, overlap="allow")
    assert ((shown := await schedule.describe()).paused, shown.next_at, shown.overlap) == (True, None, "allow")
    await schedule.resume()
    first, *_ = await runs_of(schedule, 2)
    assert (await client.get(first, waiter).result()).parsed == "Often."
    while id not in [each.id async for each in client.schedules()]:
        await asyncio.sleep(0.1)
    with pytest.raises(ConfigError, match="taken by a schedule of agent 'waiter'"):
        await client.schedule("other", "Go.", id=id, every=60)
    await schedule.delete()
    with pytest.raises(RunNotFoundError):
        await schedule.pause()


async def test_a_schedule_may_cancel_the_run_that_is_still_going(client, serve, provider):
    provider.script(hang("So far"), say("Done."))
    await serve(waiter)
    schedule = await client.schedule(waiter, "Go.", id=client.task_queue, cron="0 0 29 2 *", overlap="cancel")
    await schedule.trigger()
    await provider.until(requests=1)
    await asyncio.sleep(1)  # A run's id has its second in it.
    await schedule.trigger()
    endings = [(await client.get(id).result()).ending for id in await runs_of(schedule, 2)]
    await schedule.delete()
    assert endings == ["cancelled", "success"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either cron"),
        ({"cron": "0 0 3 * * *"}, "five fields"),
        ({"cron": "0 25 * * *"}, "Temporal refuses"),
        ({"cron": "0 3 * * *", "timezone": "Paris"}, "no time zone"),
        ({"cron": "0 3 1 * 1"}, "both the day and the weekday"),
        ({"every": 86_400, "timezone": "Europe/Paris"}, "knows no time zone"),
        ({"every": 60, "overlap": "wait"}, "no overlap rule"),
    ],
)
async def test_a_bad_schedule_is_refused(options, cause, client):
    with pytest.raises(ConfigError, match=cause):
        await client.schedule(waiter, "Go.", id=client.task_queue, **options)

"""`sys.exit()` in a task, and cancels that no run asked for."""

import asyncio
import sys

import anyio
import pytest

from endstop.activities.usercode.running import RunningCode
from endstop.tools.base import OutcomeUnknownError
from tests.support.calls import until
from tests.support.provider import call, say
from tests.support.runs import results, statuses
from tests.workflows import exiting_agents
from tests.workflows.exiting_agents import leave


async def outcome(function, loop=None):
    running = RunningCode(function, "Tool t", loop or asyncio.get_running_loop())
    assert await running.wait(60)
    return running.result()


async def test_an_exit_under_gather_fails_only_its_own_call(spawn, client, provider, log, release):
    provider.respond = lambda request: say("Done.") if request.turns else call(request.user_texts[0])
    worker = await spawn(exiting_agents.__name__)
    other = await client.start("exiting", "charge")
    await until(lambda: log("charge"))
    run = await client.start("exiting", "gathers")
    await run.result()
    [result] = await results(run)
    assert (result.status, result.content) == ("failed", "RuntimeError: Tool gathers raised SystemExit(3)")
    release()
    await other.result()
    assert (await statuses(other), worker.process.returncode) == (["ok"], None)


async def test_the_applications_exit_ends_the_worker_and_fails_no_tool(spawn, serve, client, provider, log):
    provider.respond = lambda request: say("Done.") if request.turns else call(request.user_texts[0])
    worker = await spawn(exiting_agents.__name__)
    other = await client.start("exiting", "charge")
    await until(lambda: log("charge"))
    await client.start("exiting", "closes_the_loop")
    assert await worker.wait() == 3
    await serve(exiting_agents.agent)
    await other.result()
    assert await statuses(other) == ["outcome_unknown"]


async def test_an_exit_is_contained_in_every_kind_of_task_and_the_loops_own_factory_still_runs():
    loop, made = asyncio.get_running_loop(), []

    def factory(loop, coroutine, **options):
        made.append(coroutine.__name__)
        return asyncio.Task(coroutine, loop=loop, **options)

    async def in_a_group():
        async with asyncio.TaskGroup() as group:
            group.create_task(leave())

    async def in_anyio():
        async with anyio.create_task_group() as group:
            group.start_soon(leave)

    async def in_a_thread():
        await asyncio.gather(asyncio.to_thread(sys.exit, 3))

    def from_a_thread():
        asyncio.run_coroutine_threadsafe(leave(), loop).result()

    loop.set_task_factory(factory)
    for function in (in_a_group, in_anyio, in_a_thread, from_a_thread):
        with pytest.raises((RuntimeError, ExceptionGroup)) as raised:
            await outcome(function)
        assert "Tool t raised SystemExit(3)" in repr(raised.value)
    assert {"leave", "to_thread"} <= set(made)


def test_ctrl_c_in_a_tools_task_still_stops_the_loop():
    async def interrupted():
        raise KeyboardInterrupt

    async def handler():
        await asyncio.gather(interrupted())

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(outcome(handler))


@pytest.mark.parametrize("clean_up_raises", [False, True])
async def test_a_handler_whose_loop_closes_has_an_unknown_outcome(clean_up_raises):
    runner, began = asyncio.Runner(loop_factory=asyncio.new_event_loop), asyncio.Event()

    async def handler():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            if clean_up_raises:
                raise OSError("The connection is closed.")

    def application():
        with runner:
            runner.run(began.wait())

    with pytest.raises(OutcomeUnknownError, match="cancelled from outside its run"):
        await asyncio.gather(outcome(handler, runner.get_loop()), asyncio.to_thread(application))

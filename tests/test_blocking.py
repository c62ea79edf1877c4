"""`run_agent_sync` works where people use it: in a script, a notebook and a server's threads."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from endstop import AgentConfig, SyncClient, run_agent_sync, tool
from endstop.testing import ScriptedModel, call


def once(the_tool, **options):
    model = ScriptedModel(call(the_tool.name), "Done.")
    run_agent_sync(AgentConfig(name="a", model=model.name, tools=[the_tool]), "Go.", **options).unwrap()
    return model.requests[1].messages[-1].text


def in_a_notebook(work):
    async def cell():
        return work()

    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(cell())
    finally:
        loop.close()


def in_a_new_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


PLACES = {"script": lambda work: work(), "notebook": in_a_notebook, "thread": in_a_new_thread}


@pytest.mark.parametrize("place", PLACES)
def test_async_tools_keep_their_event_loop_from_call_to_call(client, place):
    loops = []

    @tool
    async def connect() -> None:
        loops.append(asyncio.get_running_loop())

    for _ in range(2):
        PLACES[place](lambda: once(connect))
    assert (loops[0] is loops[1], loops[0].is_closed()) == (True, False)


def test_an_async_tool_may_itself_make_a_blocking_call(client):
    @tool
    async def inner() -> str:
        return "from within"

    @tool
    async def outer() -> str:
        return once(inner)

    assert in_a_new_thread(lambda: once(outer)) == "from within"


@pytest.mark.parametrize("place", ["script", "notebook"])
def test_ctrl_c_cancels_the_run(client, place):
    @tool
    async def send() -> None:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await asyncio.Future()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            PLACES[place](lambda: once(send, id=client.task_queue))
    finally:
        signal.signal(signal.SIGINT, before)
    assert SyncClient(client).get(client.task_queue).status().ending == "cancelled"

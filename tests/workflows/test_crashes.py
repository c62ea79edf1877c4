"""What is logged of a worker that died, and how many a run may take down."""

import asyncio
import signal

import pytest

from endstop.activities.resources.crashes import RunningTools, report
from endstop.folders import data_folder
from tests.support.calls import until
from tests.support.provider import call, say
from tests.workflows import crashing_agents


def deaths(caplog):
    return [message for message in caplog.messages if "died while" in message]


@pytest.mark.parametrize(("how", "status"), [("segfault", -signal.SIGSEGV), ("exit", 7), ("kill", -signal.SIGKILL)])
async def test_the_next_worker_names_the_tools_that_ran(
    spawn, serve, client, provider, log, caplog, capfd, how, status
):
    provider.script(call("note"), call("charge"), call("die", how=how), say("Done."), say("Done."))
    worker = await spawn(crashing_agents.__name__, heartbeat_interval=0.2, heartbeat_timeout=3)
    bystander = await client.start("crashing", "Go.")
    await until(lambda: log("charge"))
    report(data_folder() / "running")
    assert not deaths(caplog), "it is still alive"
    culprit = await client.start("crashing", "Go.")
    assert await worker.wait() == status
    await serve(crashing_agents.agent)
    [message] = deaths(caplog)
    assert message.startswith(f"Worker {worker.pid} on ")
    assert message.endswith(f"ran: charge of run {bystander.id}; die of run {culprit.id}.")
    assert not list((data_folder() / "running").iterdir())
    assert how != "segfault" or " in die\n" in capfd.readouterr().err
    await bystander.result(), await culprit.result()


async def test_a_model_that_goes_on_calling_a_tool_that_crashes_ends_its_run(spawn, client, provider):
    provider.respond = lambda _: call("die", how="exit")
    run, died = await client.start("crashing", "Go."), 0
    ended = asyncio.create_task(run.result())
    while not ended.done():
        worker = await spawn(crashing_agents.__name__, heartbeat_interval=0.2, heartbeat_timeout=2)
        await asyncio.wait([ended, asyncio.create_task(worker.wait())], return_when=asyncio.FIRST_COMPLETED)
        died += worker.process.returncode is not None
    error = ended.result().error
    assert (error.category, error.tool, error.count, died) == ("tool_crashed", "die", 3, 3)


def test_the_list_grows_reuses_its_rows_and_goes_with_its_worker(tmp_path):
    running = RunningTools(folder := tmp_path / "running")
    removers = [running.add("long_name", str(n)) for n in range(100)]
    for remove in removers[1:]:
        remove()
    running.add("t", "é")
    [path] = folder.glob("*.tools")
    assert sorted(filter(None, path.read_text("utf-8").split("\0"))) == ["long_name of run 0", "t of run é"]
    running.close()
    removers[0]()
    assert not list(folder.iterdir())


def test_a_folder_that_cant_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    running = RunningTools(tmp_path / "file" / "running")
    running.add("t", "1")()
    running.add("t", "2")()
    [message] = caplog.messages
    assert "won't be logged" in message

"""A dependency that hangs holds up only what needs it, in a bounded number of threads, and no shutdown.

A named pipe that nobody writes to stands for a file on a network drive that has gone.
"""

import asyncio
import os
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from endstop import AgentConfig, File, tool
from endstop.activities import results
from endstop.activities.resources.attachments import Attachments, FileFetchError
from endstop.activities.usercode import abandoned
from endstop.activities.usercode.running import NotStartedError, RunningCode
from endstop.artifacts import Artifacts, FolderStore, folder, progress
from endstop.artifacts.errors import StoreUnavailableError
from endstop.memory import SQLiteMemory
from endstop.models.attachments import OPENAI
from endstop.records.files import FileRef
from endstop.records.messages import UserMessage
from endstop.testing import run_in_memory
from endstop.threads import Threads
from endstop.tools import files, workspace_tools
from tests.support.calls import call as call_tool
from tests.support.calls import until
from tests.support.provider import call, say
from tests.support.samples import image

KEY, OTHER = "a" * 32, "b" * 32
# As many as asyncio's own pool has threads.
ENOUGH_TO_FILL_A_POOL = min(32, (os.cpu_count() or 1) + 4)


@pytest.fixture
def hang():
    """`hang(path)` makes every read of that path hang, until the test ends."""
    pipes = []

    def hang(path):
        path.unlink(missing_ok=True)
        os.mkfifo(path)
        pipes.append(os.open(path, os.O_RDWR))

    yield hang
    for pipe in pipes:
        os.close(pipe)


@pytest.fixture
def gate():
    """Threads wait for it until the test ends."""
    yield (gate := threading.Event())
    gate.set()


async def test_runs_with_no_file_succeed_while_reads_hang_and_the_others_name_the_store(
    client, serve, provider, hang, tmp_path, monkeypatch
):
    monkeypatch.setenv("ENDSTOP_COMPAT_BASE_URL", f"{provider.url.replace('127.0.0.1', 'localhost')}/v1")
    provider.respond = lambda request: say("Done.")
    stuck = [await client.start("clerk", File(data=image(shade))) for shade in range(ENOUGH_TO_FILL_A_POOL)]
    for path in list((tmp_path / "artifacts").glob("?" * 32)):
        hang(path)
    monkeypatch.setattr(progress, "LONGEST_SILENCE", 0.2)
    await serve(AgentConfig(name="clerk", model="compat/local"))
    for result in await asyncio.gather(*(run.result() for run in stuck)):
        assert f"The artifact store {tmp_path / 'artifacts'} was silent" in result.error.message
    monkeypatch.setattr(progress, "LONGEST_SILENCE", 60)
    assert (await (await client.start("clerk", "Go.")).result()).parsed == "Done."
    assert (await (await client.start("clerk", File(data=image(99)))).result()).parsed == "Done."


async def test_a_file_that_hangs_takes_few_threads_however_often_it_is_tried(hang, tmp_path, monkeypatch):
    await (store := FolderStore(tmp_path)).put(OTHER, b"fine")
    hang(tmp_path / KEY)
    before = set(threading.enumerate())
    with monkeypatch.context() as patch:
        patch.setattr(progress, "LONGEST_SILENCE", 0.3)
        tries = (FolderStore(tmp_path).get(KEY) for _ in range(2 * folder.MOST_THREADS))
        assert set(map(type, await asyncio.gather(*tries, return_exceptions=True))) == {StoreUnavailableError}
    await until(lambda: len(set(threading.enumerate()) - before) <= folder.MOST_THREADS_FOR_A_PATH)
    assert await store.get(OTHER) == b"fine"


@pytest.mark.slow
async def test_a_read_that_hangs_doesnt_keep_the_process_from_exiting(hang, tmp_path):
    hang(tmp_path / KEY)
    program = f"""
import asyncio, contextlib
from endstop.artifacts import open_store
with contextlib.suppress(TimeoutError):
    asyncio.run(asyncio.wait_for(open_store({str(tmp_path)!r}).get({KEY!r}), 0.2))
"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
    try:
        assert await asyncio.wait_for(process.wait(), 60) == 0
    finally:
        with suppress(ProcessLookupError):
            process.kill()


async def test_calls_that_wait_for_memory_dont_each_wait_out_a_silent_store():
    fetches, outage = [], asyncio.Event()

    class Silent:
        async def get(self, key):
            fetches.append(key)
            await outage.wait()
            raise StoreUnavailableError("It was silent.")

    async def send(key):
        file = FileRef(id=key, name="a", media_type="image/png", size=100, tokens=1)
        with pytest.raises(FileFetchError, match="It was silent"):
            async with attachments.attach([UserMessage(text="", files=(file,))], OPENAI):
                pass

    attachments = Attachments(Artifacts(Silent()), memory=1)
    sending = asyncio.gather(*(send(f"{number:032x}") for number in range(5)))
    await asyncio.sleep(0)
    outage.set()
    await sending
    assert len(fetches) == 1


async def test_a_tools_many_files_wait_for_a_silent_store_only_once(provider, monkeypatch):
    tries = []

    async def silent(self, path):
        tries.append(path)
        raise StoreUnavailableError("It was silent.")

    monkeypatch.setattr(FolderStore, "mark", silent)
    provider.script(call("shots"), say("Blind."))
    shots = tool(name="shots")(lambda: [File(data=image(shade), name=f"s{shade}") for shade in range(3)])
    await run_in_memory(AgentConfig(name="clerk", model="compat/local", tools=[shots]), "Go.")
    [result] = provider.requests[1].results
    assert (len(tries), "It was silent." in result, result.count("is not shown")) == (1, True, 3)


async def test_a_pool_is_bounded_drops_cancelled_work_and_lets_subjects_take_turns(gate):
    pool, done = Threads("test", most=1), []
    first = asyncio.create_task(pool.run(gate.wait, "greedy"))
    subjects = ("greedy", "greedy", "cancelled", "modest")
    tasks = [asyncio.create_task(pool.run(partial(done.append, each), each)) for each in subjects]
    await asyncio.sleep(0)
    tasks[2].cancel()
    await asyncio.wait([tasks[2]])
    assert (done, [thread.name for thread in threading.enumerate()].count("test")) == ([], 1)
    gate.set()
    await asyncio.wait([first, *tasks])
    assert done == ["modest", "greedy", "greedy"]


async def test_code_whose_calls_hang_gets_no_more_threads_until_they_return(gate, monkeypatch):
    class Notes:
        def __init__(self, hangs):
            self.hangs = hangs

        def recall(self):
            return gate.wait() if self.hangs else "A note."

    async def recall(notes, timeout=60):
        running = RunningCode(partial(notes.recall), "Notes", asyncio.get_running_loop())
        return running.result() if await running.wait(timeout) else running.cancel()

    monkeypatch.setattr(abandoned, "MOST_FOR_ONE", 3)
    hanging, healthy = Notes(hangs=True), Notes(hangs=False)
    for _ in range(3):
        await recall(hanging, timeout=0)
    with pytest.raises(NotStartedError, match="3 earlier calls of it on this worker still hang"):
        await recall(hanging)
    assert await recall(healthy) == "A note."
    gate.set()
    for thread in threading.enumerate():
        if thread.name == "Notes":
            thread.join()
    assert await recall(hanging) is True


async def test_a_memory_whose_file_hangs_holds_up_no_other(gate, tmp_path, monkeypatch):
    touch, is_stuck = Path.touch, threading.Event()

    def hanging(path, **options):
        if path.name == "gone.db":
            is_stuck.set()
            gate.wait()
        touch(path, **options)

    monkeypatch.setattr(Path, "touch", hanging)
    gone, here = (SQLiteMemory(tmp_path / name, scope=None) for name in ("gone.db", "here.db"))
    threading.Thread(target=gone.recall, args=({}, "kettle"), daemon=True).start()
    is_stuck.wait()
    assert await asyncio.wait_for(Threads("other", most=1).run(partial(here.recall, {}, "kettle")), 30) == []


async def test_a_search_finds_its_folder_off_the_event_loop(tmp_path, monkeypatch):
    threads = []
    monkeypatch.setattr(files, "locate", lambda root, path: threads.append(threading.current_thread()))
    with pytest.raises(Exception, match="outside the workspace"):
        await call_tool(workspace_tools(tmp_path)[2], None, pattern="x")
    assert threading.current_thread() not in threads


async def test_a_cancel_doesnt_wait_for_a_slow_upload_of_a_tools_file(run, provider, monkeypatch):
    has_begun = threading.Event()

    async def endless(self, key, data):
        has_begun.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(FolderStore, "put", endless)
    monkeypatch.setattr(results, "LAST_SECONDS", 0.1)
    provider.script(call("shot"))
    shot = tool(name="shot")(lambda: File(data=image()))
    started = await run(AgentConfig(name="clerk", model="compat/local", tools=[shot]))
    assert await asyncio.to_thread(has_begun.wait, 60)
    await started.cancel()
    assert (await started.result()).ending == "cancelled"
    [ended] = [event.result async for event in started.events() if event.type == "tool_ended"]
    assert (ended.status, "interrupted before the artifact store" in ended.content) == ("ok", True)

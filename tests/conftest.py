import asyncio
import os
import signal
from contextlib import AsyncExitStack
from unittest import mock

import pytest
from filelock import FileLock

from endstop import Worker
from endstop.server import local
from tests.support import release
from tests.support.caller import CallerProcess
from tests.support.programs import or_skip
from tests.support.provider import Provider
from tests.support.valkey import Valkey
from tests.support.workers import WorkerProcess

OURS = ("ANTHROPIC_", "OPENAI_", "GEMINI_", "GOOGLE_API", "OPENROUTER_", "OTEL_", "TEMPORAL_", "ENDSTOP_")
KEPT = ("ENDSTOP_TEMPORAL_BIN", "ENDSTOP_CACHE")
ONE_PARTITION = {"matching.numTaskqueueReadPartitions": "1", "matching.numTaskqueueWritePartitions": "1"}


def pytest_configure():
    # A shell ignores SIGINT for its background jobs, and the processes that tests start would inherit that.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def endstop_server(request):
    """Endstop's own fixture, for a quarter less CPU: it doesn't wait for the disk, and a task queue has one partition.

    The chaos test and `tests/server` run the server as users have it.
    """
    with (
        mock.patch.dict(local.DYNAMIC_CONFIG, ONE_PARTITION),
        mock.patch.object(local, "PRAGMAS", (*local.PRAGMAS, "synchronous=off")),
    ):
        return request.getfixturevalue("endstop_server")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test sees the developer's keys, server or data folder."""
    for name in [name for name in os.environ if name.startswith(OURS) and name not in KEPT]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ENDSTOP_HOME", str(tmp_path / "endstop-home"))


@pytest.fixture
def client(isolated, endstop_client):
    return endstop_client


@pytest.fixture
def provider(isolated, monkeypatch):
    """A scripted provider on loopback. The test fails if it was sent what a real one would reject."""
    with Provider() as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        yield provider
    assert not provider.rejections


@pytest.fixture
async def valkey(client, monkeypatch):
    with or_skip():
        server = await asyncio.to_thread(Valkey)
    await server.start()
    monkeypatch.setenv("ENDSTOP_STREAM_URL", server.url)
    yield server
    await server.kill()


@pytest.fixture
def worker_options():
    """Override this to change every worker of a test. A busy test machine must not look like a dead one."""
    return {
        "heartbeat_interval": 0.2,
        "heartbeat_timeout": 30,
        "drain_timeout": 0.1,
        "retry_span": 0,
        "wait_for_code": 0,
    }


@pytest.fixture
async def serve(client, worker_options):
    """`await serve(agent)` starts a worker in this process, until the test ends."""
    async with AsyncExitStack() as stack:

        async def serve(*agents, **options):
            return await stack.enter_async_context(Worker(client, agents, **worker_options | options))

        yield serve


@pytest.fixture
def run(client, serve):
    """`await run(agent)` serves the agent, starts a run and gives its handle."""

    async def run(agent, input="Go.", **options):
        await serve(agent)
        return await client.start(agent, input, **options)

    return run


@pytest.fixture
async def spawn(client, tmp_path, request):
    """`await spawn(module)` starts a worker process for a module's agents, until the test ends.

    With `release="0.1.0"` it runs that release, and not today's code.
    """
    workers = []

    async def spawn(module, *, release=None, **options):
        installed = request.getfixturevalue("installed_release")(release) if release else None
        workers.append(worker := WorkerProcess(module, tmp_path, options, installed))
        return await worker.start()

    yield spawn
    await asyncio.gather(*(worker.kill() for worker in workers))


@pytest.fixture(scope="session")
def installed_release(tmp_path_factory):
    """`installed_release(version)` gives the folder that holds a release. All of xdist's processes share it."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def installed_release(version):
        (folder := shared / f"release-{version}").mkdir(exist_ok=True)
        try:
            with FileLock(folder / "lock"):
                return folder / "installed" if (folder / "installed").exists() else release.install(version, folder)
        except release.MissingError as error:
            # A skip in CI would let the promise lapse unseen.
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))

    return installed_release


@pytest.fixture
async def in_release(installed_release, version, client, provider, tmp_path):
    """`await in_release(function, *arguments)` calls an async function in a process of the test's `version`."""
    caller = await CallerProcess(tmp_path, installed_release(version)).start()
    yield caller.call
    await caller.kill()

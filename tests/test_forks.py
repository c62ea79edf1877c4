"""A forked child runs agents after its parent did, as in a pool of `multiprocessing`, Gunicorn or Celery."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from endstop import EndstopError
from endstop.artifacts import s3

PROGRAM = """
import asyncio, io, multiprocessing, os, sys, threading
from PIL import Image
from endstop import AgentConfig, File, SyncClient, Worker, background, run_agent_sync, threads
from endstop.testing import ScriptedModel, call
from endstop.tools import MCPServer

def reply(request):
    return request.messages[-1].text if len(request.messages) > 1 else call("demo__pid")

agent = AgentConfig(
    name="desk", model=ScriptedModel(reply).name, tools=[MCPServer("demo", command=[sys.executable, sys.argv[1]])]
)
client = SyncClient.connect()

def ask(side):
    Image.new("RGB", (side, side)).save(picture := io.BytesIO(), "PNG")
    return run_agent_sync(agent, ["Go.", File(data=picture.getvalue(), name="a.png")], id=f"{QUEUE}-{side}").unwrap()

def serve(_):
    async def work():
        async with Worker(client._client, [AgentConfig(name="plain", model=ScriptedModel("Served.").name)]):
            return await asyncio.to_thread(lambda: client.start("plain", "Go.").result(30).unwrap())
    return asyncio.run(work())

def copies_of_the_core():
    # With its parent's, a child crashes only now and then, which no test could count on.
    return len({line.split()[4] for line in open("/proc/self/maps") if "endstop-core-" in line})

QUEUE = os.environ["ENDSTOP_TASK_QUEUE"]
first = ask(1)
handle = client.get(f"{QUEUE}-1")

# Another thread is in the middle of its work at each fork.
is_held, may_go = threading.Event(), threading.Event()
def hold():
    with background._lock, threads.COMPUTING._lock:
        is_held.set()
        may_go.wait()
threading.Thread(target=hold).start()
is_held.wait()
with multiprocessing.get_context("fork").Pool(1) as pool:
    may_go.set()
    assert pool.apply(serve, [0]) == "Served."
    assert pool.apply(ask, [2]) != first, "The child must have an MCP server of its own."

# A server's child goes on with what it inherited, and exits as a script does.
if not (child := os.fork()):
    assert copies_of_the_core() == 0
    assert handle.result(30).parsed == first and copies_of_the_core() == 1
    if not (grandchild := os.fork()):
        os._exit(not handle.transcript() or copies_of_the_core() != 2)
    sys.exit(os.waitpid(grandchild, 0)[1] != 0 or not handle.transcript())
assert os.waitpid(child, 0)[1] == 0
assert ask(3).isdecimal() and handle.result(30).parsed == first
print("Done.")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only on Linux is it safe to fork a process that has threads.")
def test_a_child_has_its_own_connections_threads_and_servers_and_leaves_its_parents_working(client):
    server = Path(__file__).parent / "support" / "mcp_server.py"
    ran = subprocess.run([sys.executable, "-c", PROGRAM, server], capture_output=True, text=True, timeout=120)
    assert (ran.returncode, ran.stdout) == (0, "Done.\n"), ran.stderr


async def test_s3_is_refused_at_once_in_the_child_of_a_process_that_used_it(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:1")
    monkeypatch.setattr(s3, "_used_in", {os.getppid()})
    with pytest.raises(EndstopError, match='the method "spawn"'):
        await s3.S3Store("bucket").marks("folder")


LATE_IMPORT = """
import os
from temporalio.runtime import Runtime

Runtime.default()
if not os.fork():
    from endstop import SyncClient
    SyncClient.connect()
os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only on Linux is it safe to fork a process that has threads.")
def test_a_runtime_that_cannot_be_replaced_is_named_with_the_fix(client):
    ran = subprocess.run([sys.executable, "-c", LATE_IMPORT], capture_output=True, text=True, timeout=60)
    assert "ConfigError: This process was forked" in ran.stderr and '"spawn"' in ran.stderr

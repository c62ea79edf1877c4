import os
import signal
import socket
import subprocess
import sys

import pytest

from endstop.exceptions import ConfigError
from endstop.server import ensure_local, running_local, stop_local
from endstop.server.default import DefaultServer
from endstop.server.ports import free_port
from tests.support.calls import is_alive

STARTER = """
import asyncio, signal
from endstop.server import ensure_local
signal.signal(signal.SIGINT, signal.SIG_DFL)
print(asyncio.run(ensure_local()).pid, flush=True)
input()
"""


@pytest.mark.slow
async def test_processes_that_start_at_once_share_a_server_that_outlives_their_ctrl_c(monkeypatch):
    monkeypatch.setenv("ENDSTOP_SERVER_PORT", str(port := free_port()))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    starters = [subprocess.Popen([sys.executable, "-c", STARTER], **pipes) for _ in range(2)]
    pids = {starter.stdout.readline() for starter in starters}
    for starter in starters:
        os.killpg(starter.pid, signal.SIGINT)
        starter.communicate()
    (pid,) = map(int, pids)
    server = await ensure_local()
    assert (server.pid, server.port) == (pid, port)
    assert await stop_local()
    assert (is_alive(pid), running_local(), await stop_local()) == (False, None, False)


@pytest.mark.slow
async def test_it_takes_the_usual_port_if_that_is_free():
    assert (await ensure_local()).port == DefaultServer.preferred_port


@pytest.mark.slow
async def test_it_moves_off_a_usual_port_that_is_taken_and_stays_there_after_a_crash():
    with socket.create_server(("127.0.0.1", DefaultServer.preferred_port)):
        server = await ensure_local()
    assert server.port != DefaultServer.preferred_port
    await server.kill()
    assert (await ensure_local()).port == server.port


async def test_stopping_nothing_creates_nothing(home):
    assert not await stop_local()
    assert not home.exists()


@pytest.mark.parametrize("value", ["http", "0", "-1", "70000"])
async def test_a_bad_port_is_refused(monkeypatch, value):
    monkeypatch.setenv("ENDSTOP_SERVER_PORT", value)
    with pytest.raises(ConfigError, match="ENDSTOP_SERVER_PORT must be a number"):
        await ensure_local()

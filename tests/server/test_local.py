import asyncio
import http.client
import json
import socket
import subprocess
import sys

import psutil
import pytest
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import ListSearchAttributesRequest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, WorkflowExecutionStatus

from endstop.exceptions import ServerError
from endstop.server import SEARCH_ATTRIBUTES, LocalServer, find_binary, local
from tests.support.calls import is_alive

pytestmark = pytest.mark.slow


@pytest.fixture
def server(tmp_path):
    return LocalServer(tmp_path / "a folder", ui_port=0)


async def test_it_is_on_loopback_with_a_ui_long_retention_and_our_attributes(tmp_path):
    server = LocalServer(tmp_path / "server")
    await server.start()
    client = await Client.connect(server.address)
    namespace = await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="default"))
    assert namespace.config.workflow_execution_retention_ttl.ToTimedelta().days == 30
    found = await client.operator_service.list_search_attributes(ListSearchAttributesRequest(namespace="default"))
    assert found.custom_attributes == dict.fromkeys(SEARCH_ATTRIBUTES, IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD) | {
        "EndstopLabels": IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD_LIST
    }
    assert {c.laddr.ip for c in psutil.Process(server.pid).net_connections()} == {"127.0.0.1"}
    ui = http.client.HTTPConnection(server.ui_url.removeprefix("http://"))
    ui.request("GET", "/")
    assert ui.getresponse().status == 200
    ui.close()


async def test_an_older_database_gains_the_labels_attribute(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(local, "LABELS_ATTRIBUTE", "Other")
        await server.start()
        await server.kill()
    await server.start()
    client = await Client.connect(server.address)
    found = await client.operator_service.list_search_attributes(ListSearchAttributesRequest(namespace="default"))
    assert "EndstopLabels" in found.custom_attributes


@pytest.mark.parametrize("end", [LocalServer.stop, LocalServer.kill])
async def test_it_comes_back_at_the_same_address_with_its_runs(server, end):
    await server.start()
    address, pid = server.address, server.pid
    client = await Client.connect(address)
    run = await client.start_workflow("Anything", id="kept", task_queue="nobody")
    assert await end(server)
    assert (server.pid, is_alive(pid), await end(server)) == (None, False, False)
    await server.start()
    assert server.address == address
    assert (await run.describe()).status == WorkflowExecutionStatus.RUNNING


async def test_a_pid_that_now_belongs_to_a_stranger_is_left_alone(server):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stranger:
        server.folder.mkdir()
        (server.folder / "server.json").write_text(json.dumps({"pid": stranger.pid, "port": 0, "ui_port": 0}))
        assert not await server.kill()
        await server.start()
        assert server.pid not in (None, stranger.pid)
        stranger.communicate(b"\n")
    assert stranger.returncode == 0


@pytest.mark.parametrize("state", ["", '{"pid": 12', '{"pid": -1, "port": 0, "ui_port": 0}'])
def test_a_damaged_state_file_means_no_server(server, state):
    server.folder.mkdir()
    (server.folder / "server.json").write_text(state)
    assert (server.pid, server.attach()) == (None, False)


async def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ServerError, match=f"port {port}: another program"):
            await LocalServer(tmp_path / "server", port, ui_port=0).start()


async def test_a_strangers_server_that_wins_the_port_is_not_adopted(server, tmp_path, monkeypatch):
    await server.start()
    monkeypatch.setattr("endstop.server.local.is_free", lambda port: True)
    with pytest.raises(ServerError, match="exited as it started"):
        await LocalServer(tmp_path / "loser", server.port, ui_port=0).start()
    assert is_alive(server.pid)


async def test_a_failed_first_start_is_explained_and_leaves_no_half_made_database(server, script, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("ENDSTOP_TEMPORAL_BIN", str(script("broken", 'echo half > "$4"; echo disk full; exit 1')))
        with pytest.raises(ServerError, match=r"(?s)exited as it started.*disk full"):
            await server.start()
    await server.start()
    assert is_alive(server.pid)


async def test_a_server_that_never_answers_is_ended(server, script, monkeypatch):
    monkeypatch.setenv("ENDSTOP_TEMPORAL_BIN", str(script("mute", "while sleep 0.05; do :; done")))
    monkeypatch.setattr("endstop.server.local.START_TIMEOUT", 0.3)
    with pytest.raises(ServerError, match="did not answer"):
        await server.start()
    assert server.pid is None


async def test_a_server_behind_a_shim_is_started_and_ended(server, script, monkeypatch):
    monkeypatch.setenv("ENDSTOP_TEMPORAL_BIN", str(script("shim", f'"{await find_binary()}" "$@"; exit')))
    await server.start()
    (real,) = psutil.Process(server.pid).children()
    await server.kill()
    assert not is_alive(real.pid)


async def test_a_folder_that_cannot_be_made_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ServerError, match="Set ENDSTOP_HOME"):
        await LocalServer(tmp_path / "file/server").start()


async def test_tasks_that_start_at_once_share_one_server(tmp_path):
    servers = [LocalServer(tmp_path / "server", ui_port=0) for _ in range(4)]
    await asyncio.gather(*(server.start() for server in servers))
    assert len({(server.address, server.pid) for server in servers}) == 1

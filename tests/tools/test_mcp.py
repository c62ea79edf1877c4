import asyncio
import os
import re
import signal
import subprocess
import sys
import traceback

import psutil
import pytest

from endstop.exceptions import ConfigError
from endstop.server.ports import free_port
from endstop.tools.base import InvalidArgumentsError, OutcomeUnknownError, ToolError
from endstop.tools.mcp import MCPServer
from tests.support.calls import call, is_alive, until
from tests.support.mcp_server import AWKWARD_NAMES, COMMAND, SCHEMAS, HTTPServer, pid_in_call

pytestmark = pytest.mark.slow

SECRET = "s3cr3t-0123456789"
BEARER = {"Authorization": f"Bearer {SECRET}"}


async def use(server, name, /, **arguments):
    tools = {tool.name: tool for tool in await server.tools()}
    return await call(tools[f"{server.name}__{name}"], **arguments)


@pytest.fixture(scope="module")
def http():
    with HTTPServer(token=SECRET) as process:
        yield process


@pytest.fixture(scope="module")
def stdio():
    server = MCPServer("demo", command=COMMAND, env={"API_TOKEN": SECRET, "ROOT": "/srv/projects"})
    yield server
    asyncio.run(server.close())


@pytest.fixture(params=["stdio", "http"])
async def server(request):
    """The stdio session is shared by tests that each have their own event loop."""
    if request.param == "stdio":
        yield request.getfixturevalue("stdio")
    else:
        server = MCPServer("demo", url=request.getfixturevalue("http").url, headers=BEARER)
        yield server
        await server.close()


async def test_every_page_is_listed_under_legal_unique_names(server):
    tools = await server.tools()
    assert len({tool.name for tool in tools}) == len(SCHEMAS)
    assert all(re.fullmatch(r"demo__[\w-]{1,58}", tool.name) for tool in tools)
    assert all("properties" in tool.schema.parameters for tool in tools)
    awkward = [tool for tool in tools if tool.schema.description[5:-1] in AWKWARD_NAMES]
    assert sorted([await call(tool) for tool in awkward]) == sorted(AWKWARD_NAMES)
    assert await server.tools() is tools


async def test_concurrent_calls_each_get_their_own_result(server):
    results = await asyncio.gather(*(use(server, "add", a=n, b=1) for n in range(20)))
    assert results == [str(n + 1) for n in range(20)]


async def test_arguments_are_checked_against_the_servers_schema(server):
    with pytest.raises(InvalidArgumentsError, match="a: 'one' is not of type 'integer'"):
        await use(server, "add", a="one", b=2)


async def test_errors_fail_the_call_without_their_secrets(server):
    with pytest.raises(ToolError, match=r"^bad key \[redacted\]$"):
        await use(server, "fail", message=f"bad key {SECRET}")
    with pytest.raises(ToolError, match="Not today"):
        await use(server, "refuse")


async def test_content_that_is_not_text_is_described(server):
    assert [line.partition(" The file")[0] for line in (await use(server, "media")).splitlines()] == [
        "[image, not shown: image/png, 3000 bytes]",
        "[link to log: file:///log.txt]",
        "[resource file:///notes.txt]",
        "Some notes.",
        "[resource file:///a.pdf, not shown: application/pdf, 2 bytes]",
    ]
    assert await use(server, "structured") == '{"total": 3}'
    assert await use(server, "silent") == "The tool returned nothing."


async def test_cancelling_a_call_reaches_the_server_and_keeps_the_session(server, tmp_path):
    marker = tmp_path / "marker"
    task = asyncio.create_task(use(server, "hang", marker=str(marker)))
    pid = await pid_in_call(marker)
    task.cancel()
    await until(lambda: marker.read_text() == "cancelled")
    assert await use(server, "pid") == str(pid)


async def test_a_program_gets_its_own_variables_and_none_of_the_workers(stdio):
    assert await use(stdio, "env", name="ROOT") == "/srv/projects"
    assert await use(stdio, "env", name="API_TOKEN") == "[redacted]"
    assert await use(stdio, "env", name="PYTEST_CURRENT_TEST") == "unset"


def test_a_session_serves_one_event_loop_after_another(stdio):
    assert asyncio.run(use(stdio, "pid")) == asyncio.run(use(stdio, "pid"))


async def test_a_program_is_started_once_and_again_after_each_death_or_close(tmp_path):
    server = MCPServer("demo", command=COMMAND)
    try:
        (first,) = set(await asyncio.gather(*(use(server, "pid") for _ in range(5))))
        calls = [asyncio.create_task(use(server, "hang", marker=str(tmp_path / n))) for n in "ab"]
        assert [await pid_in_call(tmp_path / n) for n in "ab"] == [int(first)] * 2
        os.kill(int(first), signal.SIGKILL)
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert [type(outcome) for outcome in outcomes] == [OutcomeUnknownError] * 2

        second = int(await use(server, "pid"))
        session = server._pool._entries[None].connection._sessions[-1]
        os.kill(second, signal.SIGKILL)
        await until(lambda: session.retired)
        third = int(await use(server, "pid"))
    finally:
        await server.close()
    assert len({int(first), second, third}) == 3
    assert not is_alive(third)


@pytest.mark.parametrize("legacy", [False, True])
async def test_an_http_server_that_dies_is_reported_truthfully_and_found_again(tmp_path, legacy):
    with HTTPServer(legacy=legacy) as process:
        server = MCPServer("demo", url=process.url)
        try:
            assert len(await use(server, "repeat", text="ab", times=1_000_000)) == 2_000_000
            process.kill()
            with pytest.raises(ToolError, match="the call was not made"):
                await use(server, "pid")

            process.start()
            task = asyncio.create_task(use(server, "hang", marker=str(tmp_path / "marker")))
            await pid_in_call(tmp_path / "marker")
            process.kill()
            with pytest.raises(OutcomeUnknownError):
                await task

            process.start()
            assert await use(server, "pid") == str(process.process.pid)
            if legacy:  # The server has forgotten our session.
                process.kill()
                process.start()
                assert await use(server, "pid") == str(process.process.pid)
        finally:
            await server.close()


async def test_a_gateway_time_out_is_an_unknown_outcome_that_spares_other_calls(http, tmp_path):
    server = MCPServer("demo", url=http.url, headers=BEARER | {"X-Gateway-Loses": "add"})
    other = asyncio.create_task(use(server, "hang", marker=str(tmp_path / "marker")))
    await pid_in_call(tmp_path / "marker")
    with pytest.raises(OutcomeUnknownError, match="HTTP 504"):
        await use(server, "add", a=1, b=2)
    assert await use(server, "structured") == '{"total": 3}'
    assert not other.done()
    await server.close()
    with pytest.raises(OutcomeUnknownError):
        await other


async def test_options_apply_to_all_tools_or_to_some(http):
    per_tool = {"fail": {"approval": True, "timeout": 9}}
    server = MCPServer("d", url=http.url, headers=BEARER, only=["add", "fail"], per_tool=per_tool, timeout=5)
    tools = await server.tools()
    await server.close()
    assert [(t.name, t.approval, t.timeout) for t in tools] == [("d__add", False, 5), ("d__fail", True, 9)]


async def test_a_misspelt_tool_is_refused_rather_than_left_without_approval(http):
    server = MCPServer("demo", url=http.url, headers=BEARER, per_tool={"ad": {"approval": True}})
    with pytest.raises(ConfigError, match=r"no tool 'ad'. It has: add, "):
        await server.tools()
    await server.close()


async def test_a_server_that_cannot_be_opened_is_named_without_its_secrets(http):
    nowhere = f"http://me:{SECRET}@127.0.0.1:{free_port()}/{SECRET}/mcp?key={SECRET}"
    cases = {
        "HTTP 401": MCPServer("demo", url=http.url, headers={"Authorization": f"Bearer {SECRET}x"}),
        "ConnectError": MCPServer("demo", url=nowhere),
        "No such file": MCPServer("demo", command=["/no/such/program", SECRET]),
        "standard error": MCPServer("demo", command=[sys.executable, "-c", "pass"], env={"KEY": SECRET}),
    }
    for cause, server in cases.items():
        with pytest.raises(ToolError, match=f"MCP server 'demo'.*could not be opened.*{cause}") as caught:
            await server.tools()
        assert SECRET not in repr(server) + "".join(traceback.format_exception(caught.value))


async def test_a_program_that_never_answers_is_given_up_and_ended(monkeypatch):
    monkeypatch.setattr("endstop.tools.mcp.session.OPEN_TIMEOUT", 0.3)
    program = "import sys; sys.stdin.read()"
    with pytest.raises(ToolError, match="no answer within"):
        await MCPServer("mute", command=[sys.executable, "-c", program]).tools()
    assert not [p for p in psutil.Process().children() if is_alive(p.pid) and program in p.cmdline()]


async def test_an_old_list_is_fetched_again_on_the_same_session(stdio, monkeypatch):
    pid, tools = await use(stdio, "pid"), await stdio.tools()
    monkeypatch.setattr("endstop.tools.mcp.session.LISTING_LIFETIME", 0)
    fresh = await stdio.tools()
    assert fresh is not tools
    assert [tool.schema for tool in fresh] == [tool.schema for tool in tools]
    assert await use(stdio, "pid") == pid


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({}, "either command="),
        ({"command": ["x"], "url": "http://127.0.0.1/"}, "either command="),
        ({"command": ["x"], "headers": {}}, "either command="),
        ({"command": "npx server"}, "list of strings"),
        ({"command": []}, "list of strings"),
        ({"command": ["x"], "env": {"KEY": None}}, "'KEY' in env= .* must be a string"),
        ({"url": f"127.0.0.1/{SECRET}"}, "http:// or https://"),
        ({"url": "http://127.0.0.1/", "headers": {"Key": f"{SECRET}\nx"}}, "Header 'Key'"),
        ({"url": "http://127.0.0.1/", "headers": {f"Bearer {SECRET}": "x"}}, "name that HTTP"),
        ({"command": ["x"], "headers": lambda ctx: {}}, "either command="),
        ({"command": ["x"], "only": "add"}, "list of names"),
        ({"command": ["x"], "aproval": True}, "no option 'aproval'"),
        ({"command": ["x"], "per_tool": {"add": True}}, "maps names to options"),
        ({"command": ["x"], "per_tool": {"add": {"timeout": 0}}}, "positive"),
    ],
)
def test_a_malformed_server_is_refused_where_it_is_built(settings, complaint):
    with pytest.raises(ConfigError, match=complaint) as caught:
        MCPServer("demo", **settings)
    assert SECRET not in str(caught.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ConfigError, match=re.escape("pip install '.[mcp]'")):
        MCPServer("demo", command=["x"])


def test_describing_a_server_does_not_load_the_sdk():
    code = (
        "import sys; from endstop.tools.mcp import MCPServer; MCPServer('demo', command=['x']);"
        "print({'mcp', 'jsonschema'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

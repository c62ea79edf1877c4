"""Servers that are old, or that bend the protocol."""

import json
import sys

import jsonschema
import pytest

from endstop import AgentConfig
from endstop.testing import ScriptedModel, run_in_memory
from endstop.tools import MCPServer
from tests.support import sloppy_mcp_server
from tests.support.calls import call

pytestmark = pytest.mark.slow

ECHO = {"name": "echo", "inputSchema": {"type": "object"}}
BINS = {"bins": ["B-17", "C-02"]}


@pytest.fixture
async def serving():
    servers = []

    def serving(*tools, options=None, **behaviour):
        script = json.dumps({"pages": {"": {"tools": [ECHO, *tools]}}} | behaviour)
        servers.append(MCPServer("s", command=[sys.executable, sloppy_mcp_server.__file__, script], **options or {}))
        return servers[-1]

    yield serving
    for server in servers:
        await server.close()


async def shown(server, *texts, **reply):
    echo = next(tool for tool in await server.tools() if tool.name == "s__echo")
    return await call(echo, reply={"content": [{"type": "text", "text": text} for text in texts]} | reply)


async def run(server, **options):
    model = ScriptedModel("Done.")
    result = await run_in_memory(AgentConfig(name="a", model=model.name, tools=[server]), "Go.", **options)
    assert result.parsed == "Done."
    return model.requests[0], result.warnings


@pytest.mark.parametrize(
    ("text", "data"), [("2 bins listed.", BINS), ('{"count": 2}', BINS), ("2 bins.", {"result": 2}), ("Two.", [1, 2])]
)
async def test_a_summary_comes_with_its_data(serving, text, data):
    assert await shown(serving(), text, structuredContent=data) == f"{text}\n{json.dumps(data)}"


@pytest.mark.parametrize(
    ("texts", "data"),
    [
        ([json.dumps(BINS, indent=2)], BINS),
        (["2 bins.", json.dumps(BINS)], BINS),
        ([f"Found:\n```json\n{json.dumps(BINS)}\n```"], BINS),
        (["B-17"], {"result": "B-17"}),
        (["7"], {"result": 7}),
        (["7"], {"result": "7"}),
        (["B-17", "C-02"], {"result": ["B-17", "C-02"]}),
        (['{"a": 1}', '{"a": 2}'], {"result": [{"a": 1}, {"a": 2}]}),
    ],
)
async def test_data_is_not_said_twice(serving, texts, data):
    assert await shown(serving(), *texts, structuredContent=data) == "\n".join(texts)


async def test_a_malformed_result_is_still_what_the_tool_gave(serving):
    typed = ECHO | {"outputSchema": {"type": "object", "required": ["total"]}}
    server = serving(pages={"": {"tools": [typed]}})
    assert await shown(server, structuredContent=BINS) == json.dumps(BINS)
    assert await shown(server, "No data.") == "No data."
    assert await shown(server, content=None, structuredContent=BINS) == json.dumps(BINS)
    assert await shown(server, content="Bare.") == "Bare."
    assert await shown(server, content=[{"type": "json", "json": 1}]) == '{"type": "json", "json": 1}'


@pytest.mark.parametrize("fault", [{"old": True}, {"junk": 'Listening...\n\n{"level": "info"}\n[1]\n'}])
async def test_an_old_or_noisy_program_works(serving, fault):
    assert await shown(serving(**fault), "Hello.") == "Hello."


async def test_a_cursor_that_loops_ends_the_list(serving):
    pages = {"": {"tools": [ECHO], "nextCursor": "b"}, "b": {"tools": [ECHO | {"name": "more"}], "nextCursor": "b"}}
    assert [tool.name for tool in await serving(pages=pages).tools()] == ["s__echo", "s__more"]


async def test_instructions_are_shown_with_the_tools_and_without_secrets(serving):
    server = serving(instructions="List before you move. hush-1234", options={"env": {"API_KEY": "hush-1234"}})
    request, _ = await run(server)
    assert "s__:\nList before you move. [redacted]" in request.system
    request, _ = await run(server, allowed_tools=[])
    assert "List before" not in request.system


async def test_tools_that_cannot_be_called_are_left_out_with_a_warning(serving):
    server = serving(
        ECHO | {"name": "slow", "execution": {"taskSupport": "required"}},
        ECHO | {"name": "either", "execution": {"taskSupport": "optional"}},
        {"name": "odd", "inputSchema": {"type": "string"}},
        {"description": "Nameless."},
        options={"per_tool": {"slow": {"approval": True}}},
    )
    request, (slow, odd, nameless) = await run(server)
    assert [tool.name for tool in request.tools] == ["s__echo", "s__either", "read_artifact"]
    assert "'slow'" in slow and "MCP task" in slow
    assert "'odd'" in odd and "no name" in nameless


async def test_a_broken_schema_is_mended_and_costs_no_other_tool(serving):
    fields = {"a": {"type": "str", "description": "A."}, "b": "string", "c": {"properties": {"d": 5}, "anyOf": [1, 2]}}
    server = serving(
        {"name": "bare", "description": 7, "outputSchema": {"type": "array"}},
        {"name": "faulty", "inputSchema": {"properties": fields, "required": True, "oneOf": 5}},
    )
    schemas = {tool.name: tool.schema.parameters for tool in await server.tools()}
    assert list(schemas) == ["s__bare", "s__echo", "s__faulty"]
    assert schemas["s__faulty"]["properties"] == {"a": {"description": "A."}, "b": {}, "c": {"properties": {"d": {}}}}
    for schema in schemas.values():
        jsonschema.Draft202012Validator.check_schema(schema)

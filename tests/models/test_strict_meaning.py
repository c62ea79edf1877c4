"""`strict` never changes what a call means, and never ends a run that would work without it."""

import json
from typing import Literal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from endstop import AgentConfig, tool
from endstop.models import ModelRequest, strict
from endstop.models.omitting import OMITTED, LiveOmitter, without_omitted
from endstop.records.models import ToolSchema
from endstop.testing import conversation_in_memory, run_in_memory
from tests.support.provider import MODELS, call, http_error, say, truncated
from tests.support.provider_picky import Picky
from tests.support.quick import examples


class Move(BaseModel):
    kind: Literal["move"]
    to: str = "inbox"


class Assign(BaseModel):
    kind: Literal["assign"]
    to: str | None = None


class Patch(BaseModel):
    number: int
    assignee: str | None = None
    owner: str | None = "robin"
    priority: Literal["low", "high"] = "low"
    steps: list[Move | Assign] = []


WRITTEN = {"number": 7, "assignee": OMITTED, "owner": None, "priority": OMITTED}
WRITTEN["steps"] = [{"kind": "move", "to": OMITTED}, {"kind": "assign", "to": None}, {"kind": "assign", "to": OMITTED}]
MEANT = {"number": 7, "owner": None, "steps": [{"kind": "move"}, {"kind": "assign", "to": None}, {"kind": "assign"}]}


@pytest.mark.parametrize("protocol", ["native", "json"])
@pytest.mark.parametrize("api", MODELS)
async def test_a_field_can_be_left_out_or_set_to_null_at_any_depth(api, protocol, provider):
    written, got, events = MEANT if api == "messages" else WRITTEN, [], []

    @tool
    def update(patch: Patch, dry: bool = False) -> str:
        got.append(patch.model_dump(exclude_unset=True))
        return "Done."

    arguments = {"patch": written, "dry": False}
    calling = {"reply": {"type": "tool_call", "calls": [{"name": "update", "args": arguments}]}}
    answering = {"reply": {"type": "final_answer", "output": written}}
    if protocol == "json":
        provider.script(say(json.dumps(calling)), say(json.dumps(answering)))
    else:
        provider.script(call("update", **arguments), call("submit_output", **written))
    agent = AgentConfig(
        name="a", model=MODELS[api], tools=[update], output_schema=Patch, strict=True, protocol=protocol
    )
    result = await run_in_memory(agent, "Go.", on_event=events.append)
    assert (got, result.parsed, result.warnings) == ([MEANT], Patch(**MEANT), ())
    replies = [event for event in events if event.type == "model_replied"]
    assert json.loads(replies[-1].turn.calls[0].arguments) == MEANT
    held_to = {"": calling} if protocol == "json" else {"update": arguments, "submit_output": written}
    for name, value in held_to.items():
        jsonschema.validate(value, provider.requests[0].strict_schemas[name])
    assert (OMITTED in provider.requests[0].system) == (protocol == "json")


def narrowed(field, required=()):
    schema = {"type": "object", "properties": {"field": field}, "required": [*required]}
    request = ModelRequest(
        model="m", system="", messages=[], tools=[ToolSchema(name="t", description="", parameters=schema)]
    )
    [made] = strict.for_provider(request, strict.OPENAI, (warnings := []).append).tools
    assert isinstance(made, strict.StrictTool) != bool(warnings)
    return None if warnings else made.parameters


TEXT = {"type": "string"}


@pytest.mark.parametrize(
    "field",
    [
        {"type": "object", "properties": {}},
        {"type": "object", "properties": {"a": TEXT}, "additionalProperties": True},
        {"type": "object", "properties": {"a": TEXT}, "additionalProperties": {}},
        {"type": "object", "properties": {"a": TEXT}, "patternProperties": {"^x": TEXT}},
        {"type": "object", "properties": {"a": TEXT}, "required": ["b"]},
        {"type": "object", "properties": {"a": TEXT}, "allOf": [{"properties": {"b": TEXT}}]},
        {"type": "object", "properties": {"a": TEXT}, "oneOf": [{"type": "object", "properties": {"b": TEXT}}]},
        {"type": "string", "format": ["date"]},
    ],
)
def test_a_servers_schema_stays_plain_if_strict_would_narrow_it(field):
    assert narrowed(field) is None


@pytest.mark.parametrize("field", [TEXT | {"nullable": True}, {"type": ["string", "null"]}])
def test_a_servers_own_ways_to_allow_null_still_do(field):
    optional, required = (jsonschema.Draft202012Validator(narrowed(field, each)) for each in ((), ["field"]))
    assert all(optional.is_valid({"field": value}) for value in ("a", None, OMITTED))
    assert (required.is_valid({"field": None}), required.is_valid({"field": 1})) == (True, False)


texts = st.text('a"\\{}[],: ', max_size=4) | st.sampled_from([OMITTED, f'"a": "{OMITTED}"', OMITTED[:5]])
values = st.recursive(texts | st.none() | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner))


@settings(max_examples=examples(100), derandomize=True, deadline=None)
@given(st.dictionaries(texts, values | st.just(OMITTED), max_size=4), st.sampled_from([None, 1]), st.integers(1, 5))
def test_watchers_of_an_answer_see_what_the_run_gets(value, indent, piece):
    text, omitter = json.dumps(value, indent=indent), LiveOmitter()
    live = "".join(omitter.feed(text[at : at + piece]) for at in range(0, len(text), piece))
    assert json.loads(live) == json.loads(without_omitted(text))
    assert OMITTED not in json.loads(live).values()


def test_arguments_keep_their_digits_and_may_be_encoded_twice():
    written = json.dumps(f'{{"price": 0.10000000000000000001, "note": "{OMITTED}"}}')
    assert without_omitted(written) == '{"price": 0.10000000000000000001}'


def looker(api="chat", **options):
    return AgentConfig(name="a", model=MODELS[api], tools=[tool(name="look")(lambda: 1)], strict=True, **options)


@pytest.mark.parametrize(("status", "refusals"), [(400, 1), (422, 1), (500, 3)])
@pytest.mark.parametrize("api", MODELS)
async def test_a_refusal_of_strict_schemas_is_found_by_trying_without_and_remembered(api, status, refusals, provider):
    provider.respond = Picky(most_strict=0, way=status)
    async with conversation_in_memory(looker(api, fallbacks=["compat/other"])) as chat:
        results = [await (await chat.send(text)).result() for text in ("use look", "Again.")]
    assert [(each.parsed, "strict is off" in each.warnings[0]) for each in results] == [("Noted.", True)] * 2
    assert [bool(each.strict_schemas) for each in provider.requests] == [True] * refusals + [False] * 3
    assert len({each.model for each in provider.requests}) == 1


async def test_a_worker_remembers_it_for_later_runs(client, serve, provider):
    provider.respond = lambda request: (
        http_error(400) if request.strict_schemas else say('{"type": "final_answer", "output": "Hi."}')
    )
    await serve(agent := looker(protocol="json"))
    results = [await (await client.start(agent, "Go.")).result() for _ in range(2)]
    assert [(each.parsed, len(each.warnings), each.usage.llm_calls) for each in results] == [("Hi.", 1, 1)] * 2
    assert [bool(each.strict_schemas) for each in provider.requests] == [True, False, False]


async def test_a_refusal_of_something_else_leaves_strict_on(provider):
    provider.respond = Picky(words={"RUDE"})
    async with conversation_in_memory(looker()) as chat:
        _, result = [await (await chat.send(text)).result() for text in ("RUDE", "Hello.")]
    assert (result.warnings, bool(provider.requests[-1].strict_schemas)) == ((), True)


async def test_a_model_that_its_grammar_traps_gets_its_last_try_without(provider):
    provider.respond = lambda request: truncated(say("{    ")) if request.strict_schemas else say("Free.")
    result = await run_in_memory(looker(), "Go.")
    assert (result.parsed, "strict is off" in result.warnings[0]) == ("Free.", True)

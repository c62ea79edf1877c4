"""A value arrives exactly as it was given, or is refused."""

import asyncio
import datetime as dt
import enum
import itertools
import json
import uuid
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field, PlainSerializer, SecretStr, computed_field, create_model
from typing_extensions import TypedDict

from endstop import AgentConfig, Budget, Call, ConfigError, Rewrite, SyncClient, ToolContext, tool
from endstop.testing import ScriptedModel, call, run_in_memory
from tests.support.quick import examples


class Colour(enum.Enum):
    RED = "red"
    ONE = 1


def leaf(hint, values, write=json.dumps):
    """A type, with a strategy for a pair: the JSON text that a model writes, and the value that this means."""
    return hint, values.map(lambda value: (write(value), value))


def quoted(convert):
    return lambda value: json.dumps(convert(value))


TEXT = st.text(max_size=12) | st.sampled_from(["null", "12", '{"a": 1}', "```json\n1\n```", "\x00", " padded "])
MONEY = st.decimals(allow_nan=False, allow_infinity=False, places=2, min_value=-(10**22), max_value=10**22)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
HASHABLE = [
    leaf(str, TEXT),
    leaf(int, st.integers(-(10**40), 10**40)),
    leaf(int, st.integers(-(10**20), 10**20), lambda value: f"{value}.0"),
    leaf(float, st.floats(allow_nan=False, allow_infinity=False)),
    leaf(bool, st.booleans()),
    leaf(Decimal, MONEY, str),
    leaf(Decimal, MONEY, quoted(str)),
    leaf(bytes, TEXT.map(str.encode), quoted(bytes.decode)),
    leaf(uuid.UUID, st.uuids(), quoted(str)),
    leaf(dt.date, st.dates(), quoted(dt.date.isoformat)),
    leaf(dt.datetime, st.datetimes(timezones=st.none() | st.just(dt.UTC)), quoted(dt.datetime.isoformat)),
    leaf(
        dt.timedelta,
        st.integers(0, 10**6).map(lambda n: dt.timedelta(seconds=n)),
        quoted(lambda t: f"PT{t.total_seconds():.0f}S"),
    ),
    leaf(Colour, st.sampled_from(Colour), quoted(lambda colour: colour.value)),
    leaf(Literal["1", 1, None], st.sampled_from(["1", 1, None])),
    leaf(IPv4Address, st.ip_addresses(v=4), quoted(str)),
    leaf(PurePosixPath, st.just(PurePosixPath("a/b c")), quoted(str)),
]
LEAVES = [
    *HASHABLE,
    leaf(Any, JSON),
    leaf(int | str, st.integers() | TEXT),
    leaf(float | str, st.just(1.5) | TEXT, lambda value: "1.50" if value == 1.5 else json.dumps(value)),
    leaf(float, st.just(float("inf")), lambda _: '"Infinity"'),
    leaf(SecretStr, TEXT.map(SecretStr), quoted(SecretStr.get_secret_value)),
    leaf(
        Annotated[int, AfterValidator(lambda n: n * 100)], st.integers().map(lambda n: n * 100), lambda n: str(n // 100)
    ),
    leaf(Annotated[float, PlainSerializer(round)], st.floats(-9, 9)),
]


def sequence(hint, make):
    def build(inner):
        def join(pairs):
            return f"[{', '.join(text for text, _ in pairs)}]", make([value for _, value in pairs])

        return hint(inner[0]), st.lists(inner[1], max_size=3).map(join)

    return build


def record(inner, kind):
    hint, key = inner[0], "part"
    match kind:
        case "dict":
            made, build = dict[str, hint], lambda value: {"part": value}
        case "typed dict":
            made, build = TypedDict("Typed", {"part": hint}), lambda value: {"part": value}
        case "dataclass":
            made = build = dataclass(type("Data", (), {"__annotations__": {"part": hint}}))
        case "named tuple":
            made = NamedTuple("Named", [("part", hint)])  # noqa: UP014
            return made, inner[1].map(lambda pair: (f"[{pair[0]}]", made(pair[1])))
        case _:
            key = "a-part" if kind == "aliased" else key
            field = Field(validation_alias=key, serialization_alias=f"{key}-out", exclude=kind == "excluded")
            made = create_model("Model", part=(hint, field))
            build = lambda value: made.model_construct(part=value)  # noqa: E731
    return made, inner[1].map(lambda pair: (f'{{"{key}": {pair[0]}}}', build(pair[1])))


KINDS = ["dict", "typed dict", "dataclass", "named tuple", "aliased", "excluded", "plain"]
TYPES = st.recursive(
    st.sampled_from(LEAVES) | st.sampled_from(HASHABLE).map(sequence(lambda hint: frozenset[hint], frozenset)),
    lambda inner: (
        inner.map(sequence(lambda hint: list[hint], list))
        | inner.map(sequence(lambda hint: tuple[hint, ...], tuple))
        | inner.map(sequence(lambda hint: deque[hint], deque))
        | inner.map(lambda each: (each[0] | None, each[1] | st.just(("null", None))))
        | st.builds(record, inner, st.sampled_from(KINDS))
    ),
    max_leaves=3,
)
CASES = TYPES.flatmap(lambda each: st.tuples(st.just(each[0]), each[1]))


def seeded(count):
    return settings(
        max_examples=examples(count), derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, BaseModel) or hasattr(expected, "__dataclass_fields__"):
        actual, expected = vars(actual), vars(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple | deque):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


def saying(protocol, name, arguments):
    if protocol == "native":
        return Call(name=name, arguments=arguments)
    if name == "submit_output":
        return f'{{"type": "final_answer", "output": {arguments}}}'
    return f'{{"type": "tool_call", "calls": [{{"name": "{name}", "args": {arguments}}}]}}'


@seeded(300)
@given(CASES, st.sampled_from(["native", "json"]), st.sampled_from(["plain", "approved", "rewritten"]))
def test_a_value_goes_from_the_model_to_a_tool_unchanged(case, protocol, way):
    hint, (text, expected) = case
    received = []

    def take(value, other=0):
        received.append(value)

    take.__annotations__ = {"value": hint, "other": int}
    model = ScriptedModel(
        saying(protocol, "take", f'{{"value": {text}}}'), saying(protocol, "submit_output", '{"value": 1}')
    )
    agent = AgentConfig(
        name="a",
        model=model.name,
        protocol=protocol,
        output_schema=int,
        tools=[tool(approval=way == "approved")(take)],
        policy=(lambda call, _: Rewrite({**call.arguments, "other": 1})) if way == "rewritten" else None,
    )
    asyncio.run(run_in_memory(agent, "Go.", decide=lambda item: True))
    assert received, model.requests[1].messages[-1].text
    assert_same(received, [expected])


def answering(case, protocol, seen):
    hint, (text, _) = case
    answer = create_model("Answer", value=(hint, ...), id=(uuid.UUID, Field(default_factory=uuid.uuid4)))
    return AgentConfig(
        name="a",
        model=ScriptedModel(saying(protocol, "submit_output", f'{{"value": {text}}}')).name,
        protocol=protocol,
        output_schema=answer,
        accept=lambda value, _: seen.append(value),
        grader=lambda value, _: seen.append(value) or 1,
    )


@seeded(300)
@given(CASES, st.sampled_from(["native", "json"]))
def test_an_answer_is_the_same_for_accept_the_grader_and_the_caller(case, protocol):
    seen = []
    parsed = asyncio.run(run_in_memory(answering(case, protocol, seen), "Go.")).unwrap()
    assert_same(parsed.value, case[1][1])
    assert_same(seen, [parsed, parsed])


async def test_an_answer_is_the_same_for_every_reader_of_a_real_run(client, serve):
    cases = []
    seeded(60)(given(CASES)(lambda case: cases.append(case)))()
    seen = [[] for _ in cases]
    agents = [answering(case, "native", seen[n]).with_(name=f"a{n}") for n, case in enumerate(cases)]
    await serve(*agents)
    runs = [await client.start(agent, "Go.") for agent in agents]
    for case, agent, run, saw in zip(cases, agents, runs, seen, strict=True):
        first = (await run.result()).unwrap()
        untyped = (await client.get(run.id).result()).parsed
        reads = [
            (await client.get(run.id, output_schema=agent.output_schema).result()).parsed,
            (await asyncio.to_thread(SyncClient(client).get(run.id, agent).result)).parsed,
            agent.output_schema.model_validate_json(json.dumps(untyped)),
        ]
        assert_same(first.value, case[1][1])
        assert_same([*saw, *reads], [first] * 5)


async def answer_of(output_schema, **answer):
    model = ScriptedModel(call("submit_output", **answer))
    return await run_in_memory(AgentConfig(name="a", model=model.name, output_schema=output_schema), "Go.")


async def test_a_generated_default_stands_beside_an_excluded_field_and_a_computed_one():
    numbers = itertools.count(1)

    class Line(BaseModel):
        number: int = Field(default_factory=lambda: next(numbers), exclude=True)
        cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]

        @computed_field
        def label(self) -> str:
            return str(self.number)

    lines = (await answer_of(list[Line], value=[{"cents": 1}, {"cents": 2}])).parsed
    assert [(line.number, line.cents) for line in lines] == [(1, 100), (2, 200)]


async def test_a_type_that_never_validates_the_same_twice_is_refused_by_name():
    class Stamped(BaseModel):
        stamps: list[Annotated[str, AfterValidator(lambda _: uuid.uuid4().hex)]]

    result = await answer_of(Stamped, stamps=["x"])
    assert (result.ending, "another value for stamps.0 each time" in result.error.message) == ("invalid_config", True)


async def test_an_iterable_is_validated_before_it_is_handed_over():
    received = []

    @tool(approval=True)
    def add(numbers: Iterable[int]) -> None:
        received.append(list(numbers))

    model = ScriptedModel(call("add", numbers=[1, "x"]), call("add", numbers=[1, 2]), "Done.")
    await run_in_memory(AgentConfig(name="a", model=model.name, tools=[add]), "Go.", decide=lambda item: True)
    assert (model.requests[1].messages[-1].status, received) == ("invalid_arguments", [[1, 2]])


class Tenant(BaseModel):
    token: SecretStr


@pytest.mark.parametrize(
    ("context", "cause"),
    [
        ({"token": SecretStr("made-up")}, r"context\['token'\] is a secret"),
        ({"all": [Tenant(token="made-up")]}, r"context\['all'\]\[0\]\['token'\] is a secret"),
        ({"by": {1: "a", "1": "b"}}, "two keys that are the same"),
        ({"share": float("nan")}, "JSON data"),
    ],
)
async def test_a_context_that_json_would_spoil_is_refused(context, cause):
    with pytest.raises(ConfigError, match=cause):
        await run_in_memory(AgentConfig(name="a", model=ScriptedModel().name), "Go.", context=context)


async def test_a_context_arrives_as_its_json():
    @tool
    def look(ctx: ToolContext) -> str:
        return repr(dict(ctx.context))

    model = ScriptedModel(call("look"), "Done.")
    context = {"day": dt.date(2026, 1, 2), "price": Decimal("1.10"), "big": 10**30}
    await run_in_memory(AgentConfig(name="a", model=model.name, tools=[look]), "Go.", context=context)
    assert model.requests[1].messages[-1].text == repr({"day": "2026-01-02", "price": "1.10", "big": 10**30})


async def test_running_out_of_tool_calls_is_a_warning():
    @tool(polling=True)
    def poll() -> str:
        return "Not yet."

    model = ScriptedModel(call("poll"), [call("poll")] * 3, "It never finished.")
    agent = AgentConfig(name="a", model=model.name, tools=[poll], budget=Budget(max_tool_calls=2))
    result = await run_in_memory(agent, "Go.")
    assert (result.ending, result.warnings) == (
        "success",
        ("The model wanted more than 2 tool calls, and had to answer without. Raise max_tool_calls.",),
    )

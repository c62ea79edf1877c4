"""`strict`, `allow_text` and `by_model`, against a provider that refuses what the real ones do."""

import json
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, create_model

from endstop import AgentConfig, Ask, Budget, ConfigError, ModelSettings, tool
from endstop.testing import run_in_memory
from endstop.tools import ask_user, command_tool, sleep, workspace_tools
from tests.support.provider import MODELS, call, http_error, say
from tests.support.runs import seen

every_api = pytest.mark.parametrize("api", MODELS)


class Card(BaseModel):
    kind: Literal["card"]
    last_four: Annotated[str, Field(pattern=r"^\d{4}$")]


class Cash(BaseModel):
    kind: Literal["cash"]


class Bill(BaseModel):
    total: Decimal
    due: date | None = None
    currency: str = "EUR"
    paid_by: Annotated[Card | Cash, Field(discriminator="kind")]
    tags: list[str] = Field(default_factory=list)


class Tree(BaseModel):
    children: list["Tree"]


@tool
def look(order: int, limit: int = 5) -> str:
    return f"{order} {limit}"


def agent(api, **options):
    return AgentConfig(**{"name": "a", "model": MODELS[api], "strict": True, "output_schema": Bill} | options)


ANSWER = {"total": "1.50", "due": None, "currency": "EUR", "paid_by": {"kind": "cash"}, "tags": []}


@every_api
async def test_tools_and_terminals_are_strict_and_optional_fields_keep_their_defaults(api, provider):
    provider.script(call("look", order=7, limit=None), call("submit_output", **ANSWER | {"tags": None}))
    result = await run_in_memory(agent(api, tools=[look]), "Go.")
    assert (result.parsed, result.warnings) == (Bill(**ANSWER), ())
    assert provider.requests[1].results == ["7 5"]
    schemas = provider.requests[0].strict_schemas
    assert schemas.keys() == {"look", "read_artifact", "submit_output"}
    jsonschema.validate(ANSWER, schemas["submit_output"])
    for wrong in ({"extra": 1}, {"paid_by": {"kind": "card", "last_four": "1"}}):
        assert not jsonschema.Draft202012Validator(schemas["submit_output"]).is_valid(ANSWER | wrong)


@every_api
async def test_the_json_protocol_gets_a_schema_of_the_allowed_envelopes(api, provider):
    looking = {"reply": {"type": "tool_call", "calls": [{"name": "look", "args": {"order": 7, "limit": 5}}]}}
    answering = {"reply": {"type": "final_answer", "output": ANSWER}}
    provider.script(say(json.dumps(looking)), say(json.dumps(answering)))
    budget = Budget(max_llm_calls=2, on_max="wrap_up")
    result = await run_in_memory(agent(api, tools=[look], protocol="json", budget=budget), "Go.")
    assert result.parsed == Bill(**ANSWER)
    first, last = (jsonschema.Draft202012Validator(request.strict_schemas[""]) for request in provider.requests)
    assert [each.is_valid(reply) for each in (first, last) for reply in (looking, answering)] == [
        True,
        True,
        False,
        True,
    ]
    assert not first.is_valid(json.loads(json.dumps(looking).replace("look", "peek")))
    assert not first.is_valid({"reply": {"type": "final_answer", "output": "Text."}})


@pytest.mark.parametrize("protocol", ["native", "json"])
@pytest.mark.parametrize(
    ("api", "kind", "good", "bad", "warning", "is_strict"),
    [
        ("chat", dict[str, int], {"a": 1}, {"a": "x"}, "submit_output.field is an object with free-form keys", False),
        ("responses", list[Any], [1], 1, "submit_output.field[] may be any value", False),
        ("responses", tuple[int, str], [1, "a"], [1], "submit_output.field is a tuple", False),
        ("messages", Tree, {"children": []}, {}, "Tree holds itself", False),
        ("responses", Tree, {"children": []}, {}, None, True),
        ("messages", Annotated[int, Field(ge=1)], 1, 0, "can't enforce the minimum of submit_output.field", True),
        ("chat", Annotated[int, Field(ge=1)], 1, 0, None, True),
        ("chat", Annotated[str, Field(max_length=1)], "a", "ab", "the maxLength of submit_output.field", True),
    ],
)
async def test_what_cant_be_enforced_is_named_and_still_validated(
    protocol, api, kind, good, bad, warning, is_strict, provider
):
    for value in (bad, good):
        enveloped = say(json.dumps({"type": "final_answer", "output": {"field": value}}))
        provider.script(enveloped if protocol == "json" else call("submit_output", field=value))
    schema = create_model("Answer", field=(kind, ...))
    result = await run_in_memory(agent(api, output_schema=schema, protocol=protocol), "Go.")
    assert (result.parsed, bool(provider.requests[0].strict_schemas)) == (schema(field=good), is_strict)
    assert [warning in each for each in result.warnings] == ([True] if warning else [])


@every_api
async def test_the_ready_made_tools_bring_no_warning(api, provider, tmp_path):
    provider.script(call("submit_output", **ANSWER))
    helper = AgentConfig(name="helper", model=MODELS[api]).as_tool()
    tools = [ask_user, sleep, helper, command_tool(tmp_path), *workspace_tools(tmp_path)]
    result = await run_in_memory(agent(api, tools=tools), "Go.")
    assert (result.error, result.warnings) == (None, ())


async def test_past_anthropics_limit_the_terminal_stays_strict(provider):
    provider.script(call("submit_output", **ANSWER))
    tools = [tool(name=f"tool_{number}")(lambda: 1) for number in range(20)]
    result = await run_in_memory(agent("messages", tools=tools), "Go.")
    assert len(schemas := provider.requests[0].strict_schemas) == 20 and "submit_output" in schemas
    assert "a request may have 20 strict tools" in result.warnings[0]


@pytest.mark.parametrize(
    ("protocol", "reply"), [("native", "Which bill?"), ("json", '{"type": "final_answer", "output": "Which bill?"}')]
)
async def test_plain_text_may_stand_beside_terminals(protocol, reply, run, provider):
    provider.script(say(""), say(reply))
    result = await (await run(agent("chat", allow_text=True, protocol=protocol))).result()
    assert (result.parsed, result.terminal, result.usage.llm_calls) == ("Which bill?", None, 2)


async def test_a_person_may_amend_such_text(run, provider):
    provider.script(say("Which bill?"))
    started = await run(agent("chat", allow_text=True, accept=lambda answer, context: Ask()))
    await started.approve((await seen(started, "asked")).pending.id, {"value": "Which one?"})
    assert (await started.result()).parsed == "Which one?"


async def test_settings_may_differ_by_model(provider):
    provider.script(http_error(401), say("Done."))
    own = ModelSettings(max_output_tokens=77, extra={"temperature": 0})
    settings = ModelSettings(reasoning_effort="high", by_model={MODELS["chat"]: own})
    await run_in_memory(
        agent("messages", output_schema=None, fallbacks=[MODELS["chat"]], model_settings=settings), "Go."
    )
    first, second = (request.body for request in provider.requests)
    assert (first["output_config"], "temperature" in first) == ({"effort": "high"}, False)
    assert (second["max_tokens"], second["temperature"], "reasoning_effort" in second) == (77, 0, False)
    with pytest.raises(ConfigError, match="no known prefix"):
        agent("chat", model_settings={"by_model": {"local": {}}})


@every_api
async def test_the_words_on_a_nested_models_field_are_kept(api, provider):
    class Sale(BaseModel):
        buyer: Cash = Field(description="Who pays")

    provider.script(call("submit_output", buyer={"kind": "cash"}))
    await run_in_memory(agent(api, output_schema=Sale), "Go.")
    assert provider.requests[0].strict_schemas["submit_output"]["description"] == "buyer: Who pays"

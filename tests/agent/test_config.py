import dataclasses
import socket
from datetime import date, timedelta
from functools import partial
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

from endstop import AgentConfig, Budget, ConfigError, ModelGrader, ToolContext, tool
from endstop.agent import variants
from endstop.agent.registry import Registry


class Total(BaseModel):
    cents: int


@tool
def add(a: int, b: int) -> int:
    return a + b


agent = partial(AgentConfig, name="sums", model="claude-sonnet-5-5")


base = agent()


def only(names):
    return lambda call, context: call.tool in names


def nested(depth):
    return agent(tools=[nested(depth - 1).as_tool()] if depth else [])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: agent(name=""), "An agent can't be named ''"),
        (lambda: agent(model="llama3"), "has no known prefix"),
        (lambda: agent(fallbacks=["mystery/x"]), "has no known prefix"),
        (lambda: agent(fallbacks="gpt-6-luna"), "must be a list"),
        (lambda: agent(tools=[add, add]), "2 tools named 'add'"),
        (lambda: agent(tools=[len]), "Decorate it with @tool"),
        (lambda: agent(tools=[agent()]), r"Call .as_tool\(\)"),
        (lambda: agent(tools=[add], terminals={"add": Total}), "names a tool and a terminal"),
        (lambda: agent(tools=[tool(name="read_artifact")(add.function)]), "built-in"),
        (lambda: agent(output_schema=Total, terminals={"done": Total}), "Keep one"),
        (lambda: agent(output_schema=socket.socket), "has no JSON schema"),
        (lambda: agent(output_schema=Total(cents=1)), "has no JSON schema"),
        (lambda: agent(output_schema={"type": "object"}), "has no JSON schema"),
        (lambda: agent(budget={"max_llm_calls": 3}), "must be a Budget"),
        (lambda: agent(model_timeout=0), "model_timeout of agent 'sums' must be a positive"),
        (lambda: agent(model_settings={"max_tokens": 5}), "model_settings.max_tokens: Extra inputs"),
        (lambda: agent(protocol="xml"), '"native", "json" or an object'),
        (lambda: agent(policy=lambda call: None), r"a function of \(call, context\)"),
        (lambda: agent(memory="notes.db"), "`recall` and `store`"),
        (lambda: agent(instructions="x" * 1_000_001), "Shorten them"),
        (lambda: agent().with_(modle="gpt-6-luna"), "no field 'modle'"),
        (lambda: nested(6), "nest more than 5 deep"),
        (lambda: ModelGrader("gpt-6-luna", {}), "needs criteria"),
        (lambda: Budget(max_llm_calls=0), "max_llm_calls must be a whole number, 1 or more"),
        (lambda: Budget(max_tool_calls=True), "max_tool_calls must be"),
        (lambda: Budget(max_parse_retries=-1), "0 or more"),
        (lambda: Budget(max_cost_usd=float("nan")), "max_cost_usd must be a positive"),
        (lambda: Budget(deadline=timedelta(0)), "deadline must be a positive"),
        (lambda: Budget(on_max="go"), '"stop", "wrap_up" or "ask"'),
        (lambda: tool(lambda: None), "can't be named '<lambda>'"),
        (lambda: tool(name="f")(lambda x: None), "has no type hint"),
        (lambda: tool(name="f")(lambda *xs: None), "can't fill"),
        (lambda: tool("named"), "Give options by name"),
        (lambda: tool(idempotant=True), "no option 'idempotant'"),
        (lambda: tool(timeout=-1)(add.function), "timeout of tool 'add'"),
        (lambda: tool(approval=lambda args: True)(add.function), r"after the tool's own \(a, b, ctx\)"),
        (lambda: tool(verify=True)(add.function), "must be a function"),
        (lambda: Registry([agent(), agent()]), "Two different agents are named 'sums'"),
        (lambda: Registry([base.with_(policy=only({name})) for name in "ab"]), "Two different agents"),
    ],
)
def test_a_malformed_config_raises_where_it_is_built_and_names_the_fix(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_a_parameter_with_no_schema_is_named():
    def send(connection: socket.socket) -> None: ...

    with pytest.raises(ConfigError, match=r"tool 'send' has no JSON schema.*socket"):
        tool(send)


def test_a_config_is_frozen_and_with_makes_a_copy():
    tools = [add]
    first = agent(tools=tools, output_schema=Total)
    tools.clear()
    second = first.with_(model="gpt-6-luna")
    assert (first.model, second.model, second.tools) == ("claude-sonnet-5-5", "gpt-6-luna", (add,))
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.model = "gpt-6-luna"


def test_a_tools_schema_comes_from_its_hints_and_docstring():
    @tool
    def find(ctx: ToolContext, schema: str, limit: Annotated[int, Field(gt=0)] = 5) -> None:
        """Find tables.

        Args:
            schema: Where to look.
        """

    assert find.schema.description == "Find tables."
    assert find.schema.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["schema"],
        "properties": {
            "schema": {"type": "string", "description": "Where to look."},
            "limit": {"type": "integer", "exclusiveMinimum": 0, "default": 5},
        },
    }


def test_methods_and_partials_make_tools_that_can_still_be_called():
    class Till:
        def ring(self, cents: int, tax: int) -> int:
            return cents + tax

    ring = tool(name="ring")(partial(Till().ring, tax=2))
    assert ([*ring.schema.parameters["properties"]], ring(cents=1)) == (["cents"], 3)


@dataclasses.dataclass
class Limit:
    cents: int

    def check(self, call, context): ...


@pytest.mark.parametrize(
    ("field", "make"),
    [
        ("policy", lambda n: only({f"tool{n}"})),
        ("policy", lambda n: Limit(n).check),
        ("policy", lambda n: partial(lambda n, call, context: n, n)),
        ("output_schema", lambda n: list[int] if n else list[str]),
        ("tools", lambda n: [agent(name="helper", instructions=str(n)).as_tool()]),
    ],
)
def test_variants_are_told_apart_by_their_code_under_a_key_that_no_deploy_changes(field, make):
    one, same, other = (variants.describe(base.with_(**{field: make(n)})) for n in (0, 0, 1))
    assert one.code == same.code != other.code
    assert one.key == other.key != base.name


def test_a_lone_variant_answers_to_its_name():
    variant = base.with_(tools=[add])
    assert (Registry([variant]).get("sums"), Registry([variant, base]).get("sums")) == (variant, base)


def test_only_validation_that_runs_the_users_code_needs_a_thread():
    def plain(totals: list[Total], day: date | None = None) -> None: ...
    def checked(totals: list[Annotated[int, AfterValidator(abs)]]) -> None: ...

    assert [tool(each).validation_may_block for each in (plain, checked)] == [False, True]

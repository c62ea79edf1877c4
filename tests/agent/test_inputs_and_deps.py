"""Typed input, instructions as a function, and deps."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, SecretStr, field_validator
from typing_extensions import TypedDict

from endstop import AgentConfig, Allow, ConfigError, File, Rewrite, ToolContext, Worker, tool
from endstop.testing import run_in_memory
from tests.support.provider import call, say
from tests.support.runs import histories
from tests.support.samples import image


class Ticket(BaseModel):
    order_id: int = Field(alias="order")
    amount: Decimal = Decimal(0)
    due: date | None = None


def agent(**options):
    return AgentConfig(**{"name": "desk", "model": "compat/local"} | options)


SHOWN = '{"order":7,"amount":"0.10","due":null}'


@pytest.mark.parametrize("by_name", [False, True])
async def test_the_model_gets_the_validated_input(by_name, client, serve, provider):
    provider.respond = lambda request: say("Done.")
    await serve(desk := agent(input_schema=Ticket))
    ticket, file = Ticket(order=7, amount=Decimal("0.10")), File(data=image(), name="a")
    for input in (ticket, {"order": "7", "amount": "0.10"}, '{"order": 7, "amount": 0.10}', [file, ticket]):
        await (await client.start("desk" if by_name else desk, input)).result()
    assert [request.user_texts for request in provider.requests] == [[SHOWN]] * 3 + [[f"{SHOWN}\n[file: a]"]]
    assert len(provider.requests[-1].files) == 1


@pytest.mark.parametrize(("input", "cause"), [({"order": "x"}, "order: Input should be"), ("Hello.", "plain text")])
async def test_a_bad_input_never_reaches_a_model(input, cause, client, serve, provider):
    await serve(desk := agent(input_schema=Ticket))
    with pytest.raises(ConfigError, match=cause):
        await client.start(desk, input)
    start = {"agent": "desk", "input": input}
    await client.temporal.start_workflow("AgentRun", start, id=client.task_queue, task_queue=client.task_queue)
    result = await client.get(client.task_queue).result()
    assert (result.ending, cause in result.error.message, provider.requests) == ("invalid_config", True, [])


async def test_an_instance_is_not_validated_a_second_time(run, provider):
    class Price(BaseModel):
        cents: int

        @field_validator("cents")
        @classmethod
        def from_euros(cls, euros):
            return euros * 100

    provider.script(say("Done."))
    await (await run(agent(input_schema=Price), Price(cents=2))).result()
    assert provider.requests[0].user_texts == ['{"cents":200}']


async def test_inputs_and_schemas_that_cant_be():
    class Login(BaseModel):
        password: SecretStr

    with pytest.raises(ConfigError, match="is a secret"):
        await run_in_memory(agent(input_schema=Login), Login(password="x"))
    with pytest.raises(ConfigError, match="give the agent an input_schema"):
        await run_in_memory(agent(), {"order": 7})
    with pytest.raises(ConfigError, match="one object"):
        await run_in_memory(agent(input_schema=Ticket), ["Hurry.", Ticket(order=7)])
    with pytest.raises(ConfigError, match="must be a Pydantic model, a dataclass or a TypedDict"):
        agent(input_schema=list[int])


@dataclass
class Plain:
    order: int
    amount: Decimal = Decimal(0)


class Keys(TypedDict):
    order: int
    amount: Decimal


@pytest.mark.parametrize("kind", [Ticket, Plain, Keys])
async def test_a_sub_agents_parameters_are_its_fields(kind, provider):
    provider.script(call("child", order="x"), call("child", order=7, amount="9"), say("Child."), say("Done."))
    child, asked = agent(name="child", input_schema=kind), []
    parent = agent(
        tools=[child.as_tool(approval=lambda amount: amount < 5)],
        policy=lambda call, context: Rewrite({**call.arguments, "amount": Decimal("1.50")}),
    )
    result = await run_in_memory(parent, "Go.", decide=lambda item: not asked.append(item.arguments))
    assert {"order", "amount"} <= provider.requests[0].body["tools"][0]["function"]["parameters"]["properties"].keys()
    assert provider.requests[1].results[0].startswith("[invalid_arguments] order:")
    given = json.loads(provider.requests[2].user_texts[0])
    assert (result.parsed, given["order"], given["amount"], asked) == ("Done.", 7, "1.50", [given])


@pytest.fixture
def pool():
    @asynccontextmanager
    async def pool():
        log.append(("entered", task := asyncio.current_task(), asyncio.get_running_loop()))
        yield "pool-secret"
        log.append(("left", task is asyncio.current_task()))

    pool.log = log = []
    return pool


async def test_deps_are_entered_once_reach_all_the_code_and_stay_out_of_history(client, provider, pool):
    got = {}

    @tool
    async def look(ctx: ToolContext) -> str:
        got["tool"] = ctx.deps
        return "Seen."

    async def instructions(ctx):
        got.setdefault("instructions", []).append(ctx.deps)
        return f"Serve {ctx.context['tenant']}."

    desk = agent(
        deps=pool,
        instructions=instructions,
        tools=[agent(name="child", tools=[look]).as_tool()],
        policy=lambda call, ctx, deps: got.update(policy=deps) or Allow(),
        hooks=[lambda record, *, deps: got.update(hook=deps), lambda record: None],
        accept=lambda answer, context, deps: got.update(accept=deps),
        grader=lambda answer, context, deps: got.update(grader=deps) or 1,
    )
    provider.script(call("child", task="Look."), call("look"), say("Child."), say("Done."))
    async with Worker(client, [desk, agent(name="other", deps=pool)], max_history_events=1):
        run = await client.start(desk, "Go.", context={"tenant": "acme"})
        assert (await run.result()).warnings == ()
    secret = "pool-secret"
    assert got == dict.fromkeys(("tool", "policy", "hook", "accept", "grader"), secret) | {"instructions": [secret]}
    assert provider.requests[0].system == provider.requests[-1].system == "Serve acme."
    assert (pool.log[0][2], pool.log[1:]) == (asyncio.get_running_loop(), [("left", True)])
    for history in [*await histories(client, run.id), *await histories(client, f"{run.id}/call_1")]:
        assert not [event for event in history.events if secret.encode() in event.SerializeToString()]


async def test_a_worker_whose_deps_fail_does_not_start(client, pool):
    @asynccontextmanager
    async def broken():
        raise OSError("The database is away.")
        yield

    with pytest.raises(ConfigError, match=r"deps of agent 'other' can't be opened.*database is away"):
        await Worker(client, [agent(deps=pool), agent(name="other", deps=broken)]).__aenter__()


async def generator():
    yield 1


@pytest.mark.parametrize("deps", [generator, asyncio.sleep, asyncio.Lock(), "pool"])
def test_deps_that_give_no_context_manager_are_refused(deps):
    with pytest.raises(ConfigError, match="The deps of agent 'desk' must"):
        agent(deps=deps)


@pytest.mark.parametrize(("function", "cause"), [(lambda ctx: ctx.context["tenant"], "KeyError"), (repr, None)])
async def test_an_instructions_function_may_fail_or_give_way_to_text(function, cause, client, serve, provider):
    provider.script(say("Done."))
    await serve(desk := agent(instructions=function))
    result = await (await client.start(desk if cause else desk.with_(instructions="Mine."), "Go.")).result()
    assert cause in result.error.message if cause else provider.requests[0].system == "Mine."

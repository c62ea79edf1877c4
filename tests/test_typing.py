"""What a user's own type checker makes of Endstop."""

import subprocess
import sys
import typing
from dataclasses import fields
from pathlib import Path

import pytest
from temporalio.client import ClientConnectConfig

import endstop
from endstop.agent.config import AgentChanges
from endstop.server.connection import ConnectOptions

CATEGORIES = typing.get_args(typing.get_args(endstop.AgentError)[0])

PROGRAM = """
from typing import Annotated, Any, Literal, assert_never, assert_type

from pydantic import BaseModel

import endstop
from endstop import AgentConfig, Client, SyncClient, ToolContext, Worker, run_agent, run_agent_sync, run_as_child, tool
from endstop.server import connect

class Total(BaseModel):
    cents: int

class Handoff(BaseModel):
    why: str

@tool(idempotent=True)
async def add(a: int, b: int) -> int:
    return a + b

desk = AgentConfig(name="desk", model="gpt-6-luna", tools=[add], output_schema=Total)
chat = AgentConfig(name="chat", model="gpt-6-luna")
both = AgentConfig[Total | Handoff](name="both", model="gpt-6-luna", terminals={"a": Total, "b": Handoff})
typed = AgentConfig(name="typed", model="gpt-6-luna", input_schema=Handoff, output_schema=Total)
agents: list[AgentConfig[Any]] = [desk, typed]

async def use(client: Client, blocking: SyncClient) -> None:
    assert_type(await add(1, 2), int)
    assert_type((await run_agent(desk, "")).parsed, Total | None)
    assert_type((await run_agent(chat, "")).unwrap(), str)
    assert_type((await run_agent(both, "")).unwrap(), Total | Handoff)
    assert_type((await run_agent(desk.with_(model=""), "")).unwrap(), Total)
    assert_type((await run_agent(desk.with_(output_schema=Handoff), "")).unwrap(), Handoff)
    assert_type((await (await client.start(desk, "")).result()).unwrap(), Total)
    assert_type((await (await client.start("desk", "", output_schema=Total)).result()).unwrap(), Total)
    assert_type((await (await client.start("desk", "")).result()).unwrap(), Any)
    assert_type((await run_as_child(desk, "")).unwrap(), Total)
    assert_type(blocking.start(desk, "").result().unwrap(), Total)
    assert_type(run_agent_sync(desk, "").unwrap(), Total)
    assert_type(typed, AgentConfig[Total, Handoff])
    assert_type((await run_agent(typed, [Handoff(why=""), endstop.File("")])).unwrap(), Total)
    assert_type((await run_agent(desk.with_(allow_text=True), ["", endstop.File("")])).unwrap(), Total | str)
    await client.start(typed, Handoff(why=""))
    await client.start(typed, Total(cents=1))  # type: ignore
    await run_agent(typed, "")  # type: ignore

async def any_type_is_an_answer(client: Client, blocking: SyncClient) -> None:
    assert_type((await client.get("", output_schema=Total | Handoff).result()).unwrap(), Total | Handoff)
    assert_type(blocking.start("desk", "", output_schema=Literal["a", "b"]).result().unwrap(), Literal["a", "b"])
    assert_type(AgentConfig(name="", model="", output_schema=Total | Handoff), AgentConfig[Total | Handoff])
    assert_type(AgentConfig(name="", model="", output_schema=list[Total]), AgentConfig[list[Total]])
    assert_type(AgentConfig(name="", model="", output_schema=Literal["a", "b"]), AgentConfig[Literal["a", "b"]])
    assert_type(AgentConfig(name="", model="", output_schema=Annotated[int, "Cents."]), AgentConfig[int])
    assert_type(desk.with_(output_schema=Handoff | None), AgentConfig[Handoff | None])
    assert_type(AgentConfig(name="", model="", output_schema=None), AgentConfig[str])
    assert_type(typed.with_(input_schema=None), AgentConfig[Total])
    assert_type(desk.with_(input_schema=Handoff), AgentConfig[Total, Handoff])
    assert_type((await run_as_child("desk", "", output_schema=Total | Handoff)).unwrap(), Total | Handoff)
    desk.with_(output_schema=None, instructions=lambda ctx: ctx.run_id, model_settings={"max_tokens": 5})

async def misspelt(client: Client, blocking: SyncClient) -> None:
    desk.with_(modle="")  # type: ignore
    AgentConfig(name="", model="", instrctions="")  # type: ignore
    desk.with_(model=5)  # type: ignore
    desk.with_(output_schema=Handoff, modle="")  # type: ignore
    await run_agent(desk, "", contxt={})  # type: ignore
    await Client.connect(namepsace="")  # type: ignore
    SyncClient.connect(namespace="", artifacts="")
    SyncClient.connect(namepsace="")  # type: ignore
    blocking.schedule(desk, "", id="", corn="")  # type: ignore
    blocking.usage(lables={})  # type: ignore
    blocking.get("").fork(modle="")  # type: ignore
    await connect(namepsace="")  # type: ignore
    Worker.for_model(client, "", "", drain_timeout=5, max_concurrent_model_calls=2)
    Worker.for_model(client, "", "", drain_timout=5)  # type: ignore

@tool
def with_deps(ctx: ToolContext[Total], bare: ToolContext) -> None:
    assert_type(ctx.deps.cents, int)
    assert_type(bare.deps, Any)
    print(ctx.deps.typo)  # type: ignore

def instruct(ctx: ToolContext[Total]) -> str:
    with_deps(ToolContext(deps=Total(cents=1)), ToolContext())
    return str(desk.with_(instructions=instruct))
"""


def handler(name, kinds):
    cases = "".join(f"        case endstop.{kind.__name__}(): pass\n" for kind in kinds)
    head = f"def {name}(error: endstop.AgentError) -> None:\n    match error:\n"
    return f"{head}{cases}        case _: assert_never(error)\n"


def test_the_typed_options_are_those_that_are_taken():
    retyping = {"input_schema", "output_schema", "terminals", "allow_text"}
    assert {*AgentChanges.__annotations__, *retyping} == {
        each.name for each in fields(endstop.AgentConfig) if each.init
    }
    assert {*ConnectOptions.__annotations__, "target_host"} == {*ClientConnectConfig.__annotations__}


@pytest.mark.slow
def test_parsed_is_inferred_and_a_match_on_error_is_checked_for_exhaustiveness(tmp_path):
    lacking = [kind for kind in CATEGORIES if kind is not endstop.AgentStuckError]
    (program := tmp_path / "program.py").write_text(PROGRAM + handler("whole", CATEGORIES) + handler("part", lacking))
    root = Path(__file__).parents[1]
    checked = subprocess.run([sys.executable, "-m", "mypy", program], cwd=root, capture_output=True, text=True)
    [error] = [line for line in checked.stdout.splitlines() if ": error:" in line]
    assert f"program.py:{len(program.read_text().splitlines())}:" in error
    assert 'incompatible type "AgentStuckError"' in error

"""What a user's own type checker makes of Endstop."""

import subprocess
import sys
import typing
from pathlib import Path

import pytest

import endstop

CATEGORIES = typing.get_args(typing.get_args(endstop.AgentError)[0])

PROGRAM = """
from typing import Any, assert_never, assert_type

from pydantic import BaseModel

import endstop
from endstop import AgentConfig, Client, SyncClient, run_agent, run_agent_sync, run_as_child, tool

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
"""


def handler(name, kinds):
    cases = "".join(f"        case endstop.{kind.__name__}(): pass\n" for kind in kinds)
    head = f"def {name}(error: endstop.AgentError) -> None:\n    match error:\n"
    return f"{head}{cases}        case _: assert_never(error)\n"


@pytest.mark.slow
def test_parsed_is_inferred_and_a_match_on_error_is_checked_for_exhaustiveness(tmp_path):
    lacking = [kind for kind in CATEGORIES if kind is not endstop.AgentStuckError]
    (program := tmp_path / "program.py").write_text(PROGRAM + handler("whole", CATEGORIES) + handler("part", lacking))
    root = Path(__file__).parents[1]
    checked = subprocess.run([sys.executable, "-m", "mypy", program], cwd=root, capture_output=True, text=True)
    [error] = [line for line in checked.stdout.splitlines() if ": error:" in line]
    assert f"program.py:{len(program.read_text().splitlines())}:" in error
    assert 'incompatible type "AgentStuckError"' in error

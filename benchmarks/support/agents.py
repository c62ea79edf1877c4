"""The workload as an Endstop agent, on the defaults apart from its budget."""

from benchmarks.support.process import BenchmarkError
from benchmarks.support.workload import INSTRUCTIONS, MODEL, Task, read_page
from endstop import AgentConfig, AgentResult, Budget, tool

READER = AgentConfig(
    name="reader",
    model=f"compat/{MODEL}",
    instructions=INSTRUCTIONS,
    tools=[tool(read_page)],
    budget=Budget(max_llm_calls=1_000_000, max_tool_calls=1_000_000),
)
AGENTS = [READER]


def check_answer(task: Task, result: AgentResult[str]) -> None:
    if result.parsed != task.answer:
        raise BenchmarkError(f"Task {task.name} ended with {result.error or result.parsed!r}.")

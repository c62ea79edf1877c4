"""The airline's agent, for `endstop worker`. Its tools give the recorded results."""

import inspect
import json
from collections import Counter
from typing import Any

from pydantic_core import to_jsonable_python

from benchmarks.real_conversations.recordings import instructions, recordings
from benchmarks.real_conversations.signatures import PARAMETERS
from endstop import AgentConfig, Budget, ToolContext, ToolError, tool

calls_made: Counter[str] = Counter()


def recorded_tool(name: str, parameters: dict[str, Any]) -> Any:
    """A tool that fails unless it gets its conversation's next recorded call, so none can run twice or be altered."""

    async def handler(ctx: ToolContext, **arguments: Any) -> str:
        recording, number = recordings()[ctx.context["recording"]], calls_made[ctx.run_id]
        calls_made[ctx.run_id] += 1
        recorded = recording.calls[number]["function"]
        if (name, to_jsonable_python(arguments)) != (recorded["name"], json.loads(recorded["arguments"])):
            raise ToolError(f"Call {number + 1} of the recording is {recorded}.")
        return recording.results[number] + str(ctx.context.get("added_to_results", ""))

    handler.__name__, handler.__annotations__ = name, {"ctx": ToolContext, **parameters}
    handler.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, annotation=kind)
            for key, kind in handler.__annotations__.items()
        ]
    )
    return tool(handler)


AIRLINE = AgentConfig(
    name="airline",
    model="compat/gpt-4o",
    instructions=lambda ctx: instructions() + str(ctx.context.get("added_to_instructions", "")),
    tools=[recorded_tool(name, parameters) for name, parameters in PARAMETERS.items()],
    # The longest recorded turn makes 26 calls, and the default budget would stop it at 10.
    budget=Budget(max_tool_calls=50),
)

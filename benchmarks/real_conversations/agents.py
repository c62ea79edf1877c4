"""The airline's agent, for `endstop worker`. Its tools give the recorded results.

The recordings have no definitions of their tools, so these signatures are written from the calls that they hold.
"""

import inspect
import json
from collections import Counter
from typing import Any, NotRequired

from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from benchmarks.real_conversations.recordings import instructions, recordings
from endstop import AgentConfig, Budget, ToolContext, ToolError, tool


class Flight(TypedDict):
    flight_number: str
    date: str
    origin: NotRequired[str]
    destination: NotRequired[str]


class Passenger(TypedDict):
    first_name: str
    last_name: str
    dob: str


class Payment(TypedDict):
    payment_id: str
    amount: int


TRIP = {"origin": str, "destination": str}
BAGS = {"total_baggages": int, "nonfree_baggages": int}
PARAMETERS: dict[str, dict[str, Any]] = {
    "book_reservation": {
        "user_id": str,
        **TRIP,
        "flight_type": str,
        "cabin": str,
        "flights": list[Flight],
        "passengers": list[Passenger],
        "payment_methods": list[Payment],
        **BAGS,
        "insurance": str,
    },
    "calculate": {"expression": str},
    "cancel_reservation": {"reservation_id": str},
    "get_reservation_details": {"reservation_id": str},
    "get_user_details": {"user_id": str},
    "list_all_airports": {},
    "search_direct_flight": {**TRIP, "date": str},
    "search_onestop_flight": {**TRIP, "date": str},
    "send_certificate": {"user_id": str, "amount": int},
    "think": {"thought": str},
    "transfer_to_human_agents": {"summary": str},
    "update_reservation_baggages": {"reservation_id": str, **BAGS, "payment_id": str},
    "update_reservation_flights": {"reservation_id": str, "cabin": str, "flights": list[Flight], "payment_id": str},
    "update_reservation_passengers": {"reservation_id": str, "passengers": list[Passenger]},
}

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

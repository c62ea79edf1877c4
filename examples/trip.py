"""Books a flight, a hotel and a car, fails, and undoes all three, newest first. Run it with `python trip.py`."""

import asyncio

from endstop import AgentConfig, Budget, Call, Client, ToolContext, ToolError, ToolResult, Worker, tool
from endstop.models import ModelRequest
from endstop.testing import call
from pydantic import BaseModel

from model_choice import choose_model


class Booking(BaseModel):
    reference: str


# Stands in for the suppliers.
BOOKINGS: dict[str, str] = {}


def _book(ctx: ToolContext, what: str) -> Booking:
    BOOKINGS[reference := f"{what[0].upper()}-{ctx.idempotency_key[-8:]}"] = what
    print(f"Booked the {what}.")
    return Booking(reference=reference)


def cancel(result: Booking) -> None:
    print(f"Cancelled the {BOOKINGS.pop(result.reference)}.")


@tool(undo=cancel)
def book_flight(ctx: ToolContext, to: str) -> Booking:
    """Book a return flight."""
    return _book(ctx, f"flight to {to}")


@tool(undo=cancel)
def book_hotel(ctx: ToolContext, city: str) -> Booking:
    """Book a room."""
    return _book(ctx, f"hotel in {city}")


@tool(undo=cancel)
def book_car(ctx: ToolContext, city: str) -> Booking:
    """Book a hire car."""
    return _book(ctx, f"car in {city}")


@tool(read_only=True)
def check_visa(city: str) -> str:
    """Check that the traveller may enter. Do this last."""
    raise ToolError("The visa has expired.")


async def script(request: ModelRequest) -> list[str | Call]:
    """Stands in for the model when none is configured."""
    plan = [
        call("book_flight", to="Oslo"),
        *(call(name, city="Oslo") for name in ("book_hotel", "book_car", "check_visa")),
    ]
    done = sum(isinstance(message, ToolResult) for message in request.messages)
    return [plan[done]] if done < len(plan) else [call("submit_output", can_travel=False)]


class Trip(BaseModel):
    can_travel: bool


trip = AgentConfig(
    name="trip",
    model=choose_model("trip", script),
    instructions="Book a flight, a hotel and a car, one at a time, and then check the visa.",
    tools=[book_flight, book_hotel, book_car, check_visa],
    output_schema=Trip,
    # A trip that can't be made ends the run as `rejected`, and an error undoes it.
    accept=lambda answer, context: answer.can_travel or "The traveller can't go.",
    budget=Budget(max_rejections=0),
    on_error="undo",
)


async def main() -> None:
    client = await Client.connect(task_queue="trip-example")
    async with Worker(client, [trip]):
        run = await client.start(trip, "A week in Oslo.")
        print(f"The run ended in: {(await run.result()).ending}")
        for effect in await run.effects():
            print(f"  {effect.tool}: {effect.state}")
    print(f"Bookings left: {len(BOOKINGS)}. See it with: endstop show {run.id}")


if __name__ == "__main__":
    asyncio.run(main())

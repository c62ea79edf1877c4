"""Continue-as-new: when it is due, and how the state gets across."""

from datetime import timedelta
from typing import Any, NoReturn

from pydantic_core import from_json
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy

from endstop.records.data import PROMPT_LIMIT, Data
from endstop.workflows.view import Carried, RunView
from endstop.workflows.wire import pack, unpack, validator

ACTIVITY = "endstop.carry"
CROWDED_EVENTS = 30_000
CROWDED_BYTES = 32_000_000
MARK = b'{"continues":'


class Continuation(Data):
    """The input of every execution but the first. A state too large for it is copied in pages."""

    continues: str
    carried: dict[str, Any] | None = None


class CarryRequest(Data):
    execution: str
    offset: int


class CarryPage(Data):
    text: str
    more: bool


def continuation(raw: RawValue) -> Continuation | None:
    return unpack(Continuation, raw) if raw.payload.data.startswith(MARK) else None


def history() -> tuple[int, int]:
    info = workflow.info()
    return info.get_current_history_length(), info.get_current_history_size()


def is_full(view: RunView, since: tuple[int, int]) -> bool:
    (events, size), tuning = history(), view.state.spec.tuning
    return events - since[0] >= tuning.max_history_events or size - since[1] >= tuning.max_history_bytes


def is_possible(view: RunView) -> bool:
    return not view.state.lanes and not view.state.ending


def is_crowded() -> bool:
    """A long batch of calls never leaves its lanes empty by itself, and could reach the server's limits."""
    events, size = history()
    return events > CROWDED_EVENTS or size > CROWDED_BYTES


def continue_as_new(view: RunView) -> NoReturn:
    execution = workflow.info().run_id
    text = view.carried(execution).encode()
    inline = from_json(text) if len(text) <= PROMPT_LIMIT else None
    workflow.continue_as_new(pack(Continuation(continues=execution, carried=inline)))


async def restore(continuation: Continuation) -> RunView:
    """Copy everything into this execution's history, so that it never depends on one that may expire."""
    parts = [] if continuation.carried is None else [pack(continuation.carried).payload.data.decode()]
    more = not parts
    while more:
        raw = await workflow.execute_activity(
            ACTIVITY,
            pack(CarryRequest(execution=continuation.continues, offset=sum(map(len, parts)))),
            result_type=RawValue,
            summary="carry the run over",
            start_to_close_timeout=timedelta(minutes=5),
            heartbeat_timeout=timedelta(seconds=10),
            retry_policy=RetryPolicy(maximum_attempts=20, maximum_interval=timedelta(seconds=10)),
        )
        page = unpack(CarryPage, raw)
        parts.append(page.text)
        more = page.more
    carried: Carried = validator(Carried).validate_json("".join(parts))
    return RunView(carried.state, carried.generations)

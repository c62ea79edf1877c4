"""Continue-as-new: when it is due, and how the state gets across."""

from datetime import timedelta
from typing import Any, NoReturn

from pydantic_core import from_json
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy

from endstop.loop.versions import Version
from endstop.records.data import Data, replace
from endstop.records.limits import PROMPT_LIMIT
from endstop.workflows.view import RunView
from endstop.workflows.wire import pack, unpack

ACTIVITY = "endstop.carry"
MARK = b'{"continues":'


class Continuation(Data):
    """The input of every execution but the first. A state too large for it is copied in pages."""

    continues: str
    carried: dict[str, Any] | None = None
    version: int = 1


class CarryRequest(Data):
    execution: str
    offset: int


class CarryPage(Data):
    """`whole` is a digest of the text that this is a page of. Two releases may write one state differently."""

    text: str
    more: bool
    whole: str = ""


def continuation(raw: RawValue) -> Continuation | None:
    return unpack(Continuation, raw) if raw.payload.data.startswith(MARK) else None


def history() -> tuple[int, int]:
    info = workflow.info()
    return info.get_current_history_length(), info.get_current_history_size()


def is_full(view: RunView, since: tuple[int, int]) -> bool:
    (events, size), tuning = history(), view.state.spec.tuning
    # The trail only grows. If it were copied more often than this, history would grow faster than the run does.
    if view.state.rules.rules_in_order and size - since[1] < view.state.conduct.trail_size and not is_crowded(view):
        return False
    # Until the model has replied to a shortened transcript, the state holds the whole one too.
    if view.state.cuts.uncut is not None and not is_crowded(view):
        return False
    return events - since[0] >= tuning.max_history_events or size - since[1] >= tuning.max_history_bytes


def is_possible(view: RunView) -> bool:
    return not view.state.lanes and not view.state.ending


def is_crowded(view: RunView) -> bool:
    """A long batch of calls never leaves its lanes empty by itself, and could reach the server's limits."""
    (events, size), rules = history(), view.state.rules
    return events > rules.crowded_events or size > rules.crowded_bytes


def continue_as_new(view: RunView) -> NoReturn:
    execution = workflow.info().run_id
    text = view.carried(execution).encode()
    inline = from_json(text) if len(text) <= PROMPT_LIMIT else None
    workflow.continue_as_new(pack(Continuation(continues=execution, carried=inline, version=view.state.version)))


async def restore(continuation: Continuation, rules: Version) -> RunView:
    """Copy everything into this execution's history, so that it never depends on one that may expire."""
    carried = continuation.carried or from_json(await _fetch(continuation.continues))
    view = RunView.restored(carried)
    view.state = replace(view.state, version=rules.number)
    return view


async def _fetch(execution: str) -> str:
    pages: list[CarryPage] = []
    while not pages or pages[-1].more:
        raw = await workflow.execute_activity(
            ACTIVITY,
            pack(CarryRequest(execution=execution, offset=sum(len(page.text) for page in pages))),
            result_type=RawValue,
            summary="carry the run over",
            start_to_close_timeout=timedelta(minutes=5),
            heartbeat_timeout=timedelta(seconds=10),
            retry_policy=RetryPolicy(maximum_attempts=20, maximum_interval=timedelta(seconds=10)),
        )
        pages.append(unpack(CarryPage, raw))
        if pages[-1].whole != pages[0].whole:  # An upgrade came between two pages.
            pages = []
    return "".join(page.text for page in pages)

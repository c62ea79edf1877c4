"""Sparing a conversation's turn the activity that describes its agent, when that would only say "as before".

The worker that has the workflow has the agent too. If describing that takes no I/O and none of the user's code, the
workflow has it done on the spot, by the activity's own code. Nothing is recorded if the description is the known one,
so a replay takes that to be the answer unless the history has a marker for this turn. Anything else leaves the marker,
and the activity follows: a deploy, a message with another config, a worker that lacks the agent.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from temporalio import workflow

from endstop.loop.state import State
from endstop.records.outcomes import Prepared
from endstop.records.steps import Prepare
from endstop.workflows import versioning

Describe = Callable[[Prepare], Prepared | None]

TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-([0-9a-f]{2})")

_describe: ContextVar[Describe | None] = ContextVar("describe", default=None)


@contextmanager
def done_by(describe: Describe | None) -> Iterator[None]:
    """If the SDK makes a run's workflow within this block, that run asks `describe`."""
    token = _describe.set(describe)
    try:
        yield
    finally:
        _describe.reset(token)


class Describer:
    """That of one execution."""

    def __init__(self) -> None:
        self._describe, self._changes = _describe.get(), 0

    def as_known(self, step: Prepare, state: State) -> Prepared | None:
        """The step's outcome, or None if it takes an activity."""
        known, caller, rules = state.chat.last_spec, state.request.traceparent, state.rules
        if not (rules.describes_on_the_spot and known and known.is_plain and state.stage == "prepare"):
            return None
        # A marker costs more than it saves, so none is risked for a retry's own settings, or where changes are usual.
        if state.request.changes or self._changes >= rules.most_marked_changes:
            return None
        parent = TRACEPARENT.fullmatch(caller or "")
        if known.traceparent and caller and not parent:
            return None
        traceparent = known.traceparent and _span_under(parent)
        place = f"changed-after-{state.chat.began_after}"
        if versioning.was_found(state, place, lambda: self._has_changed(step, traceparent)):
            self._changes += 1
            return None
        return Prepared(spec=None, is_as_known=True, is_plain=True, traceparent=traceparent)

    def _has_changed(self, step: Prepare, traceparent: str | None) -> bool:
        now = self._describe(step) if self._describe else None
        if not (now and now.is_as_known and now.is_plain) or now.warnings:
            return True
        return _kind_of(now.traceparent) != _kind_of(traceparent)


def _span_under(parent: re.Match[str] | None) -> str:
    """A new span as OpenTelemetry's default sampler would have it, with ids that a replay draws again."""
    draw = workflow.random().getrandbits
    trace_id, is_sampled = (parent[1], int(parent[2], 16) & 1) if parent else (f"{draw(128) or 1:032x}", 1)
    return f"00-{trace_id}-{draw(64) or 1:016x}-{is_sampled:02x}"


def _kind_of(traceparent: str | None) -> str | None:
    """Whether there is any telemetry, whether there are traces, and whether this one is sampled."""
    return traceparent and traceparent[-2:]

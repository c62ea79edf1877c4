"""One call of the current turn, in each phase on its way to a result.

    Open ──────────────────────────────────────────────► Finished
      ├──► Unverified ──────────────────────────────────────┤
      ├──► Waiting ─────────────────────────────────────────┤
      └──► HandedOver ──► ChildRunning ──► ChildEnded ──────┘

Any phase can be cut short to `Finished`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Discriminator, Tag

from endstop.records.messages import Call, ToolResult
from endstop.records.outcomes import Delegated, Ruled
from endstop.records.result import OpenWait
from endstop.records.signals import Need
from endstop.records.spec import Lineage
from endstop.records.trail import Trail, TrailCall

# Where a run stands with the lock on rulings: see `rulings.py`.
Lock = Literal["absent", "requested", "held"]


class Basics(TypedDict):
    call: Call
    attempt: int
    approved: bool
    edited: bool
    ruling: Ruled | None


@dataclass(frozen=True, kw_only=True)
class _Slot:
    """`call` holds the arguments as they now stand. It has a `ruling` once it is known to have been let through."""

    call: Call
    attempt: int = 1
    approved: bool = False
    edited: bool = False
    ruling: Ruled | None = None

    @property
    def basics(self) -> Basics:
        """What every phase passes on to the next."""
        return Basics(
            call=self.call, attempt=self.attempt, approved=self.approved, edited=self.edited, ruling=self.ruling
        )


@dataclass(frozen=True, kw_only=True)
class Open(_Slot):
    """It waits for its turn or for a person, or it is running. `drains` of its attempts were cut short by a
    drain, or after a new `checkpoint`, and don't count.
    """

    drains: int = 0
    # The digest of the values that a person approved as they were shown.
    seal: str = ""
    checkpoint: str = ""
    # A policy looks at the earlier calls to rule on this one.
    needs_lock: bool = False
    # Of its latest step: whether that may rule by the earlier calls, and whether it can't reach the handler.
    uses_lock: bool = False
    is_only_ruled_on: bool = False


@dataclass(frozen=True, kw_only=True)
class Unverified(_Slot):
    """Its worker was lost. The tool's `verify` has yet to look, and then this is its result."""

    unverified: ToolResult


@dataclass(frozen=True, kw_only=True)
class Waiting(_Slot):
    """For a delivery under `key`, or with none just for the time."""

    key: str | None
    until: float

    @property
    def shown(self) -> OpenWait:
        until = datetime.fromtimestamp(self.until, UTC)
        return OpenWait(call_id=self.call.id, tool=self.call.name, key=self.key, until=until)


@dataclass(frozen=True, kw_only=True)
class HandedOver(_Slot):
    """It is a task for a sub-agent, which has yet to start."""

    delegated: Delegated


@dataclass(frozen=True, kw_only=True)
class ChildRunning(_Slot):
    """The sub-agent `is_idle` if its `waits` are all that it is doing."""

    delegated: Delegated
    share: Lineage
    waits: tuple[OpenWait, ...] = ()
    is_idle: bool = False
    # Why it waits for more money under a quota, if that is all that it is doing.
    quota_wait: str = ""
    # Its parent was paused or resumed, and has yet to tell it.
    is_owed_pause_news: bool = False
    lock: Lock = "absent"
    # It is held until it gets a grant, and has had so many: see `funding.py`.
    need: Need | None = None
    grants: int = 0

    @property
    def only_waits(self) -> bool:
        return self.is_idle or bool(self.quota_wait) or self.lock == "requested" or self.need is not None


@dataclass(frozen=True, kw_only=True)
class ChildEnded(_Slot):
    """The sub-agent's result has yet to be collected. It has no `trail` if it got no chance to hand that over."""

    delegated: Delegated
    share: Lineage
    child_ended: Literal[True] = True
    lock: Lock = "absent"
    trail: Trail | None = None


@dataclass(frozen=True, kw_only=True)
class Finished(_Slot):
    result: ToolResult
    trail_calls: tuple[TrailCall, ...] = ()


def _phase(stored: dict[str, Any]) -> str:
    """A stored slot has no tag. The latest phase whose own field is set is its phase."""
    return next(
        (name for name in ("result", "unverified", "until", "child_ended", "share", "delegated") if stored.get(name)),
        "",
    )


Slot = Annotated[
    Annotated[Open, Tag("")]
    | Annotated[Unverified, Tag("unverified")]
    | Annotated[Waiting, Tag("until")]
    | Annotated[HandedOver, Tag("delegated")]
    | Annotated[ChildRunning, Tag("share")]
    | Annotated[ChildEnded, Tag("child_ended")]
    | Annotated[Finished, Tag("result")],
    Discriminator(_phase),
]


def is_idle(slots: Sequence[Slot], waiting: Collection[str] = ()) -> bool:
    """Whether all the calls that are open only wait: for a time or a delivery, or because they are among `waiting`."""
    waits = [
        isinstance(slot, Waiting) or (isinstance(slot, ChildRunning) and slot.only_waits) or slot.call.id in waiting
        for slot in slots
        if not isinstance(slot, Finished)
    ]
    return all(waits) and bool(waits or waiting)

"""One call of the current turn, in each phase on its way to a result.

    Open ──────────────────────────────────────────────► Finished
      ├──► Unverified ──────────────────────────────────────┤
      └──► HandedOver ──► ChildRunning ──► ChildEnded ──────┘

Any phase can be cut short to `Finished`.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Discriminator, Tag

from endstop.records.messages import Call, ToolResult
from endstop.records.outcomes import Delegated
from endstop.records.spec import Lineage


class Basics(TypedDict):
    call: Call
    attempt: int
    approved: bool
    edited: bool


@dataclass(frozen=True, kw_only=True)
class _Slot:
    """`call` holds the arguments as they now stand."""

    call: Call
    attempt: int = 1
    approved: bool = False
    edited: bool = False

    @property
    def basics(self) -> Basics:
        """What every phase passes on to the next."""
        return Basics(call=self.call, attempt=self.attempt, approved=self.approved, edited=self.edited)


@dataclass(frozen=True, kw_only=True)
class Open(_Slot):
    """It waits for its turn or for a person, or it is running. `drains` of its attempts ended in a drain."""

    drains: int = 0
    # The digest of the values that a person approved as they were shown.
    seal: str = ""


@dataclass(frozen=True, kw_only=True)
class Unverified(_Slot):
    """Its worker was lost. The tool's `verify` has yet to look, and then this is its result."""

    unverified: ToolResult


@dataclass(frozen=True, kw_only=True)
class HandedOver(_Slot):
    """It is a task for a sub-agent, which has yet to start."""

    delegated: Delegated


@dataclass(frozen=True, kw_only=True)
class ChildRunning(_Slot):
    delegated: Delegated
    share: Lineage


@dataclass(frozen=True, kw_only=True)
class ChildEnded(_Slot):
    """The sub-agent's result has yet to be collected."""

    delegated: Delegated
    share: Lineage
    child_ended: Literal[True] = True


@dataclass(frozen=True, kw_only=True)
class Finished(_Slot):
    result: ToolResult


def _phase(stored: dict[str, Any]) -> str:
    """A stored slot has no tag. The latest phase whose own field is set is its phase."""
    return next(
        (name for name in ("result", "unverified", "child_ended", "share", "delegated") if stored.get(name)), ""
    )


Slot = Annotated[
    Annotated[Open, Tag("")]
    | Annotated[Unverified, Tag("unverified")]
    | Annotated[HandedOver, Tag("delegated")]
    | Annotated[ChildRunning, Tag("share")]
    | Annotated[ChildEnded, Tag("child_ended")]
    | Annotated[Finished, Tag("result")],
    Discriminator(_phase),
]

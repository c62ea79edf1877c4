"""Pending items as interrupts, and a resume's entries as decisions."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from ag_ui import core as ui
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from endstop.api.ag_ui.body import LEFT_OUT
from endstop.api.errors import RefusedError
from endstop.api.outside import View
from endstop.exceptions import ConfigError
from endstop.records.data import faults
from endstop.records.result import Pending
from endstop.runs.handles.handle import RunHandle

M = TypeVar("M", bound=BaseModel)

# It returns False if the run has yet to validate an edit.
Decide = Callable[[], Awaitable[bool | None]]


class Place(NamedTuple):
    """An interrupt's id says all that a resume needs, since no server remembers it.

    `asked` is the cursor of the item's `Asked`. The item's own id won't do: an edited call may be asked about again,
    and a repeated resume must not approve that. `told` is the last cursor that the client was told of, and `turn` is
    the id of the message that began the turn.
    """

    asked: int
    told: int
    turn: str

    def __str__(self) -> str:
        return f"{self.asked}:{self.told}:{self.turn}"

    @classmethod
    def parse(cls, id: str) -> Self:
        if not (found := re.fullmatch(r"([0-9]{1,12}):([0-9]{1,12}):(.{1,200})", id, re.DOTALL)):
            raise unknown(id)
        return cls(int(found[1]), int(found[2]), found[3])


class Approval(BaseModel):
    # A misspelt edit must not approve the call as it was.
    model_config = ConfigDict(strict=True, extra="forbid")

    approved: bool
    edited_args: dict[str, Any] | None = Field(None, alias="editedArgs")
    reason: str = ""


# assistant-ui shows its buttons only for a schema with no other keywords than these. Pydantic's would have more.
APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object", "description": "Replaces all the arguments."},
        "reason": {"type": "string", "description": "Why it is denied. The model is told."},
    },
    "required": ["approved"],
}


class Answer(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    answer: str


def unknown(id: str) -> ConfigError:
    return ConfigError(f"This thread has had no interrupt {id!r:.250}.")


def interrupt(
    place: Place, view: View, whole: Pending, call_id: str, sub_agent: str | None, refusal: str | None
) -> ui.Interrupt:
    """An approval of a call that the client hasn't seen, such as a sub-agent's, stands alone as a confirmation does."""
    item = view.of(whole)
    arguments = to_json(item.arguments).decode()
    if item.kind == "question":
        reason, message = "input_required", str(item.arguments.get("question", ""))
    elif item.kind == "confirmation":
        reason, message = "confirmation", f"Accept this answer of {item.agent}? {arguments}"
    elif item.kind == "budget":
        reason, message = "confirmation", f"Raise the budget of {item.agent} to {arguments}?"
    elif not call_id:
        reason, message = "confirmation", f"Let {item.agent} call {item.tool} with {arguments}?"
    else:
        reason, message = "tool_call", f"Let {item.agent} call {item.tool} with {arguments}?"
    return ui.Interrupt(
        id=str(place),
        reason=reason,
        message="\n".join(filter(None, [refusal, item.reason, message])),
        tool_call_id=call_id or None,
        subagent_run_id=sub_agent,
        response_schema=Answer.model_json_schema() if item.kind == "question" else APPROVAL_SCHEMA,
        metadata={"endstop": view.data(whole) | ({"refusal": refusal} if refusal else {})},
    )


def decision(run: RunHandle[Any], item: Pending, entry: ui.ResumeEntry, by: str) -> Decide:
    """What `entry` asks for, yet to be done. Raises `ConfigError` if its payload doesn't fit the item."""
    if entry.status == "cancelled":
        return partial(run.deny, item.id, by=by)
    if LEFT_OUT.encode() in to_json(entry.payload):
        raise RefusedError(413, f"The payload for interrupt {entry.interrupt_id!r} doesn't fit in a body this large.")
    if item.kind == "question":
        text = entry.payload if isinstance(entry.payload, str) else _payload(Answer, entry).answer
        return partial(run.answer, item.id, text, by=by)
    approval = _payload(Approval, entry)
    if approval.approved:
        return partial(run.approve, item.id, approval.edited_args, by=by)
    return partial(run.deny, item.id, approval.reason, by=by)


def _payload(kind: type[M], entry: ui.ResumeEntry) -> M:
    try:
        if isinstance(entry.payload, str):  # CopilotKit sends what a front-end tool has answered as JSON text.
            return kind.model_validate_json(entry.payload)
        return kind.model_validate(entry.payload)
    except ValidationError as error:
        problem = f"The payload for interrupt {entry.interrupt_id!r} doesn't fit its responseSchema."
        raise ConfigError(f"{problem} {faults(error)}") from None

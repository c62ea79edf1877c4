"""The outside of a run: all that a confined caller is shown unless it may inspect.

Everything here is a list of what may pass. A field, an event or an error that isn't named stays inside, so one that is
added later is safe until someone decides otherwise. The outside has the same records as the inside, with fewer fields,
and its events keep their cursors. So one client can read either.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import cache
from typing import Any, TypeVar, cast, get_args

from pydantic import BaseModel
from pydantic_core import to_json, to_jsonable_python

from endstop.api.principal import Principal, rights_of
from endstop.exceptions import ConfigError, ControlError, EndstopError, RunNotFoundError
from endstop.records import events as on
from endstop.records.data import Data, digest
from endstop.records.errors import AgentError
from endstop.records.files import FileRef
from endstop.records.findings import Citation
from endstop.records.messages import Turn, UserMessage
from endstop.records.result import AgentResult, GivenDecision, Pending, RunStatus, Spending
from endstop.records.usage import Usage
from endstop.runs.finding.summaries import RunSummary
from endstop.runs.handles.inbox import InboxItem
from endstop.runs.reading.accepted import Unapplied

M = TypeVar("M", bound=BaseModel)

EVENT = ("type", "cursor", "step", "time")
ITEM = ("id", "kind", "expires_at", "decision")
# As on the inside, these are absent if they are empty.
IF_ANY = ("set_aside", "dropped_files", "is_set_aside", "citations")

# The records that pass, each with its fields that do. `View._fields` and `View.shows` have the rules that depend on a
# record's values.
PASSES: dict[type[BaseModel], tuple[str, ...]] = {
    # What the user said.
    on.RunStarted: (*EVENT, "input", "files"),
    on.MessageReceived: (*EVENT, "id", "text", "when_busy"),
    on.Steered: (*EVENT, "text", "files", "message_id"),
    UserMessage: ("role", "origin", "text", "files", "is_set_aside"),
    FileRef: ("id", "name", "media_type", "size", "pages"),
    Unapplied: ("kind", "time", "id", "text", "files", "when_busy", "turn", "item", "decision"),
    # What is said to the user.
    on.ModelReplied: (*EVENT, "turn"),
    Turn: ("role", "text", "citations"),
    Citation: ("url", "title", "start", "end", "quote"),
    on.TextDelta: (*EVENT, "text", "offset"),
    on.AnswerDelta: (*EVENT, "text", "offset", "terminal"),
    on.TextReset: EVENT,
    # That work or a person is awaited.
    on.TurnStarted: (*EVENT, "id"),
    on.ModelStarted: EVENT,
    on.ModelFailed: EVENT,
    on.WaitStarted: EVENT,
    on.Paused: EVENT,
    on.Resumed: EVENT,
    on.Asked: (*EVENT, "pending"),
    on.Decided: (*EVENT, "id", "decision"),
    on.ApprovalUnused: (*EVENT, "id"),
    GivenDecision: ("decision",),
    Pending: ITEM,
    InboxItem: (*ITEM, "run_id", "run_agent", "is_paused", "labels", "asked_at"),
    RunStatus: ("id", "state", "ending", "step", "awaiting", "cursor"),
    RunSummary: (
        "id",
        "agent",
        "kind",
        "labels",
        "state",
        "ending",
        "started_at",
        "ended_at",
        "is_readable",
        "failed_turns",
    ),
    # How it ended.
    on.TurnEnded: (*EVENT, "ids", "result"),
    on.RunEnded: (*EVENT, "ending", "error"),
    AgentResult: ("run_id", "parsed", "terminal", "error", "set_aside", "dropped_files", "citations"),
    **dict.fromkeys(get_args(get_args(AgentError)[0]), ("category",)),
}
# What one who may decide is shown besides: all that is needed to judge an item, and what a colleague made of it.
OF_AN_ITEM = ("agent", "tool", "arguments", "reason", "messages", "untrusted", "refusal", "spending")
OF_A_DECISION = ("by", "text", "arguments")
# Any other reply is a summary, or was sent back to the model.
REPLIES_THAT_STAND = ("answer", "calls", "paused")

# These very classes speak only of the request. A subclass, such as `CodecError`, may speak of the server.
PLAIN_ERRORS = (ConfigError, RunNotFoundError)
REFUSED = "The run refused this. It may have ended or been closed, the item may be settled, or too many messages wait."
FAILED = "The server can't do this now. Its log says why."

# Code that reads a record finds these in the required fields that stayed in, or else None. They are never sent.
BLANKS: dict[object, object] = {str: "", Usage: Usage()}


def is_users(run: RunSummary) -> bool:
    """A sub-agent's run, an undo and a rehearsal are each a part of another run's inside."""
    return not (run.parent_id or run.kind == "undo" or run.is_rehearsal)


class View:
    """What one principal is shown. For one that may inspect, everything passes as it is."""

    def __init__(self, principal: Principal) -> None:
        self._name, self._rights = principal.name, rights_of(principal)
        self.has_inside = "inspect" in self._rights
        # The digests of the stopped replies that `events` has come to, which the outside could watch being written.
        self._stopped_replies: set[str] = set()

    def shows(self, record: BaseModel) -> bool:
        """Whether any of this record passes."""
        match record:
            case _ if self.has_inside or not isinstance(record, Data):  # The API's own wrappers only hold records.
                return True
            case RunSummary():
                return is_users(record)
            case Citation():  # A source that isn't on the web is one of the agent's own files.
                return bool(record.url)
            case on.Steered():  # Otherwise it is what the staff told the model.
                return bool(record.message_id)
            case Unapplied():
                return record.kind != "steer"
            case on.TextDelta():  # With a call's id, it is a tool's output.
                return record.call_id is None and not record.is_draft
            case on.AnswerDelta():
                return not record.is_draft
        return _kind(record) in PASSES

    def shows_content(self, item: Pending) -> bool:
        """Whether it is shown what the item asks, and not only that there is one."""
        return self.has_inside or "decide" in self._rights or item.kind == "question"

    def of(self, record: M) -> M:
        """The record with only what passes. A field that stays in is unset, and has its default or a blank."""
        if self.has_inside:
            return record
        kind, passed = type(record), {name: self._value(value) for name, value in self._fields(record).items()}
        return kind.model_construct(set(passed), **_blanks(kind) | passed)

    def json(self, record: BaseModel) -> str:
        return record.model_dump_json() if self.has_inside else to_json(self.data(record)).decode()

    def data(self, record: BaseModel) -> dict[str, Any]:
        """What passes of a whole record, as JSON data."""
        if self.has_inside:
            return record.model_dump(mode="json")
        return dict(to_jsonable_python(_set_fields(self.of(record)), inf_nan_mode="null"))

    async def events(self, events: AsyncIterator[on.Event]) -> AsyncGenerator[on.Event, None]:
        """Those that it is shown any of, each still whole. Closing this closes `events`."""
        async with aclosing(cast(AsyncGenerator[on.Event, None], events)) as source:
            was_writing = False
            async for event in source:
                match event:
                    case on.ModelFailed():
                        was_writing = event.was_replying
                    case on.TurnStarted() | on.ModelStarted():
                        was_writing = False
                    case on.TurnEnded() if was_writing and event.result.output:
                        self._stopped_replies.add(digest(event.result.output))
                if self.shows(event):
                    yield event

    def explain(self, error: EndstopError) -> str:
        """A run's refusal may name a member of staff or quote a validator, and a failure may name our servers."""
        if self.has_inside or type(error) in PLAIN_ERRORS:
            return str(error)
        if isinstance(error, ControlError):
            return str(error) if "decide" in self._rights else REFUSED
        return FAILED

    def _fields(self, record: BaseModel) -> dict[str, Any]:
        if not isinstance(record, Data):
            return dict(record)

        def take(*names: str) -> dict[str, Any]:
            return {name: getattr(record, name) for name in names}

        fields = take(*PASSES[_kind(record)])
        if isinstance(record, AgentResult) and record.error and digest(record.output) in self._stopped_replies:
            fields |= take("output")
        match record:
            case on.ModelReplied():
                stands = not record.is_draft and record.kind in REPLIES_THAT_STAND
                # The next call goes on with such a reply, and so reads no message that has come meanwhile.
                goes_on = record.kind == "paused" or any(c.status == "unfinished" for c in record.turn.provider_calls)
                return fields | ({} if stands else {"turn": Turn()}) | ({"kind": "paused"} if goes_on else {})
            case AgentResult() | UserMessage() | Turn():
                return {name: value for name, value in fields.items() if value or name not in IF_ANY}
            case Pending() if "decide" in self._rights:
                return fields | take(*(name for name in OF_AN_ITEM if name != "spending" or record.spending))
            case Pending(kind="budget"):  # That a run has a budget, and has spent it, is inside.
                return fields | {"kind": "approval"}
            case Pending(kind="question"):
                return fields | {"arguments": {"question": record.arguments.get("question", "")}}
            case on.ApprovalUnused() if "decide" in self._rights:
                return fields | take("by", "reason")
            case on.Decided() | GivenDecision() if "decide" in self._rights:
                return fields | take(*OF_A_DECISION)
            case on.Decided() if record.by == self._name:
                return fields | take("by", "text")
        return fields

    def _value(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(self._value(each) for each in value if not isinstance(each, Data) or self.shows(each))
        if isinstance(value, Spending):  # Only one who may decide gets this far, and needs all of it.
            return value
        if isinstance(value, BaseModel):
            return self.of(value) if self.shows(value) else None
        return value


def inside_fields(title: str) -> set[str]:
    """For the OpenAPI document: the fields that the outside may lack, of the record whose schema has this title."""
    name = title.partition("[")[0]
    return {field for kind in PASSES if kind.__name__ == name for field in kind.model_fields.keys() - PASSES[kind]}


def _kind(record: BaseModel) -> type[BaseModel]:
    return type(record).__pydantic_generic_metadata__["origin"] or type(record)


@cache
def _blanks(kind: type[BaseModel]) -> dict[str, Any]:
    return {name: BLANKS.get(field.annotation) for name, field in kind.model_fields.items() if field.is_required()}


def _set_fields(value: Any) -> Any:
    """Pydantic's own dump would add any computed field, which no list here has let pass."""
    if isinstance(value, BaseModel):
        return {name: _set_fields(each) for name, each in value if name in value.model_fields_set}
    return list(map(_set_fields, value)) if isinstance(value, list | tuple) else value

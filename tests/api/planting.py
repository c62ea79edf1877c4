"""Markers in every inside field of every record that the API reads. The types come from the code.

What is outside is written out here a second time, on purpose: to let a field pass, both lists have to say so.
"""

import re
import types
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from endstop import Budget, RunHandle, Turn
from endstop.models import Native
from endstop.records import events as on
from endstop.records.errors import AgentError
from endstop.records.result import AgentResult
from endstop.runs.finding import summaries
from endstop.runs.reading import follow

NUMBER = 987_654_321
MARKERS = re.compile(rf"INSIDE[\w.-]*|{NUMBER}")
EVENT_TYPES = get_args(get_args(on.Event)[0])
ERROR_TYPES = get_args(get_args(AgentError)[0])

OF_EVERY_EVENT = ["cursor", "step", "time"]
OUTSIDE = {
    "RunStarted": "input files",
    "MessageReceived": "id text",
    "FileRef": "id name size pages",
    "ModelReplied": "turn",
    "Turn": "text citations",
    "Citation": "url title start end quote",
    "TurnStarted": "id",
    "TurnEnded": "ids result",
    "RunEnded": "ending error",
    "Asked": "pending",
    "Decided": "id",
    "ApprovalUnused": "id",
    "Pending": "id expires_at decision",
    "AgentResult": "run_id parsed terminal error set_aside dropped_files citations",
    "RunStatus": "id ending step awaiting cursor",
    "RunSummary": "id agent labels ending started_at ended_at failed_turns",
    "AnswerDelta": "text offset terminal",
    "TextDelta": "offset",
    "Steered": "files",
}
# The API acts on these, so they keep their real values. Real sub-agents and real steering show that they hold.
ACTED_ON = {"RunSummary.parent_id", "Steered.message_id"}


def value_for(kind, marker):
    """A value of this type, with the marker wherever one fits. With no marker, only nested inside fields get one."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Annotated, Union, types.UnionType):
        return value_for(arguments[0], marker)
    if origin is Literal:
        return arguments[0]
    if origin is tuple:
        return (value_for(arguments[0], marker),)
    if origin is dict:
        return {value_for(arguments[0], marker): value_for(arguments[1], marker)}
    if kind is Budget:
        return Budget(max_tokens=NUMBER)
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return made(kind, marker)
    number = NUMBER if marker else 1
    plain = {int: number, float: float(number), bool: False, datetime: datetime(2030, 1, 1, tzinfo=UTC)}
    return (marker or "plain") if kind in (str, Any) else plain[kind]


def marker_of(kind, name):
    title = kind.__name__.partition("[")[0]
    is_outside = name in OUTSIDE.get(title, "").split() or (kind in EVENT_TYPES and name in OF_EVERY_EVENT)
    return None if is_outside else f"INSIDE-{title}.{name}"


def made(kind, marker=None):
    fields = {
        name: value_for(field.annotation, marker or marker_of(kind, name))
        for name, field in kind.model_fields.items()
        if f"{kind.__name__}.{name}" not in ACTED_ON
    }
    return kind.model_construct(**fields)


def marked(record):
    """A real record, with markers in place of its inside. Words from a fixed list, and flags, can hold none."""
    kind = type(record)
    changes = {
        name: value_for(field.annotation, marker)
        for name, field in kind.model_fields.items()
        if (marker := marker_of(kind, name))
        and f"{kind.__name__}.{name}" not in ACTED_ON
        and field.annotation is not bool
        and get_origin(field.annotation) is not Literal
    }
    return record.model_copy(update=changes)


def planted_events():
    """One of each type, one for each error, and one for each case in which text isn't the user's."""
    reply = made(on.ModelReplied)
    thinking = Native(api="messages", model="m", items=({"type": "thinking", "thinking": "INSIDE-reasoning"},))
    return [
        *map(made, EVENT_TYPES),
        *(made(on.RunEnded).model_copy(update={"error": made(kind)}) for kind in ERROR_TYPES),
        reply.model_copy(update={"kind": "summary", "turn": Turn(text="INSIDE-summary")}),
        reply.model_copy(update={"kind": "no_answer", "turn": Turn(text="INSIDE-sent-back")}),
        reply.model_copy(update={"is_draft": True, "turn": Turn(text="INSIDE-draft")}),
        reply.model_copy(update={"turn": Turn(native=thinking)}),
        on.TextDelta(text="INSIDE-live-draft", offset=0, is_draft=True),
        on.AnswerDelta(text="INSIDE-live-answer", offset=0, terminal="submit", is_draft=True),
    ]


def plant(monkeypatch):
    """From here on each journal has the planted events before each turn, and each record that is read is marked."""
    real_follow, real_read = follow.follow, summaries.read

    async def follow_with_more(*arguments, **options):
        async for event in real_follow(*arguments, **options):
            if isinstance(event, on.TurnStarted) or (isinstance(event, on.RunStarted) and event.cursor == 1):
                for each in planted_events():
                    yield each.model_copy(update={"cursor": event.cursor})
            yield event

    async def read_marked(execution):
        found = await real_read(execution)
        return found._replace(run=marked(found.run))

    def marking(method):
        async def read(self):
            found = await method(self)
            if isinstance(found, AgentResult):
                return marked(AgentResult[Any](**dict(found)))
            return list(map(marked, found)) if isinstance(found, list) else marked(found)

        return read

    monkeypatch.setattr(follow, "follow", follow_with_more)
    monkeypatch.setattr(summaries, "read", read_marked)
    for name in ("status", "result", "pending"):
        monkeypatch.setattr(RunHandle, name, marking(getattr(RunHandle, name)))

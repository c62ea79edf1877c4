"""A run's view as the archive stores it. This is a stored format, so it changes only as a record may.

The state is written as continue-as-new writes it. The events are kept apart, a stretch at a time, since those of an
open conversation are stored as they come.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json, to_json
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.client import Client
from temporalio.common import RawValue

from endstop.records.data import Data
from endstop.records.events import Event
from endstop.records.messages import Message
from endstop.records.spec import RunInput
from endstop.runs.reading import decoding
from endstop.workflows.marks import Mark, Marks, Standing
from endstop.workflows.view import RunView
from endstop.workflows.wire import JSON, validator

# Whoever wants only the last events reads no more than this many bytes in vain.
LONGEST_STRETCH = 200_000


class _StoredMarks(Data):
    """A long run has many transcripts that are nearly alike. So they go from the newest to the oldest, and each is
    written as how many of its first messages the one before it has too, and the rest. The state's own comes first.
    """

    requests: dict[int, RunInput]
    turns: dict[int, Standing]
    calls: tuple[tuple[int, int, Mark], ...]
    transcripts: tuple[tuple[int, tuple[Message, ...]], ...]


def snapshot_of(view: RunView) -> bytes:
    assert view.marks
    marks, newer, transcripts = view.marks, view.state.transcript.messages, []
    for messages in reversed(view.marks.transcripts):
        differing = (at for at, (one, other) in enumerate(zip(messages, newer, strict=False)) if not _same(one, other))
        shared = next(differing, min(len(messages), len(newer)))
        transcripts.append((shared, messages[shared:]))
        newer = messages
    calls = [(after, step, mark) for (after, step), mark in marks.calls.items()]
    stored = {"requests": marks.requests, "turns": marks.turns, "calls": calls, "transcripts": transcripts}
    return to_json(view.as_data() | {"marks": stored}, inf_nan_mode="null")


def view_from(snapshot: bytes) -> RunView:
    """Return the view without its journal."""
    data: dict[str, Any] = from_json(snapshot)
    view, stored = RunView.restored(data), _StoredMarks.model_validate(data["marks"])
    transcripts = [view.state.transcript.messages]
    for shared, rest in stored.transcripts:
        transcripts.append(transcripts[-1][:shared] + rest)
    calls = {(after, step): mark for after, step, mark in stored.calls}
    view.marks = Marks(stored.requests, stored.turns, calls, transcripts[:0:-1])
    return view


def stretches_of(events: Sequence[Event]) -> Iterator[tuple[int, bytes]]:
    """Yield JSON lists of these events, each with the cursor of its last."""
    written: list[bytes] = []
    size = 0
    for event in events:
        written.append(to_json(event, inf_nan_mode="null"))
        size += len(written[-1])
        if size > LONGEST_STRETCH or event is events[-1]:
            yield event.cursor, b"[" + b",".join(written) + b"]"
            written, size = [], 0


def events_from(stretch: bytes) -> list[Event]:
    events: list[Event] = validator(list[Event]).validate_json(stretch)
    return events


async def seal(client: Client, run_id: str, data: bytes) -> bytes:
    """Pass JSON through the client's codec, as if it were a payload of this run's."""
    payloads = [Payload(metadata={"encoding": JSON}, data=data)]
    if client.data_converter.payload_codec and (codec := decoding.of_run(client, run_id).payload_codec):
        payloads = await codec.encode(payloads)
    return Payloads(payloads=payloads).SerializeToString()


async def unseal(client: Client, run_id: str, sealed: bytes) -> RawValue:
    """Raises a `CodecError` if the client's codec doesn't open it."""
    payloads, what = list(Payloads.FromString(sealed).payloads), f"Run {run_id!r}"
    if client.data_converter.payload_codec and (codec := decoding.of_run(client, run_id).payload_codec):
        with decoding.by_codec(client.data_converter, what):
            payloads = await codec.decode(payloads)
    return decoding.checked(RawValue(payloads[0]), what)


def _same(one: Message, other: Message) -> bool:
    return one is other or one == other

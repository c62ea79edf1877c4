"""What a replay notes on its way, so that a run or a turn can be picked up as it stood then.

A reader's replay keeps marks, and so does a worker that has a database, for the archive. Any other has no use for them.
The archive stores these tuples by position, so a new field goes last, with a default.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from endstop.loop.state import State
from endstop.records.events import ModelStarted, TurnStarted
from endstop.records.messages import Message
from endstop.records.spec import RunInput
from endstop.records.steps import RunRef
from endstop.records.trail import Trail
from endstop.workflows.requests import Requests


class Moment(NamedTuple):
    """What a model call was made on: the transcript, the handoffs so far, the trail, and what memory had given."""

    messages: tuple[Message, ...]
    path: tuple[str, ...]
    trail: Trail
    recalled: str = ""


class Standing(NamedTuple):
    """The parts of a state that a conversation replaces at its next turn."""

    run: RunRef
    request: RunInput
    path: tuple[str, ...]
    has_task: bool
    steps: int

    @classmethod
    def of(cls, state: State) -> Self:
        has_task = state.has_task or state.stage == "ready"
        return cls(state.run, state.request, state.team.path, has_task, state.spent.llm_calls)


class Mark(NamedTuple):
    """A `Moment` as positions, since a copy for each model call would grow with the square of the run."""

    transcript: int
    length: int
    path: tuple[str, ...]
    trail_length: int
    untrusted: tuple[str, ...]
    recalled: str


@dataclass
class Marks:
    """Those of one execution. A turn is known by the cursor that its events come after, and a plain run by 0."""

    # Each turn's request as its message gave it, and how the turn last stood.
    requests: dict[int, RunInput] = field(default_factory=dict)
    turns: dict[int, Standing] = field(default_factory=dict)
    calls: dict[tuple[int, int], Mark] = field(default_factory=dict)
    # Each transcript that a model call was made on, at its longest before it was rewritten.
    transcripts: list[tuple[Message, ...]] = field(default_factory=list)
    _digest: str = ""
    # This goes to the ledger, and isn't archived with the rest.
    requests_sent: Requests = field(default_factory=Requests)

    def copy(self) -> "Marks":
        copies = dict(self.requests), dict(self.turns), dict(self.calls), list(self.transcripts)
        return Marks(*copies, self._digest, self.requests_sent)

    def note(self, state: State) -> None:
        after, self.requests_sent.cursor = state.chat.began_after, state.journal.cursor
        if state.chat.in_turn:
            self.turns[after] = Standing.of(state)
        for event in state.journal.events:
            if isinstance(event, TurnStarted):
                self.requests[event.cursor - 1] = state.request
            elif isinstance(event, ModelStarted):  # If a step is begun again, its last try is what the model saw.
                self.calls[after, event.step] = self._mark(state)

    def moment(self, after: int, step: int, latest: State) -> Moment:
        """A trail only grows, so the `latest` state of the execution has it, unless it was dropped."""
        mark, conduct = self.calls[after, step], latest.conduct
        calls = None if conduct.trail_is_dropped else conduct.trail[: mark.trail_length]
        messages = self.transcripts[mark.transcript][: mark.length]
        return Moment(messages, mark.path, Trail(calls=calls, untrusted=mark.untrusted), mark.recalled)

    def _mark(self, state: State) -> Mark:
        transcript, conduct = state.transcript, state.conduct
        known = len(self.transcripts[-1]) if self.transcripts else None
        if known is not None and transcript.digests[known : known + 1] == (self._digest,):
            self.transcripts.pop()
        self.transcripts.append(transcript.messages)
        self._digest = transcript.end.digest
        number, recalled = len(self.transcripts) - 1, state.spec.recalled
        return Mark(number, len(transcript), state.team.path, len(conduct.trail), conduct.untrusted, recalled)

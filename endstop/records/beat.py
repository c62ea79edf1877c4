"""Live text and events on their way to a watcher."""

from endstop.records.data import Data, added
from endstop.records.usage import SoFar

# The most characters in one beat.
TAIL = 8_000


class Beat(Data):
    """A heartbeat's details: the end of what a model call or a tool call has streamed, from `offset`.

    `at` is when it was sent. A model call that is `queued` hasn't been sent, and `waiting_for` says why.
    `answer` is a beat of its own, with the JSON that is being written for its `terminal`. So is `reasoning`.
    """

    step: int | None = None
    call_id: str | None = None
    attempt: int = 1
    offset: int = 0
    text: str = ""
    at: float = 0
    queued: bool = False
    answer: "Beat | None" = added(None)
    terminal: str = added("")
    reasoning: "Beat | None" = added(None)
    # In a conversation, the id of the message whose turn it is of.
    turn: str = added("")
    checkpoint: str = added("")
    # As in the events that are made of this beat.
    is_draft: bool = added(False)
    waiting_for: str = added("")
    # What the run is charged if the step's worker is lost.
    so_far: SoFar | None = added(None)

    @property
    def has_text(self) -> bool:
        return bool(self.text or self.answer or self.reasoning)


class Report(Data):
    """The events that a workflow task made, before it is known whether the server takes that task.

    `task` is the number of the history event that started it, and `began` that event's time in nanoseconds. `events` is
    a JSON list of those `after` one cursor and `through` another. If it is None, they have to be asked for.
    """

    task: int
    began: int
    after: int = 0
    through: int = 0
    events: str | None = None


class Watched(Data):
    """Whether a watcher that has only Temporal holds a lease on the run."""

    watched: bool

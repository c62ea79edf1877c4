"""The conversation so far, with the digests by which a worker knows that its copy is right."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b

from endstop.records.data import Data
from endstop.records.encoding import encode
from endstop.records.messages import Message, Turn, UserMessage

# The level of the note that stands for what memory and feedback gave.
RECALLED = "recalled"


class Position(Data):
    """The end of a transcript's first `length` messages."""

    length: int = 0
    digest: str = ""


class Note(Data):
    """Advice for the model that stays out of the transcript. `position` is where it was first sent."""

    level: str
    text: str
    position: int


@dataclass(frozen=True)
class Transcript:
    """`sizes` are bytes, which payloads are limited by. What a model's window is limited by is the weight."""

    messages: tuple[Message, ...] = ()
    sizes: tuple[int, ...] = ()
    digests: tuple[str, ...] = ("",)
    size: int = 0
    file_tokens: int = 0

    def __len__(self) -> int:
        return len(self.messages)

    @property
    def end(self) -> Position:
        return Position(length=len(self), digest=self.digests[-1])

    @property
    def task_index(self) -> int:
        return task_index(self.messages)

    def weight(self, bytes_per_token: float) -> int:
        return self.size + int(self.file_tokens * bytes_per_token)

    def weights(self, bytes_per_token: float) -> list[int]:
        sized = zip(self.messages, self.sizes, strict=True)
        return [size + int(message.file_tokens * bytes_per_token) for message, size in sized]

    def holds(self, position: Position) -> bool:
        return position.length <= len(self) and self.digests[position.length] == position.digest

    def stale(self) -> "Transcript":
        """Once what stands before it has changed, such as the instructions."""
        if any(isinstance(each, Turn) and each.native and not each.native.stale for each in self.messages):
            return Transcript().add(*mark_stale(self.messages))
        return self

    def add(self, *messages: Message) -> "Transcript":
        sizes, digests = list(self.sizes), list(self.digests)
        for message in messages:
            encoded = encode(message)
            sizes.append(len(encoded))
            digests.append(blake2b(digests[-1].encode() + encoded, digest_size=8).hexdigest())
        added = sum(sizes[len(self) :])
        tokens = self.file_tokens + sum(message.file_tokens for message in messages)
        return Transcript(self.messages + messages, tuple(sizes), tuple(digests), self.size + added, tokens)


def task_index(messages: Sequence[Message]) -> int:
    """Where the newest task stands. What is before it came from earlier turns, or from an earlier run."""
    backwards = ((at, messages[at]) for at in reversed(range(len(messages))))
    return next((at for at, each in backwards if isinstance(each, UserMessage) and each.origin == "task"), 0)


def after_last_turn(messages: Sequence[Message]) -> int:
    """Where the messages begin to which the model has not replied."""
    return next((at + 1 for at in reversed(range(len(messages))) if isinstance(messages[at], Turn)), 0)


def without_thinking(message: Message) -> Message:
    """Messages leaves out stale thinking and keeps its own tools' results. Other APIs would still send theirs.

    If a turn is refused even so, those results go too. What they said is then told as text.
    """
    native = message.native if isinstance(message, Turn) else None
    if native and native.api != "messages":
        return message.model_copy(update={"native": None})
    if native and native.stale:
        return without_raw_results(message)
    return mark_stale([message])[0]


def without_raw_results(message: Message) -> Message:
    """A provider's own form of what it found is large, and `provider_calls` has the gist of it."""
    has_results = isinstance(message, Turn) and message.provider_calls
    return message.model_copy(update={"native": None}) if has_results else message


def mark_stale(messages: Iterable[Message]) -> list[Message]:
    """`messages`, marked as no longer following the prefix that they were signed over."""
    return [
        message.model_copy(update={"native": message.native.model_copy(update={"stale": True})})
        if isinstance(message, Turn) and message.native
        else message
        for message in messages
    ]


def with_notes(messages: Sequence[Message], notes: Sequence[Note], recalled: str = "") -> list[Message]:
    """What a model is sent. Each note stays where it first stood, so that a request extends the one before it."""
    sent = list(messages)
    for note in reversed(notes):
        if text := recalled if note.level == RECALLED else note.text:
            sent.insert(note.position, UserMessage(origin="runner", text=text))
    return sent

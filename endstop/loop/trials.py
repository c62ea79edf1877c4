"""Finding out what a provider refuses of a request, by sending it parts of that request.

An error's words can't be trusted to name its cause: a wrong key, a content filter and a picture that is too large may
all be a 400. But what the provider does take can tell. Each *trial* is a request that holds some of the transcript, and
asks only for a word in reply.

    1. Does it take the transcript without what is new since the model last replied? If not, does it take a request
       with no transcript at all? If not even that, the fault is in the key, the account or the agent, and we stop.
    2. Which is the first message that it won't take? This halves the range with each trial.
    3. Does it refuse that message by itself? Then it is that message's text, or some of its files.
    4. Otherwise the request is too large. Do fewer files help? Does it refuse as much text that says nothing?

The search is written as a generator, which yields a trial and is sent whether the provider took it. The state holds
only those verdicts, and `progress` plays them through the search again.
"""

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from endstop.records.messages import Message, UserMessage, files_for
from endstop.records.steps import Trial
from endstop.records.transcript import after_last_turn, task_index

T = TypeVar("T")
Search = Generator[Trial, bool, T]

EMPTY = Trial(end=0)
SENTENCE_END = re.compile(r"[.!?\n]\s+|\n|\Z")


@dataclass(frozen=True)
class BadMessage:
    at: int


@dataclass(frozen=True)
class BadSentence:
    """Of a summary, which stands for too much to be left out whole."""

    at: int
    start: int
    end: int


@dataclass(frozen=True)
class BadFiles:
    """The provider refuses each of these by itself, or else they are the oldest and must go `for_room`."""

    ids: tuple[str, ...]
    for_room: bool = False


@dataclass(frozen=True)
class TooLarge:
    """The provider takes no request with this much text."""


@dataclass(frozen=True)
class Passed:
    """The provider now takes the very request that it refused."""


Finding = BadMessage | BadSentence | BadFiles | TooLarge | Passed


@dataclass(frozen=True)
class Case:
    """A request that `model` didn't take. `padding` is a little more than the bytes of its text.

    If it `was_transient`, an outage is the likeliest cause. If the model `declined` in a reply, size can't be one.
    """

    messages: Sequence[Message]
    model: str
    padding: int
    was_transient: bool
    declined: bool

    def files(self, start: int = 0) -> dict[str, int]:
        """The ids of the files that are sent from this message on, oldest first, each with its message's index."""
        later = enumerate(self.messages[start:], start)
        return {file.id: at for at, message in later for file in files_for(message, self.model)}


def progress(case: Case, verdicts: Sequence[bool]) -> Trial | Finding | None:
    """The next trial, or else what was found. None means that nothing in the transcript is at fault."""
    search = _search(case)
    try:
        trial = next(search)
        for was_taken in verdicts:
            trial = search.send(was_taken)
    except StopIteration as stop:
        finding: Finding | None = stop.value
        return finding
    return trial


def _search(case: Case) -> Search[Finding | None]:
    if case.was_transient and not (yield EMPTY):
        return None
    new = _first_new(case.messages)
    taken, refused = new, len(case.messages)
    if not (yield Trial(end=new)):
        if not new or not (yield EMPTY):
            return None
        taken, refused = 0, new
    at = (yield from _first(taken, refused, lambda end: Trial(end=end), is_taken=False)) - 1
    finding = yield from _examine(case, at)
    # If the provider went down in mid-search, it would seem to refuse whatever was tried last.
    if (at < new or case.was_transient) and not (yield EMPTY):
        return None
    return finding


def _first_new(messages: Sequence[Message]) -> int:
    """Where to look first: at what people have said since the model's last reply, or else at that reply's results."""
    start = min(after_last_turn(messages), len(messages) - 1)
    return next((at for at in range(start, len(messages)) if isinstance(messages[at], UserMessage)), start)


def _first(low: int, high: int, trial: Callable[[int], Trial], *, is_taken: bool) -> Search[int]:
    """The least number whose trial has this verdict, given that `high` has it and `low` doesn't."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if (yield trial(middle)) == is_taken else (middle, high)
    return high


def _examine(case: Case, at: int) -> Search[Finding]:
    """The provider takes all that stands before this message."""
    message = case.messages[at]
    has_files = bool(files_for(message, case.model))
    is_summary = isinstance(message, UserMessage) and message.origin == "summary"
    if case.declined and not (has_files or is_summary):
        return BadMessage(at)
    if not (yield Trial(end=at + 1, is_alone=True)):
        if is_summary:
            return (yield from _sentence(message.text, at))
        if not has_files or not (yield Trial(end=at + 1, is_alone=True, files=())):
            return BadMessage(at)
        if bad := (yield from _files_refused_alone(case, at)):
            return BadFiles(bad)
    return BadMessage(at) if case.declined else (yield from _too_much(case, at))


def _sentence(text: str, at: int) -> Search[Finding]:
    ends = sorted({0, *(found.end() for found in SENTENCE_END.finditer(text))})

    def through(count: int) -> Trial:
        return Trial(end=at + 1, is_alone=True, text_length=ends[count])

    count = yield from _first(0, len(ends) - 1, through, is_taken=False)
    return (
        BadMessage(at)
        if ends[count - 1 : count + 1] == [0, len(text)]
        else BadSentence(at, *ends[count - 1 : count + 1])
    )


def _files_refused_alone(case: Case, start: int) -> Search[tuple[str, ...]]:
    """The later messages' files are tried too, since a model that can't see refuses them all."""
    bad: list[str] = []
    for id, at in case.files(start).items():
        if not (yield Trial(end=at + 1, is_alone=True, files=(id,), text_length=0)):
            bad.append(id)
    return tuple(bad)


def _too_much(case: Case, at: int) -> Search[Finding]:
    """Nothing of this message is refused by itself."""
    end, files = len(case.messages), list(case.files())
    if (yield Trial(end=end)):
        return Passed()
    needed = {file.id for file in files_for(case.messages[task_index(case.messages)], case.model)}
    spare = [id for id in files if id not in needed]

    def without_oldest(count: int) -> Trial:
        return Trial(end=end, files=tuple(id for id in files if id not in spare[:count]))

    # A conversation that is at a limit passes it by one file at a time.
    if spare and (yield without_oldest(1)):
        return BadFiles(tuple(spare[:1]), for_room=True)
    if len(spare) > 1 and (yield without_oldest(len(spare))):
        count = yield from _first(1, len(spare), without_oldest, is_taken=True)
        return BadFiles(tuple(spare[:count]), for_room=True)
    # To shorten the transcript loses detail for good, so it takes proof that size is the cause.
    return BadMessage(at) if (yield Trial(end=0, padding=case.padding)) else TooLarge()

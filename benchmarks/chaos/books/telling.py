"""A receiver that fails in every way, and what it must have been told all the same."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any

from benchmarks.chaos.books.families import family_of
from endstop.records.events import Asked, Decided, TurnEnded
from tests.support.receiver import RESET, SECRET, Receiver

# Each pause is twice as long as the one before, so a third failure would keep the benchmark waiting.
MOST_FAILURES = 2
ANSWERS = {204: "taken", 503: "answered 503", RESET: "reset", None: "left to time out"}
# The signatures are checked when all is over, and the checker refuses old ones.
LONGEST_STORM = 7_200


def flaky() -> Callable[[int], int | None]:
    """The first posts meet each fault, so that a small storm has them all."""
    numbers = count()

    def answer(earlier: int) -> int | None:
        if earlier >= MOST_FAILURES:
            return 204
        number = next(numbers)
        return None if number % 100 == 0 else RESET if number % 11 == 1 else 503 if number % 5 == 2 else 204

    return answer


def check(
    receiver: Receiver, read: Mapping[str, Mapping[str, Any]], parts: set[str], counts: Counter[str]
) -> Iterator[tuple[str, str, str]]:
    """`read` has what each run's history says. Those in `parts` were started by another run."""
    counts.update(ANSWERS[post.status] for post in receiver.posts)
    for post in receiver.posts:
        if not post.is_signed_with(SECRET, tolerance=LONGEST_STORM):
            yield "signed", family_of(post.json["run_id"]), f"The signature is wrong on {post.json}."
    told = Counter(_gist(each) for each in {each["id"]: each for each in receiver.taken}.values())
    counts["taken twice"] = len(receiver.taken) - told.total()
    counts.update(gist[1] for gist in told.elements())
    due = Counter(
        (id, *gist)
        for id, run in read.items()
        if id not in parts and not run["summary"].is_rehearsal
        for gist in _happenings(run)
    )
    for gist in due - told:
        yield "told", family_of(gist[0]), f"The receiver never took {gist}."
    for gist in told - due:
        if gist[0] in read:
            yield "told", family_of(gist[0]), f"The receiver took {gist} under an id too many."


def _gist(told: Mapping[str, Any]) -> tuple[Any, ...]:
    if told["type"] != "ended":
        return told["run_id"], told["type"], told["item_id"], told["decision"]
    return told["run_id"], "ended", tuple(told["message_ids"]), told["ending"]


def _happenings(run: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    for event in run["events"]:
        if isinstance(event, Asked):
            yield "asked", event.pending.id, None
        elif isinstance(event, Decided):
            yield "settled", event.id, event.decision
        elif isinstance(event, TurnEnded):
            yield "ended", tuple(event.ids), event.result.ending
    yield "ended", (), run["result"].ending

"""The promises of effects, undos, retries and forks, each checked by the tools' own log."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, permutations

from benchmarks.chaos import rate_limit, wrong_key
from benchmarks.chaos.timeline import DELIVERY, FREEZE, Timeline
from benchmarks.chaos.travellers import Listing, Travellers
from benchmarks.chaos.trip_model import stop_of, trip_of
from benchmarks.chaos.trip_tools import BEGAN, TOOK_EFFECT, UNDO_BEGAN, UNDO_FINISHED, label, notify
from benchmarks.support.tool_log import Line
from endstop.records.effects import Effect
from tests.support.provider import Request
from tests.support.provider_rules import objection

OUT_OF_ORDER = "OUT OF ORDER"


@dataclass
class Deed:
    """The lines of one ticket in one run."""

    run_id: str = ""
    ticket: str = ""
    lines: list[Line] = field(default_factory=list)

    def __str__(self) -> str:
        return label(self.run_id, self.ticket)

    def all(self, event: str) -> list[Line]:
        return [line for line in self.lines if line.event == event]

    def at(self, event: str) -> float:
        """When that first happened. It is infinite if it never did."""
        return min((line.time for line in self.all(event)), default=math.inf)


@dataclass
class Trip:
    """All that is known of one trip from outside."""

    travellers: Travellers
    requests: list[Request]
    log: list[Line]
    timeline: Timeline

    @cached_property
    def deeds(self) -> dict[str, Deed]:
        deeds: dict[str, Deed] = {}
        for line in self.log:
            run_id, ticket = line.ticket.split()
            deeds.setdefault(line.ticket, Deed(run_id, ticket)).lines.append(line)
        return deeds

    @cached_property
    def real(self) -> list[Deed]:
        """Those that are not the fork's."""
        return [deed for deed in self.deeds.values() if not deed.run_id.startswith(self.travellers.fork_id)]

    @property
    def effects(self) -> list[Effect]:
        """As they were last listed."""
        return listings[-1].effects if (listings := self.travellers.listings) else []

    def deed_of(self, effect: Effect) -> Deed:
        return self.deeds.get(_label(effect), Deed())


def gather(
    everyone: Sequence[Travellers], requests: Sequence[Request], log: Sequence[Line], timeline: Timeline
) -> list[Trip]:
    sent: defaultdict[str | None, list[Request]] = defaultdict(list)
    for request in requests:
        sent[trip_of(request)].append(request)
    return [
        Trip(each, sent[each.plan.id], [line for line in log if f" {each.plan.id}#" in line.ticket], timeline)
        for each in everyone
    ]


def _label(effect: Effect) -> str:
    return label(effect.run_id, effect.arguments.get("ticket", ""))


def listed_truly(trip: Trip) -> Iterator[str]:
    yield from dict.fromkeys(what for listing in trip.travellers.listings for what in _untruths(trip, listing))


def _untruths(trip: Trip, listing: Listing) -> Iterator[str]:
    listed = Counter(map(_label, listing.effects))
    for deed in trip.real:
        if deed.at(BEGAN) < listing.asked_at and str(deed) not in listed:
            yield f"{deed} began, and isn't listed."
    for effect in listing.effects:
        name, deed = _label(effect), trip.deed_of(effect)
        if listed[name] > 1:
            yield f"{name} is listed {listed[name]} times."
        if not effect.tool:
            yield f"The list has a gap at {effect.run_id}: {effect.detail}"
        if effect.state in ("done", "undone") and not deed.all(TOOK_EFFECT):
            yield f"{name} is listed as {effect.state}, and its handler never finished."
        if effect.state == "done" and deed.at(UNDO_FINISHED) < listing.asked_at:
            yield f"{name} is listed as done, and its undo had finished."
        if effect.state == "done" and listing.follows_undo and effect.tool != notify.name:
            yield f"{name} is still listed as done after its run was undone."
        if effect.state == "undone" and not deed.all(UNDO_FINISHED):
            yield f"{name} is listed as undone, and its undo never finished."


def undone_once(trip: Trip) -> Iterator[str]:
    for deed in trip.deeds.values():
        if (count := len(deed.all(UNDO_BEGAN))) > 1:
            yield f"The undo of {deed} began {count} times."


def undo_pairs(trip: Trip) -> Iterator[tuple[Deed, Deed, str]]:
    """Each two undone calls of which one was over before the other began, and what order their undos took."""
    failed = {_label(effect) for effect in trip.effects if effect.state == "undo_failed"}
    for old, new in permutations((deed for deed in trip.real if deed.all(UNDO_BEGAN)), 2):
        if not old.at(TOOK_EFFECT) < new.at(BEGAN) < old.at(UNDO_BEGAN):
            continue
        late = new.all(UNDO_BEGAN)[0]
        if late.time < old.at(UNDO_BEGAN):
            yield old, new, "newest first"
        # A worker that wakes may begin an undo that it took before it froze, and that has been given up since.
        elif str(new) in failed and trip.timeline.between(late.time - DELIVERY, late.time, FREEZE, pid=late.pid):
            yield old, new, "the newer undo's worker was frozen"
        else:
            yield old, new, OUT_OF_ORDER


def undone_newest_first(trip: Trip) -> Iterator[str]:
    for old, new, order in undo_pairs(trip):
        if order == OUT_OF_ORDER:
            yield f"{old} took effect before {new} began, and was undone first."


def retry_repeated_nothing(trip: Trip) -> Iterator[str]:
    if len(ids := trip.travellers.retry_ids) > 1:
        yield f"Two requests for a retry gave two runs: {sorted(ids)}."
    stops: defaultdict[str, list[Deed]] = defaultdict(list)
    for deed in trip.real:
        stops[stop_of(deed.ticket)].append(deed)
    for deeds in stops.values():
        for first, again in pairwise(sorted(deeds, key=lambda deed: deed.at(BEGAN))):
            if first.at(UNDO_FINISHED) > again.at(BEGAN):
                yield f"{again} repeated {first}, which had not been undone."


def fork_caused_nothing(trip: Trip) -> Iterator[str]:
    yield from (f"{deed} ran in a fork." for deed in trip.deeds.values() if deed not in trip.real)
    yield from (f"A fork lists {_label(effect)} as {effect.state}." for effect in trip.travellers.fork_effects)


def ended_typed(trip: Trip) -> Iterator[str]:
    travellers = trip.travellers
    if travellers.fault:
        yield f"A client raised {travellers.fault}"
    for name, result in travellers.results.items():
        if error := result.error:
            unasked = error.category == "cancelled" and not (name == "first" and travellers.plan.cancel_at)
            if unasked or error.category in ("internal_error", "invalid_config", "terminated"):
                yield f"{result.run_id} ended with {error.category}: {error.message}"


def did_not_hang(trip: Trip) -> Iterator[str]:
    if not (travellers := trip.travellers).has_ended and not travellers.fault:
        yield f"It had not ended. Results: {list(travellers.results)}. Asked for: {dict(travellers.requests)}."


def began_once(trip: Trip) -> Iterator[str]:
    for deed in trip.real:
        if (count := len(deed.all(BEGAN))) > 1:
            yield f"{deed} began {count} times."


def spoke_validly(trip: Trip) -> Iterator[str]:
    # The model counts only the requests that the provider let through.
    if len(trip.requests) > trip.travellers.asked.requests:
        yield from filter(None, map(objection, trip.requests))


def found_its_code(trip: Trip) -> Iterator[str]:
    for effect in trip.effects:
        if "no longer has" in effect.detail:
            yield f"{_label(effect)} was not undone: {effect.detail}"


Check = Callable[[Trip], Iterator[str]]

CHECKS: dict[str, tuple[str, Check]] = {
    "effects": ("every effect was listed, in a state that was true", listed_truly),
    "undos": ("no undo ran twice", undone_once),
    "newest": ("undos ran newest first", undone_newest_first),
    "retries": ("no retry repeated an effect", retry_repeated_nothing),
    "forks": ("no fork caused an effect", fork_caused_nothing),
}
# Promises that runs make too, by their names there.
SHARED: dict[str, Check] = {
    "typed": ended_typed,
    "hung": did_not_hang,
    "once": began_once,
    "conversation": spoke_validly,
    "deploys": found_its_code,
    "limit": lambda trip: rate_limit.ended_none(trip.travellers.results.values()),
    "keys": lambda trip: wrong_key.ended_none(trip.travellers.results.values()),
}

"""What happened in a chaos run, and which promises were broken."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.chaos import chat_checks, losses, quotas, trip_checks
from benchmarks.chaos.books import audit
from benchmarks.chaos.caller import Caller
from benchmarks.chaos.chat_checks import Chat
from benchmarks.chaos.chat_model import ChatModel, chat_of
from benchmarks.chaos.chat_plan import is_chat
from benchmarks.chaos.checks import CHECKS
from benchmarks.chaos.evidence import Evidence
from benchmarks.chaos.fleet import Fleet
from benchmarks.chaos.histories import Histories
from benchmarks.chaos.model import Model, conversation_of
from benchmarks.chaos.trip_checks import Trip
from benchmarks.chaos.trip_model import TripModel, trip_of
from benchmarks.chaos.trip_plan import is_trip
from benchmarks.chaos.trip_tools import BEGAN, UNDO_BEGAN
from benchmarks.support.report import table
from tests.support.provider import Request

PROMISES = {name: promise for name, (promise, _) in (CHECKS | chat_checks.CHECKS | trip_checks.CHECKS).items()}
PROMISES |= audit.PROMISES
PROMISES["quota"] = quotas.PROMISE
PROMISES["replay"] = "every history replays"
PROMISES["workers"] = "no worker crashed or failed to drain"
MOST_SHOWN = 10
# These get a table each. The other counts share one.
FATES = RESULTS, REPLIES = "results that tools returned", "model calls that finished"


class Violation(NamedTuple):
    check: str
    run: str
    what: str


@dataclass(frozen=True)
class Receipt:
    title: str
    counts: dict[str, dict[str, int]]
    violations: list[Violation]

    def __str__(self) -> str:
        tallies = [
            (heading, ", ".join(f"{name} {count:,}" for name, count in counts.items()) or "none")
            for heading, counts in self.counts.items()
            if heading not in FATES
        ]
        lines = [self.title, "", table(("what", "how many"), tallies)]
        for heading in FATES:
            fates = [(name, f"{count:,}") for name, count in self.counts[heading].items()]
            lines += ["", table((heading, "how many"), fates)]
        found = {name: [each for each in self.violations if each.check == name] for name in PROMISES}
        rows = [(name, promise, len(found[name])) for name, promise in PROMISES.items()]
        lines += ["", table(("check", "promise", "violations"), rows), ""]
        lines += [f"- {check}, {run}: {what}" for some in found.values() for check, run, what in some[:MOST_SHOWN]]
        return "\n".join([*lines, "FAILED" if self.violations else "PASSED"])


def violations(
    runs: Sequence[Evidence],
    chats: Sequence[Chat],
    trips: Sequence[Trip],
    requests: Sequence[Request],
    fleet: Fleet,
    stored: Histories,
) -> list[Violation]:
    found = [Violation("workers", "-", mishap) for mishap in fleet.mishaps]
    found += [Violation("replay", *failure) for failure in stored.unreplayable]
    nameless = (each for each in requests if not (conversation_of(each) or chat_of(each) or trip_of(each)))
    found += [Violation("conversation", "-", f"A request lacks its task: {each.body}") for each in nameless]
    for run in runs:
        id = run.caller.plan.id
        found += [Violation(name, id, what) for name, (_, check) in CHECKS.items() for what in check(run)]
    of_chats = {name: check for name, (_, check) in chat_checks.CHECKS.items()} | chat_checks.SHARED
    for chat in chats:
        id = chat.chatters.plan.id
        found += [Violation(name, id, what) for name, check in of_chats.items() for what in check(chat)]
    of_trips = {name: check for name, (_, check) in trip_checks.CHECKS.items()} | trip_checks.SHARED
    for trip in trips:
        id = trip.travellers.plan.id
        found += [Violation(name, id, what) for name, check in of_trips.items() for what in check(trip)]
    return found


def of_terminated(callers: Sequence[Caller]) -> list[Violation]:
    """Such a run is cut off wherever it is, so the other checks of a run don't apply."""
    found = [Violation("typed", each.plan.id, f"The client raised {each.fault}") for each in callers if each.fault]
    return found + [Violation("hung", each.plan.id, "It had not ended.") for each in callers if not each.result]


def counts(runs: Sequence[Evidence], fleet: Fleet, model: Model, stored: Histories) -> dict[str, dict[str, int]]:
    callers, log = [run.caller for run in runs], [line for run in runs for line in run.log]
    starts = [line for run in runs for line in run.starts]
    tallies = {
        "endings": Counter(caller.result.ending if caller.result else "no result" for caller in callers),
        "requests": Counter(request.api for run in runs for request in run.requests),
        "calls started": Counter(line.tool for line in starts),
        "process faults": fleet.faults,
        "provider faults": model.faults,
        RESULTS: Counter(fate for run in runs for _, fate in losses.results(run)),
        REPLIES: Counter(fate for run in runs for _, fate in losses.replies(run)),
        "controls": sum((caller.controls for caller in callers), Counter[str]()),
    }
    return {heading: dict(tally.most_common()) for heading, tally in tallies.items()} | {
        "along the way": {
            "sub-agents": sum("#" in name for seen in model.seen.values() for name in seen.requests),
            "summaries": model.summaries,
            "continued as new": sum(
                count for id, count in stored.continued.items() if not (is_chat(id) or is_trip(id))
            ),
            "tasks retaken after a stale cache": stored.retaken,
            "steps sent again": stored.sent_again,
            "claims by silent workers": stored.claims,
            "probes refused by a throttled server": fleet.refused_probes,
            "calls that died with a worker": len(starts) - sum(line.event == "ended" for line in log),
            "calls tried again": len(starts) - len({line.ticket for line in starts}),
            "messages undelivered": sum(len(each.result.undelivered) for each in callers if each.result),
        }
    }


def chat_counts(chats: Sequence[Chat], model: ChatModel, stored: Histories) -> dict[str, dict[str, int]]:
    everyone = [chat.chatters for chat in chats]
    sent = [message for each in everyone for message in each.sent.values()]
    endings = Counter(message.results[0].ending for message in sent if message.results)
    return {
        "chats": {
            "ended": sum(each.has_ended for each in everyone),
            "handed off": sum(len(each.heard.agents) > 1 for each in everyone),
            "continued as new": sum(each.plan.id in stored.continued for each in everyone),
            "requests": sum(len(chat.requests) for chat in chats),
            "provider faults": model.faults.total(),
        },
        "messages sent": dict(sum((each.sendings for each in everyone), Counter[str]()).most_common()),
        "messages": {
            "accepted": sum(message.was_accepted for message in sent),
            "refused": sum(message.was_refused for message in sent),
            "read by the model": sum(len(chat.fullest) for chat in chats),
        },
        "endings by message": dict(endings.most_common()),
    }


def trip_counts(trips: Sequence[Trip], model: TripModel, stored: Histories) -> dict[str, dict[str, int]]:
    everyone, deeds = [trip.travellers for trip in trips], [deed for trip in trips for deed in trip.real]
    effects = [(effect, trip.deed_of(effect)) for trip in trips for effect in trip.effects]
    tallies = {
        "asked of trips": sum((each.requests for each in everyone), Counter[str]()),
        "endings of trips": Counter(f"{name} {end.ending}" for each in everyone for name, end in each.results.items()),
        "effects": Counter[str](effect.state for effect, _ in effects),
        "pairs of undos": Counter(order for trip in trips for _, _, order in trip_checks.undo_pairs(trip)),
    }
    return {
        "trips": {
            "ended": sum(each.has_ended for each in everyone),
            "undone on error": sum(each.plan.undo == "on error" for each in everyone),
            "continued as new": sum(count for id, count in stored.continued.items() if is_trip(id)),
            "requests": sum(len(trip.requests) for trip in trips),
            "provider faults": model.faults.total(),
            "calls begun": sum(len(deed.all(BEGAN)) for deed in deeds),
            "in a sub-agent": sum(deed.ticket.count("#") > 1 for deed in deeds),
            "made again after an undo": sum(deed.ticket.endswith(".2") for deed in deeds),
            "undos begun": sum(len(deed.all(UNDO_BEGAN)) for deed in deeds),
            "undone on the word of verify": sum(each.state == "undone" and each.status != "ok" for each, _ in effects),
            "undos that failed before they began": sum(
                effect.state == "undo_failed" and not deed.all(UNDO_BEGAN) for effect, deed in effects
            ),
        }
    } | {heading: dict(tally.most_common()) for heading, tally in tallies.items()}

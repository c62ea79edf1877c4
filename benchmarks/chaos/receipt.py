"""What happened in a chaos run, and which promises were broken."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.chaos import chat_checks, losses
from benchmarks.chaos.chat_checks import Chat
from benchmarks.chaos.chat_model import ChatModel, chat_of
from benchmarks.chaos.chat_plan import is_chat
from benchmarks.chaos.checks import CHECKS
from benchmarks.chaos.evidence import Evidence
from benchmarks.chaos.fleet import Fleet
from benchmarks.chaos.histories import Histories
from benchmarks.chaos.model import Model, conversation_of
from benchmarks.support.report import table
from tests.support.provider import Request

PROMISES = {name: promise for name, (promise, _) in (CHECKS | chat_checks.CHECKS).items()}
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
    runs: Sequence[Evidence], chats: Sequence[Chat], requests: Sequence[Request], fleet: Fleet, stored: Histories
) -> list[Violation]:
    found = [Violation("workers", "-", mishap) for mishap in fleet.mishaps]
    found += [Violation("replay", *failure) for failure in stored.unreplayable]
    nameless = (each for each in requests if not conversation_of(each) and not chat_of(each))
    found += [Violation("conversation", "-", f"A request lacks its task: {each.body}") for each in nameless]
    for run in runs:
        id = run.caller.plan.id
        found += [Violation(name, id, what) for name, (_, check) in CHECKS.items() for what in check(run)]
    of_chats = {name: check for name, (_, check) in chat_checks.CHECKS.items()} | chat_checks.SHARED
    for chat in chats:
        id = chat.chatters.plan.id
        found += [Violation(name, id, what) for name, check in of_chats.items() for what in check(chat)]
    return found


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
            "continued as new": sum(count for id, count in stored.continued.items() if not is_chat(id)),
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

"""What happened in a chaos run, and which promises were broken."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.chaos.caller import Caller
from benchmarks.chaos.checks import CHECKS, Evidence
from benchmarks.chaos.fleet import Fleet
from benchmarks.chaos.histories import Histories
from benchmarks.chaos.model import Model, conversation_of, run_of
from benchmarks.support.report import table
from benchmarks.support.tool_log import Line
from tests.support.provider import Request

PROMISES = {name: promise for name, (promise, _) in CHECKS.items()}
PROMISES["replay"] = "every history replays"
PROMISES["workers"] = "no worker crashed or failed to drain"
MOST_SHOWN = 10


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
        lines = [self.title, ""]
        for heading, counts in self.counts.items():
            each = ", ".join(f"{name} {count:,}" for name, count in counts.items())
            lines.append(f"- {heading}: {each or 'none'}")
        found = {name: [each for each in self.violations if each.check == name] for name in PROMISES}
        rows = [(name, promise, len(found[name])) for name, promise in PROMISES.items()]
        lines += ["", table(("check", "promise", "violations"), rows), ""]
        lines += [f"{check}, {run}: {what}" for some in found.values() for check, run, what in some[:MOST_SHOWN]]
        return "\n".join([*lines, "FAILED" if self.violations else "PASSED"])


def violations(
    callers: Sequence[Caller], requests: Sequence[Request], log: Sequence[Line], fleet: Fleet, stored: Histories
) -> list[Violation]:
    sent: defaultdict[str, list[Request]] = defaultdict(list)
    for request in requests:
        sent[run_of(conversation_of(request) or "")].append(request)
    found = [Violation("workers", "-", mishap) for mishap in fleet.mishaps]
    found += [Violation("replay", *failure) for failure in stored.unreplayable]
    found += [Violation("conversation", "-", f"A request lacks its task: {each.body}") for each in sent[""]]
    starts: defaultdict[str, list[Line]] = defaultdict(list)
    for line in log:
        if line.event == "started":
            starts[run_of(line.ticket)].append(line)
    for caller in callers:
        id = caller.plan.id
        evidence = Evidence(caller, sent[id], starts[id])
        found += [Violation(name, id, what) for name, (_, check) in CHECKS.items() for what in check(evidence)]
    return found


def counts(
    callers: Sequence[Caller],
    requests: Sequence[Request],
    log: Sequence[Line],
    fleet: Fleet,
    model: Model,
    stored: Histories,
) -> dict[str, dict[str, int]]:
    starts = [line for line in log if line.event == "started"]
    tallies = {
        "endings": Counter(caller.result.ending if caller.result else "no result" for caller in callers),
        "requests": Counter(request.api for request in requests),
        "calls started": Counter(line.tool for line in starts),
        "process faults": fleet.faults,
        "provider faults": model.faults,
        "controls": sum((caller.controls for caller in callers), Counter[str]()),
    }
    return {heading: dict(tally.most_common()) for heading, tally in tallies.items()} | {
        "along the way": {
            "sub-agents": sum("#" in name for seen in model.seen.values() for name in seen.requests),
            "summaries": model.summaries,
            "continued as new": stored.continued,
            "tasks retaken after a stale cache": stored.retaken,
            "calls that died with a worker": len(starts) - sum(line.event == "ended" for line in log),
            "calls tried again": len(starts) - len({line.ticket for line in starts}),
            "messages undelivered": sum(len(each.result.undelivered) for each in callers if each.result),
        }
    }

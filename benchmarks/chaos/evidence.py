"""All that is known of one run from outside."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from benchmarks.chaos.agents import PROOF
from benchmarks.chaos.caller import Caller
from benchmarks.chaos.model import conversation_of, run_of
from benchmarks.chaos.timeline import Timeline
from benchmarks.support.tool_log import Line
from endstop.records.events import Event
from tests.support.provider import Request


@dataclass
class Evidence:
    """Of one run and its sub-agents. `journals` holds the events that a caller was given, by conversation."""

    caller: Caller
    requests: list[Request]
    log: list[Line]
    timeline: Timeline
    journals: dict[str, list[Event]] = field(default_factory=dict)

    @cached_property
    def starts(self) -> list[Line]:
        return [line for line in self.log if line.event == "started"]

    @cached_property
    def returns(self) -> list[Line]:
        return [line for line in self.log if line.event == "returned"]

    @cached_property
    def proofs_read(self) -> set[str]:
        """Of the tools' results that reached the provider."""
        texts = (entry.text for each in self.caller.seen.exchanges for entry in each.request.entries)
        return {proof for text in texts for proof in PROOF.findall(text)}


def gather(
    callers: Sequence[Caller], requests: Sequence[Request], log: Sequence[Line], timeline: Timeline
) -> list[Evidence]:
    sent: defaultdict[str, list[Request]] = defaultdict(list)
    for request in requests:
        sent[run_of(conversation_of(request) or "")].append(request)
    lines: defaultdict[str, list[Line]] = defaultdict(list)
    for line in log:
        lines[run_of(line.ticket)].append(line)
    return [Evidence(caller, sent[caller.plan.id], lines[caller.plan.id], timeline) for caller in callers]

"""What became of each tool's result and each finished model call.

The logs show that something went missing. Only then is the run's journal read, for what its caller was told of it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from benchmarks.chaos.agents import TOOL_TIMEOUT, look_up, proof
from benchmarks.chaos.evidence import Evidence
from benchmarks.chaos.model import Exchange
from benchmarks.chaos.timeline import DELIVERY, FREEZE, SLACK
from benchmarks.support.tool_log import Line
from endstop.records import events as told

LOST, UNTOLD = "LOST", "RECORDED, BUT KEPT FROM THE MODEL"
REPEATED = "MADE AGAIN FOR NO REASON"


def needs_journal(run: Evidence) -> bool:
    is_unread = any(proof(line.ticket, line.pid) not in run.proofs_read for line in run.returns)
    return is_unread or any(again for _, again in _finished(run))


def kept_results(run: Evidence) -> Iterator[str]:
    for line, fate in results(run):
        if fate in (LOST, UNTOLD):
            said = " ".join(f"{each.time:%X} {each.type}: {each.result.text!r}" for each in _endings(run, line))
            yield f"The result of {line.tool} {line.ticket}, from worker {line.pid}: {fate.lower()}. {said}".strip()


def called_once(run: Evidence) -> Iterator[str]:
    for exchange, fate in replies(run):
        if fate == REPEATED:
            yield f"Worker {exchange.pid} was sent the whole of {exchange.turn}, and the call was made again."


def results(run: Evidence) -> Iterator[tuple[Line, str]]:
    for line in run.returns if run.caller.result else ():
        yield line, "reached the model" if proof(line.ticket, line.pid) in run.proofs_read else _unread(run, line)


def replies(run: Evidence) -> Iterator[tuple[Exchange, str]]:
    for exchange, again in _finished(run) if run.caller.result else ():
        yield exchange, _why_again(run, exchange, again) if again else "not made again"


def _unread(run: Evidence, line: Line) -> str:
    events, timeline = run.journals.get(line.ticket.rpartition("#")[0], []), run.timeline
    for place, event in enumerate(events):
        if isinstance(event, told.ToolEnded | told.LateResult) and proof(line.ticket, line.pid) in event.result.text:
            return _recorded(event, events[place:])
    if reason := timeline.died_with(line.pid, line.time):
        return reason

    starts = [each for each in events if isinstance(each, told.ToolStarted) and line.ticket in each.call.arguments]
    end = next((each for each in _endings(run, line) if isinstance(each, told.ToolEnded)), None)
    ending = next((each for each in events if isinstance(each, told.RunEnded)), None)
    if not end or not ending:
        return LOST
    sent_at = max(at for each in starts if (at := each.time.timestamp()) <= line.time or each is starts[0])
    was_frozen = timeline.between(sent_at, line.time + DELIVERY, FREEZE, pid=line.pid)
    if end.result.status == "timed_out" and (was_frozen or line.time - sent_at >= TOOL_TIMEOUT - SLACK):
        return "it came after its time-out"
    if end.result.status == "cancelled" and ending.ending in ("cancelled", "deadline"):
        return "its run was interrupted"
    if was_frozen and line.tool == look_up.name:
        return "its worker was frozen, and the tool is idempotent"
    if was_frozen and timeline.in_touch(line.pid, line.time, ending.time.timestamp()) < DELIVERY:
        return "its worker was frozen, and its run ended first"
    return LOST


def _endings(run: Evidence, line: Line) -> list[told.ToolEnded | told.LateResult]:
    """What the journal says became of the call."""
    events = run.journals.get(line.ticket.rpartition("#")[0], [])
    ids = {each.call.id for each in events if isinstance(each, told.ToolStarted) and line.ticket in each.call.arguments}
    return [
        each for each in events if isinstance(each, told.ToolEnded | told.LateResult) and each.result.call_id in ids
    ]


def _recorded(event: told.ToolEnded | told.LateResult, since: list[told.Event]) -> str:
    for later in since:
        if isinstance(later, told.Compacted):
            return "recorded, and compacted before the next call"
        if isinstance(later, told.ModelReplied) and later.kind != "summary" and later.step > event.step:
            return UNTOLD
    return f"recorded as {event.type}, and no model call followed"


def _finished(run: Evidence) -> Iterator[tuple[Exchange, Exchange | None]]:
    """Each sound reply that was sent to its end, and the next request if it asks for the same turn."""
    conversations: defaultdict[str, list[Exchange]] = defaultdict(list)
    for exchange in run.caller.seen.exchanges:
        conversations[exchange.conversation].append(exchange)
    for exchanges in conversations.values():
        for this, then in pairwise([*exchanges, None]):
            if this and this.is_sound and not this.was_cut:
                is_same = then and (then.follows, then.request.tools) == (this.follows, this.request.tools)
                yield this, then if is_same else None


def _why_again(run: Evidence, first: Exchange, again: Exchange) -> str:
    timeline, events = run.timeline, run.journals.get(first.conversation, [])
    if reason := timeline.died_with(first.pid, first.finished_at):
        return f"made again: {reason}"
    # A worker that wakes may send a call that it took before it froze, and so be either of the two.
    for each in (first, again):
        if timeline.between(each.at - DELIVERY, min(each.finished_at + DELIVERY, again.at), FREEZE, pid=each.pid):
            return "made again: its worker was frozen"
    failures = (each for each in events if isinstance(each, told.ModelFailed) and "model_timeout" in each.message)
    if min((at for each in failures if (at := each.time.timestamp()) > first.at), default=math.inf) < again.at:
        return "made again: it was read after its model_timeout"
    return REPEATED

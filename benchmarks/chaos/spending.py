"""The budgets of cost and time, by the provider's own count and clock.

Both are checked between steps. So a request breaks one if what it holds shows that the budget was gone before the
run could have decided to send it. A slow machine can't cause that.
"""

from collections.abc import Iterator

from benchmarks.chaos.agents import PRICE, PROOF, proof
from benchmarks.chaos.evidence import Evidence
from benchmarks.chaos.model import OUTPUT_TOKENS, Exchange
from benchmarks.chaos.timeline import SLACK
from endstop.records.budget import seconds

ROUNDING = 1e-9
# An interrupted run waits this long for a step whose worker is gone.
GRACE = 45
# With no fault about, this is ample for a run to stop its steps and for its caller to hear of it.
TIME_TO_STOP = 15


def kept_cost(run: Evidence) -> Iterator[str]:
    plan, result, exchanges = run.caller.plan, run.caller.result, run.caller.seen.exchanges
    # A reply that comes back in a later request was surely received, and so must have been paid for.
    echoed = {(each.conversation, each.follows) for each in exchanges}
    paid = [each for each in exchanges if (each.conversation, each.number) in echoed]
    if result and (counted := result.usage.cost_usd or 0) < (billed := sum(map(_cost, paid))) - ROUNDING:
        yield f"It counted ${counted:.4f}, and was billed at least ${billed:.4f}."
    if limit := plan.agent.budget.max_cost_usd:
        over = [
            request
            for request in _own(run)
            if sum(_cost(each) for each in paid if _turn_of_run(each.turn) <= request.follows) > limit + ROUNDING
        ]
        yield from _past_wrap_up(run, over, f"${limit:.4f}")


def kept_time(run: Evidence) -> Iterator[str]:
    caller, budget = run.caller, run.caller.plan.agent.budget
    if not (own := _own(run)):
        return
    began = own[0].at  # The run's own clock began no later.
    if budget.deadline:
        due = began + (limit := seconds(budget.deadline)) + SLACK
        if late := [each for each in own if _earliest(run, each) > due]:
            yield f"{late[0].turn} was asked for after its deadline of {limit:.1f} s."
        too_late = {each.number for each in own if each.finished_at > due}
        for start in run.starts:
            if _turn_of_run(start.ticket) in too_late:
                yield f"{start.tool} {start.ticket} ran, though its turn came after the deadline of {limit:.1f} s."
        if caller.result and run.timeline.calm(due, caller.told_at, aftermath=GRACE) > TIME_TO_STOP:
            yield f"It ended {caller.told_at - due:.0f} s after its deadline."
    # Waits for a person don't count, and can't be timed from outside. So the check stops at the first.
    if budget.max_duration and all(control != "pause" for _, control in caller.plan.controls):
        due = began + (limit := seconds(budget.max_duration)) + SLACK
        asked = set(map(_turn_of_run, caller.seen.for_a_person))
        over = [each for each in own if all(turn > each.follows for turn in asked) and _earliest(run, each) > due]
        yield from _past_wrap_up(run, over, f"{limit:.1f} s")


def _own(run: Evidence) -> list[Exchange]:
    return [each for each in run.caller.seen.exchanges if each.conversation == run.caller.plan.id]


def _turn_of_run(ticket: str) -> int:
    """The run's own turn that led to this, through a sub-agent or not."""
    return int(ticket.split("#")[1].partition(".")[0])


def _cost(exchange: Exchange) -> float:
    return (exchange.request.size // 4 * PRICE.input + OUTPUT_TOKENS * PRICE.output) / 1_000_000


def _earliest(run: Evidence, exchange: Exchange) -> float:
    """When the last thing that a request holds came to be."""
    proofs = {each for text in exchange.request.results for each in PROOF.findall(text)}
    times = [line.time for line in run.returns if proof(line.ticket, line.pid) in proofs]
    return max([0, *times, *(each.finished_at for each in _own(run) if each.number == exchange.follows)])


def _past_wrap_up(run: Evidence, over: list[Exchange], limit: str) -> Iterator[str]:
    """A wrap-up may follow a spent budget, and may need a summary first."""
    wraps_up = run.caller.plan.agent.budget.on_max == "wrap_up"
    if len(turns := {each.follows for each in over if each.request.tools or not wraps_up}) > wraps_up:
        yield f"It asked for {len(turns)} more turns once its {limit} were spent."

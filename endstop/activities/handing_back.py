"""A worker's fault is not the run's: a step that fails for one goes to the other workers first.

The work says that it met a fault in one of two ways, and only if nothing was spent or changed. If it has a failure to
show for it, it sets `job.fault`. If it could go on with less, as without a file, it calls `job.give_way`.

The worker then hands the step back, and the run sends it again with the names of the workers that have declined it.
Once every live worker has, the step comes as a last resort, and is done as well as it can be. A worker that gets a step
again remembers how it went, so each worker asks a provider once.
"""

import asyncio
from collections.abc import Awaitable, Callable

from endstop.activities.job import Job
from endstop.activities.resources.faults import Attempt, GaveWay
from endstop.records import steps as do
from endstop.records.data import clip, digest
from endstop.records.limits import REASON_LIMIT
from endstop.records.outcomes import Failed, HandedBack, Outcome

# For how many seconds a step looks for a live worker that has yet to try it.
PATIENCE = 600.0
# A worker that keeps getting a step holds it a little longer each time, so that the run's history stays small.
QUICK_RETURNS = 3
PAUSE = 0.1
LONGEST_PAUSE = 5.0
# A dead worker stays listed for a while. What a run needs to start may come back meanwhile, so it is tried again.
RETURNS_BETWEEN_STARTS = 5


async def do_or_hand_back(job: Job, step: do.Payload, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
    """The outcome of `work`, unless it met a fault that another worker may not have."""
    if not job.supervisor.run_takes_claims:
        return await work()
    faults, peers = job.resources.faults, job.resources.peers
    times = step.declined_by.get(peers.identity, 0)
    tries_again = isinstance(step, do.Prepare) and times % RETURNS_BETWEEN_STARTS == 0
    if tries_again or not (times and (attempt := faults.declined.get(_name_of(step)))):
        job.may_give_way = not step.last_resort
        try:
            outcome = await work()
            if not job.fault:
                return outcome
            attempt = Attempt(job.fault, outcome)
        except GaveWay as gave_way:
            attempt = Attempt(gave_way.fault, None)
    if attempt.fault.is_certain:
        faults.add(attempt.fault)
    is_confirmed = attempt.fault.is_likely_shared and step.declined_by.keys() - {peers.identity}
    has_others = not (step.last_resort or is_confirmed) and await peers.may_have_others(step.declined_by)
    # A worker that is only the last to decline still hands the step back, so that the run knows that nobody could.
    if step.last_resort or is_confirmed or not (has_others or step.declined_by):
        job.may_give_way = False
        return attempt.outcome or await work()
    faults.declined[_name_of(step)] = attempt
    if has_others and not times:
        faults.log_hand_back(attempt.fault, job.run_id)
        peers.find_out_whose(attempt.fault)
    await asyncio.sleep(min(PAUSE * max(times - QUICK_RETURNS, 0), LONGEST_PAUSE) if has_others else 0)
    reason = clip(attempt.fault.reason, REASON_LIMIT)
    failure = attempt.outcome if isinstance(attempt.outcome, Failed) and not attempt.fault.is_certain else None
    return HandedBack(patience=PATIENCE if has_others else 0, worker=peers.identity, reason=reason, failure=failure)


def _name_of(step: do.Payload) -> str:
    """The same each time that this step is sent."""
    return digest(step.model_dump(mode="json", exclude=set(do.Payload.model_fields)))

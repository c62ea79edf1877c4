"""A model call's way past its quotas, and what its run is told if it gets no further.

The loop knows of quotas since version 3 (`loop/quota_waits.py`). An older run, or a grader, is held to them by
what it does understand: a call that is postponed, or one that no worker can make.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import assert_never

from endstop.activities.job import Job
from endstop.activities.model_calls.quota_costs import CallCosts
from endstop.activities.resources.faults import Fault
from endstop.activities.resources.limits import place
from endstop.models.adapter import ModelRequest
from endstop.quotas.calls import DatabaseAway, Granted, NoRoom, QuotaCall, Spent, Unpriced, Verdict
from endstop.records.errors import AgentQuotaSpentError
from endstop.records.models import Price
from endstop.records.outcomes import Failed, Postponed, QuotaHold
from endstop.records.steps import Patience
from endstop.telemetry import meters

# In seconds. A run on version 1 of the loop can't take a call back, so that stays for most of its activity's time.
LONGEST_STAY = 3_000.0
# A run on version 2 can't be woken, and sends a postponed call again within seconds. So its worker holds that a while.
PAUSE_FOR_MONEY = 60.0

NO_DATABASE = "The run is under a quota, and this worker has no database to count it in. Set ENDSTOP_DATABASE_URL."


@asynccontextmanager
async def reserved(
    job: Job, model: str, request: ModelRequest, price: Price | None, patience: Patience | None
) -> AsyncIterator[Failed | Postponed | None]:
    """Yield None once the call may be sent, and send at most one request within the block.

    It comes before the worker's own queue, so that a tenant that waits for its quota holds no place in that.
    """
    gatekeeper, payer = job.resources.gatekeeper, job.payer
    is_held = gatekeeper.holds(payer.account.labels, payer.account.fixed_labels) if gatekeeper and payer else None
    if not payer or not (payer.account.is_under_quota if is_held is None else is_held):
        yield None
        return
    if not gatekeeper:
        job.fault = Fault("the database", NO_DATABASE)
        yield _refused(NO_DATABASE)
        return
    costs, wait, began = CallCosts(job, model, request, price), meters.ModelWait(model), time.monotonic()
    for_quota = patience.for_quota if patience else None
    call = QuotaCall(
        id=payer.id_of(costs.number),
        labels=payer.account.labels,
        priority=place()[0],
        since=patience.since if patience else time.time(),
        is_priced=costs.is_priced,
        waiter=None if for_quota is None else payer,
        amounts=costs.in_flight,
        fixed_labels=payer.account.fixed_labels,
    )
    reason = ""

    def on_wait(cause: NoRoom | DatabaseAway) -> None:
        nonlocal reason
        is_first, reason = not reason, _reason(model, cause)
        if is_first:
            wait.begin("quota")
            job.supervisor.join_queue(lambda: f"{model}: {reason}", frees_slot=True)

    if patience and for_quota is not None:
        stay, for_database = for_quota, patience.for_database
    else:
        stay, for_database = patience.for_limit if patience else LONGEST_STAY, job.resources.tuning.retry_span
    try:
        verdict = await gatekeeper.reserve(
            call, on_wait, stay=stay, for_database=for_database, may_be_crowded_out=for_quota is not None
        )
        wait.end()
        if isinstance(verdict, Granted):
            yield None
        elif for_quota is None or isinstance(verdict, Unpriced):
            yield await _in_plain_terms(job, model, verdict)
        else:
            yield _postponed(model, verdict, time.monotonic() - began)
    finally:
        wait.end()
        gatekeeper.end(call, costs.ended())


def _postponed(model: str, verdict: NoRoom | Spent | DatabaseAway, waited: float) -> Postponed:
    reason = _reason(model, verdict)
    match verdict:
        case NoRoom():
            hold = QuotaHold(cause="no_room")
        case DatabaseAway():
            hold, waited = QuotaHold(cause="database"), verdict.seconds
        case Spent(quota, used, resets_at):
            facts = {"quota": quota.name, "limit": quota.usd, "used": used, "resets_at": resets_at}
            error = AgentQuotaSpentError.model_validate({"message": reason} | facts)
            hold = QuotaHold(cause="spent", error=error, waits=quota.when_spent == "wait")
        case _:
            assert_never(verdict)
    return Postponed(reason=reason, down=False, waited=waited, quota=hold)


async def _in_plain_terms(job: Job, model: str, verdict: Verdict) -> Failed | Postponed:
    assert job.payer and not isinstance(verdict, Granted)
    reason, takes_calls_back = _reason(model, verdict), job.supervisor.run_takes_claims
    if isinstance(verdict, NoRoom) and takes_calls_back:
        return Postponed(reason=reason, down=False)
    is_to_wait = isinstance(verdict, Spent) and verdict.quota.when_spent == "wait"
    if is_to_wait and takes_calls_back and job.payer.purpose != "grade":
        job.supervisor.join_queue(lambda: f"{model}: {reason}", frees_slot=True)
        await asyncio.sleep(PAUSE_FOR_MONEY)
        return Postponed(reason=reason, down=False)
    return _refused(reason)


def _refused(reason: str) -> Failed:
    return Failed(kind="config", message=reason, is_of_quota=True)


def _reason(model: str, verdict: NoRoom | Spent | Unpriced | DatabaseAway) -> str:
    """A sub-agent's error is shown to its parent's model, which may repeat it to a customer. So it has no amounts."""
    match verdict:
        case NoRoom(quota):
            return f"It waits its turn under the quota {quota.name!r}."
        case Spent(quota, _, resets_at):
            return f"The quota {quota.name!r} is spent until {resets_at:%Y-%m-%d %H:%M} UTC, or until it is raised."
        case Unpriced(quota):
            return f"The quota {quota.name!r} caps money, and the price of {model} is unknown. Give it in `prices`."
        case DatabaseAway():
            return "It is under a quota, and the database that keeps that gives no answer."
        case _:
            assert_never(verdict)

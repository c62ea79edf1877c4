"""A model call's way past an outage and through its worker's queue, and what the worker learns from its response."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

from endstop.activities.job import Job
from endstop.activities.pacing.pacer import Pacer, Ticket
from endstop.activities.pacing.queue import WaitingCall
from endstop.activities.resources.limits import FOR_PROVIDER, place
from endstop.models.adapter import Adapter, ModelError, ModelRequest
from endstop.models.errors import TOO_LARGE
from endstop.models.rate_limits import demand_of, readings
from endstop.records.data import clip, digest
from endstop.records.limits import REASON_LIMIT
from endstop.records.outcomes import Postponed
from endstop.records.steps import Patience
from endstop.records.usage import Usage
from endstop.telemetry import meters


class Endpoint(NamedTuple):
    """What has a rate limit of its own, and may be down by itself: a model, for one account.

    An adapter of the user's own may pick a tenant's key by the run's context, and we can't see whether it does. So each
    context is taken for an account, which `is_guessed`.
    """

    model: str
    account: str = ""
    is_guessed: bool = False


async def endpoint_of(model: str, adapter: Adapter, request: ModelRequest, timeout: float) -> tuple[Adapter, Endpoint]:
    """The endpoint, and the adapter with its client chosen. Raises `ModelError` if no client can be."""
    if not getattr(adapter, "choose", True):
        return adapter, Endpoint(model)
    if not (for_context := getattr(adapter, "for_context", None)):
        return adapter, Endpoint(model, digest(dict(request.context)), is_guessed=True)
    try:
        async with asyncio.timeout(timeout):
            chosen, account = await for_context(request.context)
    except TimeoutError:
        raise ModelError("transient", f"The function that picks a client took more than {timeout:g} s.") from None
    return chosen, Endpoint(model, account)


@dataclass
class Admitted:
    """A call that may be sent now. Its methods tell the worker's other calls how it fares."""

    job: Job
    endpoint: Endpoint
    pacer: Pacer
    ticket: Ticket
    tenant: str
    # The seconds that it spent in the queue.
    waited: float

    def hear(self, headers: Mapping[str, str]) -> None:
        self.pacer.hear(self.ticket, readings(headers), time.monotonic())
        self.job.resources.limits.admit()

    def served(self) -> None:
        if not self.ticket.is_served:
            self.pacer.served(self.ticket, now := time.monotonic())
            self.job.resources.limits.served_at[self.endpoint.model, self.tenant] = now
            self.job.resources.limits.admit()

    def ended(self, usage: Usage) -> None:
        self.pacer.ended(self.ticket, usage, time.monotonic())

    def too_large(self, refusal: ModelError) -> ModelError | None:
        """The lasting error behind a 429, if the call could never fit."""
        if not (meter := self.pacer.exceeded_by(self.ticket)):
            return None
        sizes = f"It has about {self.ticket.demand.tokens:,} tokens, and the limit is {meter.limit:,.0f} {meter.unit}."
        return ModelError("permanent", f"{TOO_LARGE} {sizes} {refusal}", status=refusal.status)

    def refused(self, refusal: ModelError) -> bool:
        """Take in a 429. Returns whether the endpoint serves other calls."""
        memory, now = self.job.resources.tuning.retry_span, time.monotonic()
        if self.pacer.refused(self.ticket, refusal.retry_after, memory, now):
            return True
        # Each run may have a context of its own, and yet all of a tenant's runs most likely have one key.
        served_at = self.job.resources.limits.served_at.get((self.endpoint.model, self.tenant))
        return self.endpoint.is_guessed and served_at is not None and now < served_at + memory


@asynccontextmanager
async def admitted(
    job: Job, model: str, endpoint: Endpoint, request: ModelRequest, patience: Patience | None, *, must_send: bool
) -> AsyncIterator[Admitted | Postponed]:
    """Wait until the call may be sent. With no `patience` it waits only for the worker's own limits.

    With `must_send`, it is sent even if its endpoint is known to be down.
    """
    limits, outages = job.resources.limits, job.resources.outages
    pacer, demand = limits.pacer(endpoint), demand_of(request)
    # A call that seems too large for the limit is put to the provider at once, so that it fails at once if it is.
    is_paced = patience is not None and (patience.has_waited or not pacer.seems_too_large(demand))
    call = WaitingCall(pacer, demand, *place(), patience.since if patience else time.time(), is_paced)

    def join_queue(reason: Callable[[], str]) -> None:
        # A waiting call gives its slot back, so that tools can run meanwhile, and more urgent calls can come. Under a
        # model worker's own limit it keeps the slot, so that further calls stay in the task queue for other workers.
        frees_slot = not job.resources.dispatched or reason() == FOR_PROVIDER
        job.supervisor.join_queue(lambda: f"{model}: {reason()}", frees_slot=frees_slot)

    def wait_as_probe(reason: str) -> None:
        wait.begin("outage")
        join_queue(lambda: _down(reason).reason)

    def wait_for_limits() -> None:
        wait.begin("rate_limit" if limits.reason(call) == FOR_PROVIDER else "worker_limit")
        join_queue(lambda: limits.reason(call))

    if patience and patience.backoff_cause:
        meters.model_waited(model, patience.backoff_cause, patience.backoff)
    began, wait = time.monotonic(), meters.ModelWait(model)
    try:
        heeds_outage = patience is not None and not must_send
        for_probe = patience.for_probe if patience else 0
        if heeds_outage and (down := await outages.wait_to_probe(endpoint, job, place(), for_probe, wait_as_probe)):
            yield _down(down)
            return
        stay = patience.for_limit if patience else None
        async with limits.admitted(call, stay, wait_for_limits) as ticket:
            wait.end()
            if isinstance(ticket, Postponed):
                yield ticket
            elif heeds_outage and (down := outages.reason_to_wait(endpoint, job)):  # It went down meanwhile.
                yield _down(down)
            else:
                await job.supervisor.leave_queue()
                yield Admitted(job, endpoint, pacer, ticket, call.tenant, waited=time.monotonic() - began)
    finally:
        wait.end()
        outages.end_call(endpoint, job)


def _down(reason: str) -> Postponed:
    return Postponed(reason=clip(f"Its endpoint is down: {reason}", REASON_LIMIT), down=True)

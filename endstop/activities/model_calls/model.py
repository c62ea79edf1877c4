"""One round trip to a model, classified. It is never retried here: the loop decides what follows."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from endstop import telemetry
from endstop.activities.job import Job
from endstop.activities.model_calls import replies, request_builder, revisions
from endstop.activities.usercode.running import describe
from endstop.exceptions import EndstopError
from endstop.models.adapter import Adapter, ModelError, ModelRequest
from endstop.models.attachments import NO_FILES, FileLimits
from endstop.models.errors import ReplyTooLongError, is_about_files, is_about_thinking, says_later
from endstop.models.meter import Meter
from endstop.models.prices import priced
from endstop.models.routing import resolve
from endstop.records.data import clip, digest, size
from endstop.records.limits import PAYLOAD_LIMIT, REASON_LIMIT, TEXT_LIMIT
from endstop.records.messages import Turn, files_of
from endstop.records.models import Price, Reply
from endstop.records.outcomes import Failed, Lost, Postponed, Replied, Unstarted
from endstop.records.spec import Revision
from endstop.records.steps import CallModel, Summarise
from endstop.records.transcript import mark_stale, with_notes
from endstop.records.usage import Usage

log = logging.getLogger("endstop")

BYTES_PER_TOKEN = 4
MOST_WARNINGS = 10

ModelOutcome = Replied | Failed | Postponed | Lost | Unstarted
Request = Callable[[Adapter, str], ModelRequest]


async def call_model(job: Job, step: CallModel | Summarise) -> ModelOutcome:
    try:
        recorded, messages = await job.host.conversation(step.run, step.position)
    except EndstopError as error:
        return Unstarted(reason=clip(f"The transcript couldn't be fetched. {error}", REASON_LIMIT))
    spec = await revisions.current(job, step.run, recorded) if isinstance(step, CallModel) else recorded
    if revision := Revision.between(recorded, spec):
        messages = mark_stale(messages)

    def request(adapter: Adapter, name: str) -> ModelRequest:
        if isinstance(step, Summarise):
            return request_builder.for_summary(step, spec, name, messages)
        return request_builder.for_turn(
            step, spec, name, with_notes(messages, step.notes, in_place=adapter.signs_prefix)
        )

    if isinstance(step, CallModel):
        job.output.expect_answer(spec.terminal_names, in_envelope=spec.settings.protocol == "json")
        job.output.text_is_draft, job.output.answer_is_draft = spec.writes_drafts, spec.has_accept
    price, timeout = spec.settings.prices.get(step.model), spec.settings.model_timeout
    is_capped = bool(spec.settings.budget.max_cost_usd or spec.settings.budget.max_tokens)
    may_postpone = job.supervisor.run_takes_claims and not step.must_send
    outcome = await generate(job, step.model, request, timeout, price, may_postpone=may_postpone, estimates=is_capped)
    # A model worker has none of the agent's code, and leaves the reading to the agent's own queue.
    if not isinstance(outcome, Replied) or isinstance(step, Summarise) or step.model in job.resources.dispatched:
        return outcome
    reading = asyncio.ensure_future(
        replies.read(job, step.run, spec, outcome.model_copy(update={"revision": revision}))
    )
    while True:
        try:
            return await asyncio.shield(reading)
        except asyncio.CancelledError:
            # The reply has been paid for, so reading it goes on through a drain. Only the run's own cancel stops it.
            if job.supervisor.interruption == "cancel" or reading.cancelled():
                reading.cancel()
                return _interrupted(job, outcome.reply.usage)


async def generate(
    job: Job,
    model: str,
    request: Request,
    timeout: float,
    price: Price | None,
    *,
    may_postpone: bool = False,
    estimates: bool = False,
) -> ModelOutcome:
    """Call a model once, within the worker's limits, and price what it used.

    With `may_postpone`, the call goes back to its run unsent if the queue is crowded or the endpoint is down. With
    `estimates`, tokens that the provider didn't count are guessed, so that a budget still holds.
    An interruption raises `CancelledError` only if no request was sent. After that it is an outcome.
    """
    limits, served_by = job.resources.limits, job.resources.dispatched.get(model, model)
    if may_postpone and limits.is_crowded:
        return Postponed(reason="Too many calls wait for the worker's limit.", down=False)
    if limits.would_wait:
        # A waiting call gives its slot back, so that tools can run meanwhile. A model worker runs no tools, and keeps
        # the slot, so that calls which it can't start stay in the task queue for other model workers.
        job.supervisor.join_queue(frees_slot=not job.resources.dispatched)
    async with limits.admitted():
        await job.supervisor.leave_queue()
        job.began = time.monotonic()
        try:
            await job.resources.load(served_by)
            adapter, name = resolve(served_by)
            sent = request(adapter, name)
        except Exception as error:
            return _failed(job, _classified(model, error), Usage())
        outages, endpoint = job.resources.outages, _endpoint(served_by, adapter, sent)
        if may_postpone and (reason := outages.reason_to_wait(endpoint, job)):
            return Postponed(reason=clip(f"Its endpoint is down: {reason}", REASON_LIMIT), down=True)

        def on_progress() -> None:
            outages.answered(endpoint, served_by)
            if job.output.length > PAYLOAD_LIMIT:
                raise ReplyTooLongError

        job.output.on_progress, job.output.timeout = on_progress, timeout
        try:
            async with job.resources.attachments.attach(sent.messages, _file_limits(adapter)) as attached:
                sent = replace(sent, messages=attached.messages, files=attached.encoded)
                job.output.on_sent = attached.release
                outcome, was_served = await _exchange(job, adapter, sent, endpoint, timeout)
        except ModelError as error:
            return _failed(job, error, Usage())
        finally:
            outages.end_call(endpoint, job)
    usage = outcome.reply.usage if isinstance(outcome, Replied) else outcome.usage
    # Most providers count the output only at its end, so a reply that was cut short has no count. Some never count.
    has_count = usage.output_tokens > 1 or (
        isinstance(outcome, Replied) and outcome.reply.stop == "done" and usage.total_tokens
    )
    if estimated := estimates and was_served and not has_count:
        usage = _estimate(usage, sent, job)
    usage = priced(served_by, usage, price, job.output.meter)
    if isinstance(outcome, Replied):
        reply = outcome.reply.model_copy(update={"usage": usage})
        warnings = tuple(
            clip(each, REASON_LIMIT) for each in (*attached.warnings, *job.output.warnings)[:MOST_WARNINGS]
        )
        return replies.bounded(Replied(reply=reply, duration_ms=job.elapsed_ms, estimated=estimated, warnings=warnings))
    return outcome.model_copy(
        update={"usage": usage} | ({"estimated": estimated} if isinstance(outcome, Failed) else {})
    )


async def _exchange(
    job: Job, adapter: Adapter, sent: ModelRequest, endpoint: tuple[str, str], timeout: float
) -> tuple[Replied | Failed | Lost, bool]:
    """The outcome, unpriced, and whether the provider may have done work that it bills."""
    outages, output, (model, _) = job.resources.outages, job.output, endpoint
    try:
        telemetry.sending(sent.system, sent.messages)
        async with asyncio.timeout(timeout):
            replied = Replied(reply=await adapter.generate(sent, output))
        outages.answered(endpoint, model)
        return replied, True
    except asyncio.CancelledError:
        return _interrupted(job, output.usage), True
    except ReplyTooLongError as error:
        turn = Turn(text=clip(output.text, TEXT_LIMIT))
        return Replied(reply=Reply(turn=turn, stop="truncated", detail=str(error), usage=output.usage)), True
    except TimeoutError:
        failure = ModelError("transient", f"The reply took more than the model_timeout of {timeout:g} s.")
        return _failed(job, failure, output.usage), True
    except Exception as error:
        failure = _classified(model, error)
    if any(map(files_of, sent.messages)) and is_about_files(failure):
        refusal = ModelError("permanent", f"It can't take a file that it was sent. {failure}", status=failure.status)
        return _failed(job, refusal, output.usage).model_copy(update={"bad_files": True}), False
    # A lost connection means "later" only if the address has answered before. Otherwise it may simply be wrong,
    # and the run should fail soon instead of waiting out an outage.
    is_known = outages.has_answered(model) or any(isinstance(each, Turn) for each in sent.messages)
    if later := says_later(failure, has_answered=is_known):
        outages.refused(endpoint, job, failure)
    elif failure.status:
        outages.answered(endpoint, model)
    return _failed(job, failure, output.usage, later=later), bool(
        output.length or (output.meter and output.meter.events)
    )


def _estimate(usage: Usage, sent: ModelRequest, job: Job) -> Usage:
    """`usage`, with a guess for what the provider didn't count. Each streamed event counts as a token at least."""
    meter = job.output.meter or Meter("")
    written = max(max(job.output.length, meter.written) // BYTES_PER_TOKEN, meter.events)
    in_files = sum(message.file_tokens for message in sent.messages)
    read = usage.input_tokens or size((sent.system, sent.tools, sent.messages)) // BYTES_PER_TOKEN + in_files
    return usage.model_copy(update={"input_tokens": read, "output_tokens": max(usage.output_tokens, written)})


def _file_limits(adapter: Adapter) -> FileLimits:
    return getattr(adapter, "file_limits", NO_FILES)


def _endpoint(model: str, adapter: Adapter, request: ModelRequest) -> tuple[str, str]:
    """What counts as down in an outage: the model, and the run's context if the adapter may choose a client by it."""
    return model, digest(dict(request.context)) if getattr(adapter, "choose", True) else ""


def _classified(model: str, error: Exception) -> ModelError:
    if isinstance(error, ModelError):
        return error
    log.error("The adapter of %s raised", model, exc_info=error)
    return ModelError("transient", describe(error))


def _failed(job: Job, error: ModelError, usage: Usage, *, later: bool = False) -> Failed:
    return Failed(
        kind=error.kind,
        message=clip(str(error), REASON_LIMIT),
        status=error.status,
        retry_after=error.retry_after,
        text=clip(job.output.text, TEXT_LIMIT),
        usage=usage,
        later=later,
        bad_thinking=is_about_thinking(error),
    )


def _interrupted(job: Job, usage: Usage) -> Failed | Lost:
    text, why = clip(job.output.text, TEXT_LIMIT), job.supervisor.interruption
    if why == "cancel":
        return Failed(kind="cancelled", message="The call was cancelled.", text=text, usage=usage)
    return Lost(reason="Its worker shut down.", text=text, usage=usage, drained=why == "drain")

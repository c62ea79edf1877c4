"""One round trip to a model, classified. It is never retried here: the loop decides what follows."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from endstop import telemetry
from endstop.activities.job import Job
from endstop.activities.model_calls import (
    admission,
    metering,
    quota_gate,
    replies,
    request_builder,
    revisions,
    strict_refusals,
    withholding,
    worker_faults,
)
from endstop.activities.model_calls.admission import Admitted
from endstop.activities.model_calls.metering import MeteredRequest
from endstop.activities.resources.attachments import FileFetchError
from endstop.activities.resources.limits import FOR_PROVIDER
from endstop.activities.usercode.running import describe
from endstop.artifacts.errors import StoreUnavailableError
from endstop.exceptions import EndstopError
from endstop.models.adapter import Adapter, ModelError, ModelRequest
from endstop.models.attachments import limits_of
from endstop.models.errors import ReplyTooLongError, is_about_files, is_about_thinking, is_rate_limit, says_later
from endstop.models.routing import resolve
from endstop.models.searching import why_no_search
from endstop.records.data import clip
from endstop.records.files import TEXT
from endstop.records.findings import ProviderCall
from endstop.records.limits import PAYLOAD_LIMIT, REASON_LIMIT, TEXT_LIMIT
from endstop.records.messages import Message, Turn, files_of
from endstop.records.models import Price, Reply
from endstop.records.outcomes import Failed, Lost, Postponed, Replied, Unstarted, usage_of
from endstop.records.spec import Revision
from endstop.records.steps import CallModel, Patience, Summarise
from endstop.records.transcript import mark_stale
from endstop.records.usage import Usage

log = logging.getLogger("endstop")

MOST_WARNINGS = 10
MOST_UNSENT = 200
# The seconds that a call waits under a rate limit if its run hasn't said, and a grader's first pause after a refusal.
LONGEST_STAY = 300.0
FIRST_PAUSE = 0.5
# After a wait of this many seconds, a call's client is picked again, since its token may have expired.
CHOICE_LASTS = 1.0

ModelOutcome = Replied | Failed | Postponed | Lost | Unstarted
Request = Callable[[Adapter, str], ModelRequest]


async def call_model(job: Job, step: CallModel | Summarise) -> ModelOutcome:
    try:
        recorded, messages = await job.host.conversation(step.run, step.position)
    except EndstopError as error:
        return Unstarted(reason=clip(f"The transcript couldn't be fetched. {error}", REASON_LIMIT))
    is_turn = isinstance(step, CallModel) and not step.trial
    spec = await revisions.current(job, step.run, recorded) if isinstance(step, CallModel) else recorded
    if revision := Revision.between(recorded, spec):
        messages = mark_stale(messages)
    messages = withholding.for_model(messages, step.model if isinstance(step, CallModel) else None)
    if isinstance(step, CallModel) and step.trial:
        messages, job.output.is_discarded = withholding.for_trial(step.trial, messages), True
    without_strict = isinstance(step, CallModel) and strict_refusals.is_off(job, step, spec)

    def request(adapter: Adapter, name: str) -> ModelRequest:
        if isinstance(step, Summarise):
            return request_builder.for_summary(step, spec, name, messages)
        strict = spec.settings.strict and not without_strict
        adds_tools = hasattr(adapter, "adds_tools") and adapter.adds_tools(name)
        api = getattr(getattr(adapter, "assembler", None), "api", None)
        return request_builder.for_turn(step, spec, name, messages, strict=strict, adds_tools=adds_tools, api=api)

    def marked(outcome: ModelOutcome) -> ModelOutcome:
        was_writing = isinstance(outcome, Failed) and outcome.kind == "cancelled" and outcome.text.strip()
        is_for_user = was_writing and is_turn and not spec.writes_drafts
        return outcome.model_copy(update={"was_replying": True}) if is_for_user else outcome

    if is_turn:
        in_envelope = spec.settings.protocol == "json"
        job.output.expect_answer(spec.terminal_names, in_envelope=in_envelope, is_strict=spec.settings.strict)
        job.output.text_is_draft, job.output.answer_is_draft = spec.writes_drafts, spec.has_accept
    price, timeout = spec.settings.prices.get(step.model), spec.settings.model_timeout
    is_capped = bool(spec.settings.budget.max_cost_usd or spec.settings.budget.max_tokens)
    patience = _patience(job, step.patience)
    outcome = await _attempt(job, step.model, request, timeout, price, patience, must_send=step.must_send)
    if is_capped and isinstance(outcome, Replied | Failed) and (used := usage_of(outcome)).estimated_calls:
        outcome = outcome.model_copy(update={"estimated": used.total_tokens > 0})
    worker_faults.note_outcome(job, step.model, outcome)
    if not isinstance(outcome, Replied) or isinstance(step, Summarise):
        return marked(outcome)
    if step.trial:
        return Replied(reply=outcome.reply.model_copy(update={"turn": Turn()}), estimated=outcome.estimated)
    if without_strict:
        outcome = strict_refusals.answered_without(job, step, spec, outcome)
    # A model worker has none of the agent's code, and leaves the reading to the agent's own queue.
    if step.model in job.resources.dispatched:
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
                return marked(_interrupted(job, outcome.reply.usage))


async def generate(job: Job, model: str, request: Request, timeout: float, price: Price | None) -> ModelOutcome:
    """Call a model for a step that is never sent again, such as a grader's. So it waits out a rate limit here."""
    since, until, pause = time.time(), time.monotonic() + LONGEST_STAY, FIRST_PAUSE
    while True:
        patience = _patience(job, Patience(since=since, for_limit=max(until - time.monotonic(), 0)))
        outcome = await _attempt(job, model, request, timeout, price, patience, must_send=True)
        worker_faults.note_outcome(job, model, outcome)
        if not (isinstance(outcome, Postponed) or (isinstance(outcome, Failed) and outcome.limited)):
            return outcome
        wait = max(pause, getattr(outcome, "retry_after", None) or 0)
        if time.monotonic() + wait > until:
            return outcome
        job.supervisor.join_queue(lambda: f"{model}: {FOR_PROVIDER}", frees_slot=True)
        await asyncio.sleep(wait)
        pause *= 2


def _patience(job: Job, given: Patience | None) -> Patience | None:
    """A call can't be postponed in memory, or on version 1 of the loop. On version 2 it can, but is `given` none."""
    if not job.supervisor.run_takes_claims:
        return None
    return given or Patience(since=time.time(), for_limit=LONGEST_STAY)


async def _attempt(
    job: Job,
    model: str,
    request: Request,
    timeout: float,
    price: Price | None,
    patience: Patience | None,
    *,
    must_send: bool,
) -> ModelOutcome:
    """Call a model once, when its turn has come, and price what it used.

    An interruption raises `CancelledError` only if no request was sent. After that it is an outcome.
    """
    served_by = job.resources.dispatched.get(model, model)
    try:
        await job.resources.load(served_by)
        adapter, name = resolve(served_by)
        sent = request(adapter, name)
        if sent.web_search and (reason := why_no_search(served_by)):
            raise ModelError("config", f"The agent has WebSearch, but {model!r} can't search the web: {reason}.")
    except Exception as error:
        return _failed(job, _classified(model, error), Usage())
    async with quota_gate.reserved(job, model, sent, price, patience) as held_back:
        return held_back or await _send(job, model, adapter, sent, timeout, price, patience, must_send=must_send)


async def _send(
    job: Job,
    model: str,
    adapter: Adapter,
    sent: ModelRequest,
    timeout: float,
    price: Price | None,
    patience: Patience | None,
    *,
    must_send: bool,
) -> ModelOutcome:
    served_by = job.resources.dispatched.get(model, model)
    try:
        chosen, endpoint = await admission.endpoint_of(served_by, adapter, sent, timeout)
    except Exception as error:
        return _failed(job, _classified(model, error), Usage())
    async with admission.admitted(job, model, endpoint, sent, patience, must_send=must_send) as call:
        if isinstance(call, Postponed):
            return call
        job.began = time.monotonic()

        def on_progress() -> None:
            job.resources.outages.answered(endpoint, served_by)
            # A stream may begin, and then still be refused.
            if job.output.length or job.output.usage.total_tokens:
                call.served()
            if job.output.length > PAYLOAD_LIMIT:
                raise ReplyTooLongError

        job.output.on_progress, job.output.on_headers, job.output.timeout = on_progress, call.hear, timeout
        try:
            async with job.resources.attachments.attach(sent.messages, limits_of(chosen, sent.model)) as attached:
                worker_faults.give_way_for_missing(job, attached)
                unsent = _unsent(sent.messages, attached.messages)
                sent = replace(sent, messages=attached.messages, files=attached.encoded)
                job.output.on_sent = attached.release
                sender = chosen if call.waited < CHOICE_LASTS else adapter
                async with metering.metered(job, model, sent, price) as metered:
                    outcome = await _exchange(call, metered, sender, sent, timeout)
        except FileFetchError as error:
            worker_faults.note_unfetched(job, error)
            return _failed(job, error, Usage(), later=isinstance(error.cause, StoreUnavailableError))
        except ModelError as error:
            return _failed(job, error, Usage())
    if isinstance(outcome, Failed) and outcome.limited:
        return outcome.model_copy(update={"limited": patience is not None, "waited": call.waited})
    usage = metered.usage()
    if isinstance(outcome, Replied):
        reply = outcome.reply.model_copy(update={"usage": usage})
        warnings = tuple(
            clip(each, REASON_LIMIT) for each in (*attached.warnings, *job.output.warnings)[:MOST_WARNINGS]
        )
        replied = Replied(reply=reply, duration_ms=job.elapsed_ms, warnings=warnings)
        return replies.bounded(replied.model_copy(update={"unsent_files": unsent}))
    return outcome.model_copy(update={"usage": usage})


async def _exchange(
    call: Admitted, metered: MeteredRequest, adapter: Adapter, sent: ModelRequest, timeout: float
) -> Replied | Failed | Lost:
    """The outcome, with only the tokens that the provider counted."""
    job, output = call.job, call.job.output
    outcome: Replied | Failed | Lost
    try:
        telemetry.sending(sent.system, sent.messages)
        async with asyncio.timeout(timeout):
            outcome = Replied(reply=await adapter.generate(sent, output))
        metered.replied(outcome.reply)
        job.resources.outages.answered(call.endpoint, call.endpoint.model)
        call.served()
    except asyncio.CancelledError:
        outcome = _interrupted(job, output.usage)
    except ReplyTooLongError as error:
        turn = Turn(text=clip(output.text, TEXT_LIMIT), provider_calls=_provider_calls(job))
        outcome = Replied(reply=Reply(turn=turn, stop="truncated", detail=str(error), usage=output.usage))
    except TimeoutError:
        failure = ModelError("transient", f"The reply took more than the model_timeout of {timeout:g} s.")
        outcome = _failed(job, failure, output.usage)
    except Exception as error:
        metered.failed(failure := _classified(call.endpoint.model, error))
        return _after_error(call, sent, failure)
    call.ended(usage_of(outcome))
    return outcome


def _after_error(call: Admitted, sent: ModelRequest, failure: ModelError) -> Failed:
    job, endpoint, output, outages = call.job, call.endpoint, call.job.output, call.job.resources.outages
    if not is_rate_limit(failure) or call.ticket.is_served:
        call.ended(output.usage)
    elif too_large := call.too_large(failure):
        failure = too_large
    elif call.refused(failure):
        if outages.is_probe(endpoint, job):
            outages.answered(endpoint, endpoint.model)
        return _failed(job, failure, Usage(), later=True).model_copy(update={"limited": True})
    if any(map(files_of, sent.messages)) and is_about_files(failure):
        # Today's loop finds the cause by trials, and the words only spare it the retries of a 500.
        refusal = ModelError("permanent", str(failure), status=failure.status)
        return _failed(job, refusal, output.usage).model_copy(update={"bad_files": True})
    # A lost connection means "later" only if the address has answered before. Otherwise it may simply be wrong,
    # and the run should fail soon instead of waiting out an outage.
    is_known = outages.has_answered(endpoint.model) or any(isinstance(each, Turn) for each in sent.messages)
    if later := says_later(failure, has_answered=is_known):
        outages.refused(endpoint, job, failure)
    elif failure.status:
        outages.answered(endpoint, endpoint.model)
    says_why = says_later(failure, has_answered=False)
    may_be_refusal = failure.kind == "transient" and not (says_why or output.live_length)
    failed = _failed(job, failure, output.usage, later=later)
    return failed.model_copy(update={"may_be_refusal": may_be_refusal})


def _unsent(before: Sequence[Message], after: Sequence[Message]) -> tuple[str, ...]:
    """The ids of the pictures and PDFs that were left out of a request. A document is always sent, as text."""
    sent = {file.id for message in after for file in files_of(message)}
    files = (file for message in before for file in files_of(message))
    return tuple(file.id for file in files if file.id not in sent and file.media_type != TEXT)[:MOST_UNSENT]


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
        provider_calls=_provider_calls(job),
    )


def _provider_calls(job: Job) -> tuple[ProviderCall, ...]:
    return job.output.meter.provider_calls if job.output.meter else ()


def _interrupted(job: Job, usage: Usage) -> Failed | Lost:
    text, why = clip(job.output.text, TEXT_LIMIT), job.supervisor.interruption
    if why == "cancel":
        answer = (
            clip(job.output.answer.text, TEXT_LIMIT) if job.output.answer and not job.output.answer_is_draft else ""
        )
        message, calls = "The call was cancelled.", _provider_calls(job)
        return Failed(kind="cancelled", message=message, text=text, usage=usage, answer=answer, provider_calls=calls)
    return Lost(reason="Its worker shut down.", text=text, usage=usage, drained=why == "drain")

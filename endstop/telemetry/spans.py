"""One trace for each run: `invoke_agent`, and under it `chat` and `execute_tool`.

No process lives as long as a run, so the run's span id is chosen at its start and recorded in its history.
Each step's span has that id as its parent. The run's span is recorded at the end. Replays record nothing.
"""

import copy
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from endstop.models.routing import split
from endstop.records import steps as do
from endstop.records.data import Data
from endstop.records.limits import RESULT_LIMIT
from endstop.records.messages import Message, ToolResult, Turn
from endstop.records.outcomes import Failed, HandsOff, Lost, Outcome, Replied, Returned, WaitBegun
from endstop.records.usage import Usage
from endstop.telemetry import meters
from endstop.telemetry.content import fit
from endstop.telemetry.setup import is_measuring, is_tracing

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
# The conventions' name for a provider, where it differs from the prefix that its models are given.
PROVIDERS = {
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
    "watsonx": "ibm.watsonx.ai",
}

_propagator = TraceContextTextMapPropagator()


def current() -> str | None:
    """The caller's span, as a W3C traceparent."""
    carrier: dict[str, str] = {}
    _propagator.inject(carrier)
    return carrier.get("traceparent")


def open_run(caller: str | None) -> str | None:
    """The traceparent of a new run's span; "" if only metrics are kept, and None if nothing is."""
    if not is_tracing():
        return "" if is_measuring() else None
    parent = _context(caller)
    above = trace.get_current_span(parent).get_span_context()
    trace_id = above.trace_id if above.is_valid else secrets.randbits(128) or 1
    sampler = getattr(trace.get_tracer_provider(), "sampler", None)
    sampled = not sampler or sampler.should_sample(parent, trace_id, "invoke_agent").decision.is_sampled()
    return f"00-{trace_id:032x}-{secrets.randbits(64) or 1:016x}-{int(sampled):02x}"


def samples_by_default() -> bool:
    """Whether every trace is kept but one that the caller has dropped. A run can then open a span by itself."""
    sampler = getattr(trace.get_tracer_provider(), "sampler", None)
    return not sampler or sampler.get_description().startswith("ParentBased{root:AlwaysOnSampler,")


def close_run(step: do.Measure) -> None:
    run, result = step.run, step.result
    meters.run_ended(run.agent, result)
    if not run.traceparent:
        return
    attributes = {
        **_about(run, "invoke_agent"),
        "gen_ai.request.model": step.model,
        "endstop.ending": result.ending,
    }
    span = _span_with_id(run.traceparent, step.caller, f"invoke_agent {run.agent}", step.started_at, attributes)
    # These have other names than a model call's, or a backend that sums the trace would count each token twice.
    span.set_attributes({f"endstop.usage.{name}": value for name, value in result.usage if value is not None})
    _fail(span, result.error.category if result.error else None)
    span.end()


@contextmanager
def observe(step: Data) -> Iterator[Callable[[Outcome], None]]:
    """Make a step's span current, so that the user's own spans join the trace. Yields its recorder."""
    run: do.RunRef | None = getattr(step, "run", None)
    if run is None or run.traceparent is None:
        yield lambda outcome: None
    elif isinstance(step, do.CallModel | do.Summarise):
        with _span(run, f"chat {split(step.model)[1]}", _about_model(step), SpanKind.CLIENT) as span:
            began = time.monotonic()
            yield lambda outcome: _model_ended(span, step, outcome, time.monotonic() - began)
    elif isinstance(step, do.CallStep):
        with _span(run, f"execute_tool {step.call.name}", _about_tool(step), SpanKind.INTERNAL) as span:
            yield lambda outcome: _tool_ended(span, step, outcome)
    elif isinstance(step, do.Collect):
        yield lambda outcome: _child_ended(step, outcome)
    else:
        with trace.use_span(trace.get_current_span(_context(run.traceparent)), record_exception=False):
            yield lambda outcome: None


def sending(system: str, messages: Sequence[Message]) -> None:
    """Add a model's request to the current span, if content is wanted."""
    if _wants_content(span := trace.get_current_span()):
        _content(span, "gen_ai.system_instructions", [{"type": "text", "content": system}])
        _content(span, "gen_ai.input.messages", [_convention(message) for message in messages])


def _convention(message: Message) -> dict[str, Any]:
    if isinstance(message, ToolResult):
        response = {"type": "tool_call_response", "id": message.call_id, "response": message.text}
        return {"role": "tool", "parts": [response]}
    calls = message.calls if isinstance(message, Turn) else ()
    parts = [{"type": "text", "content": message.text}] if message.text else []
    parts += [{"type": "tool_call", "id": c.id, "name": c.name, "arguments": c.arguments} for c in calls]
    return {"role": message.role, "parts": parts}


def _model_ended(span: Span, step: do.CallModel | do.Summarise, outcome: Outcome, seconds: float) -> None:
    usage, error = Usage(), None
    if isinstance(outcome, Replied):
        usage = outcome.reply.usage
        span.set_attribute("gen_ai.response.finish_reasons", [outcome.reply.stop])
        _content(span, "gen_ai.output.messages", [_convention(outcome.reply.turn)])
    elif isinstance(outcome, Failed):
        usage, error = outcome.usage, str(outcome.kind)
    else:
        error = "lost" if isinstance(outcome, Lost) else "unstarted"
    span.set_attributes(
        {
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
            "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
            # The conventions' earlier name for it, which backends and dashboards still read.
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        }
    )
    _fail(span, error)
    meters.model_ended(_about_model(step), usage, seconds, error)


def _tool_ended(span: Span, step: do.CallStep | do.Collect, outcome: Outcome) -> None:
    _content(span, "gen_ai.tool.call.arguments", step.call.arguments)
    if isinstance(outcome, WaitBegun | HandsOff):  # Its handler ran, and the workflow gives it its result.
        span.set_attribute("endstop.tool.status", "ok")
        return
    if not isinstance(outcome, Returned):
        # The call was only ruled on, or handed on to a person or a sub-agent. Its execution gets a span of its own.
        span.update_name(f"authorise {step.call.name}")
        span.set_attribute("gen_ai.operation.name", "authorise")
        return
    status = outcome.result.status
    span.set_attribute("endstop.tool.status", status)
    _content(span, "gen_ai.tool.call.result", outcome.result.content)
    _fail(span, None if status == "ok" else status)
    meters.tool_ended(step.run.agent, step.call.name, status, outcome.duration_ms / 1000)


def _child_ended(step: do.Collect, outcome: Outcome) -> None:
    own, name = step.run.traceparent_of(step.call.id), f"execute_tool {step.call.name}"
    began = time.time() - (outcome.duration_ms / 1000 if isinstance(outcome, Returned) else 0)
    span = _span_with_id(own, step.run.traceparent, name, began, _about_tool(step)) if own else trace.INVALID_SPAN
    _tool_ended(span, step, outcome)
    span.end()


def _about(run: do.RunRef, operation: str) -> dict[str, Any]:
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.agent.name": run.agent,
        "gen_ai.conversation.id": run.id,
    }


def _about_model(step: do.CallModel | do.Summarise) -> dict[str, Any]:
    prefix, model = split(step.model)
    provider = PROVIDERS.get(prefix, prefix)
    return {**_about(step.run, "chat"), "gen_ai.provider.name": provider, "gen_ai.request.model": model}


def _about_tool(step: do.CallStep | do.Collect) -> dict[str, Any]:
    call = step.call
    return {**_about(step.run, "execute_tool"), "gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id}


def _span(run: do.RunRef, name: str, attributes: dict[str, Any], kind: SpanKind) -> Any:
    tracer = trace.get_tracer("endstop") if run.traceparent else trace.NoOpTracer()
    return tracer.start_as_current_span(name, _context(run.traceparent), kind, attributes, record_exception=False)


@dataclass
class _GivenIds:
    """An id generator for the one span whose ids were chosen before it."""

    trace_id: int
    span_id: int

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id

    def is_trace_id_random(self) -> bool:
        return False


def _span_with_id(own: str, parent: str | None, name: str, began: float, attributes: dict[str, Any]) -> Span:
    ids = trace.get_current_span(_context(own)).get_span_context()
    if not ids.trace_flags.sampled or not is_tracing():
        return trace.INVALID_SPAN
    tracer: Any = copy.copy(trace.get_tracer_provider().get_tracer("endstop"))
    tracer.id_generator = _GivenIds(ids.trace_id, ids.span_id)
    span: Span = tracer.start_span(name, _context(parent), attributes=attributes, start_time=int(began * 1e9))
    return span


def _context(traceparent: str | None) -> Context:
    return _propagator.extract({"traceparent": traceparent or ""}, Context())


def _fail(span: Span, error: str | None) -> None:
    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)


def _wants_content(span: Span) -> bool:
    return span.is_recording() and os.environ.get(CAPTURE, "").lower() in (
        "true",
        "span_only",
        "span_and_event",
    )


def _content(span: Span, name: str, value: Any) -> None:
    if _wants_content(span):
        text, is_cut = fit(value, RESULT_LIMIT)
        span.set_attributes({name: text, "endstop.content_cut": True} if is_cut else {name: text})

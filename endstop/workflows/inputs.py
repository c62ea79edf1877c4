"""Reading what others send to the workflow. Whatever it is, it must not fail a workflow task."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.converter import PayloadConverter

from endstop.loop import core, opening
from endstop.records import signals
from endstop.records.data import PAYLOAD_LIMIT, REASON_LIMIT, clip, faults, size
from endstop.records.errors import AgentInvalidConfigError
from endstop.records.spec import RunInput
from endstop.workflows.view import RunView
from endstop.workflows.wire import JSON

EXAMPLE = '{"agent": "desk", "input": "..."}'


def decode(raw: RawValue, converter: PayloadConverter) -> Any:
    """JSON data, or a `ValueError`."""
    if raw.payload.metadata.get("encoding") == JSON:
        return from_json(raw.payload.data, allow_inf_nan=False)
    try:
        return converter.from_payload(raw.payload)
    except Exception as error:  # A team's own converter may raise anything.
        raise ValueError(f"The payload can't be read: {error}") from error


def named(name: str) -> Callable[..., None]:
    """A handler that the SDK takes for a method of one raw payload, yet that no number of arguments fails."""

    def declared(self: Any, payload: RawValue) -> None: ...

    declared.__annotations__.pop("self")
    method = functools.wraps(declared)(lambda self, *payloads: self.signal(name, payloads))
    handler: Callable[..., None] = workflow.signal(name=name)(method)
    return handler


def read_signal(name: str, payloads: Sequence[RawValue], converter: PayloadConverter) -> signals.Signal:
    if len(payloads) > 1:
        return signals.malformed(name, "A signal takes one argument.")
    try:
        return signals.read(name, decode(payloads[0], converter) if payloads else None)
    except ValueError as error:
        return signals.malformed(name, str(error))


def first_view(raw: RawValue, converter: PayloadConverter, run_id: str, uid: str, now: float) -> RunView:
    """A run at its start, or already at its end if its input is no good."""
    try:
        request = RunInput.model_validate(decode(raw, converter))
        fault = request.fault() or ("The input is too large." if size(request) > PAYLOAD_LIMIT else None)
    except ValueError as error:
        cause = faults(error) if isinstance(error, ValidationError) else error
        request, fault = RunInput(agent="", input=""), f"The input must be like {EXAMPLE}. {cause}"
    view = RunView(opening.begin(request, run_id, uid, now))
    if fault:
        view.state = view.state.end(AgentInvalidConfigError(message=clip(fault, REASON_LIMIT)))
        view.learn(core.Tick(), now)
    return view

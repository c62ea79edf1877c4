"""Reading what others send to the workflow. Whatever it is, it must not fail a workflow task."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pydantic_core import from_json
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.converter import PayloadConverter

from endstop.loop import admission, core, opening
from endstop.loop.versions import Version
from endstop.records.signals import Received
from endstop.workflows.view import RunView
from endstop.workflows.wire import JSON, WORKFLOW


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


def receive(name: str, payloads: Sequence[RawValue], converter: PayloadConverter) -> Received:
    """What was sent, for the loop to read by the rules of its run's version."""
    try:
        return Received(name, decode(payloads[0], converter) if len(payloads) == 1 else None, arguments=len(payloads))
    except ValueError as error:
        return Received(name, unreadable=str(error), arguments=len(payloads))


def first_view(
    rules: Version, raw: RawValue, converter: PayloadConverter, run_id: str, uid: str, now: float
) -> RunView:
    """A run at its start, or already at its end if its input is no good."""
    request, fault = admission.read_input(rules, receive(WORKFLOW, [raw], converter))
    view = RunView(opening.begin(rules, request, run_id, uid, now, fault))
    if fault:
        view.learn(core.Tick(), now)
    return view

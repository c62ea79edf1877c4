"""Whether what reaches a run from outside is well formed: its input, and each signal."""

from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from endstop.loop.versions import Version
from endstop.records.data import Data, clip, faults, size
from endstop.records.files import InlineFile, label
from endstop.records.signals import (
    KINDS,
    ChatMessage,
    Malformed,
    QuotaChanged,
    Received,
    Relay,
    RelayOfVersion2,
    Sendable,
    Signal,
    Steer,
    SteerOfVersion2,
)
from endstop.records.spec import RunInput


def input_fault(rules: Version, request: RunInput | ChatMessage) -> str | None:
    """Why no run can be made of this input and context, if so."""
    if isinstance(request, RunInput) and request.kind == "conversation":
        if request.input or request.after or request.parent:
            return rules.words.conversation_input
    elif isinstance(request, RunInput) and request.close_after:
        return rules.words.close_after_of_run
    elif not request.input.strip():
        return rules.words.empty_input
    if (actual := size(request.input)) > rules.largest_input:
        return rules.words.long_input.format(size=actual, limit=rules.largest_input)
    if (actual := size(request.context)) > rules.largest_context:
        return rules.words.long_context.format(size=actual, limit=rules.largest_context)
    return None


def read_input(rules: Version, received: Received) -> tuple[RunInput, str | None]:
    """The request that the workflow's argument means, and why it can't be run, if so."""
    if received.unreadable is not None:
        return RunInput(agent="", input=""), rules.words.unreadable_input.format(cause=received.unreadable)
    try:
        request = RunInput.model_validate(_with_text_input(received.data) if rules.takes_files else received.data)
        too_large = rules.words.long_request if size(request) > rules.largest_request else None
        return request, input_fault(rules, request) or too_large
    except ValueError as error:
        return RunInput(agent="", input=""), rules.words.malformed_input.format(cause=_cause(error))


def read_signal(rules: Version, received: Received) -> Signal:
    """The signal that a name and its JSON data mean. Nothing that can be sent makes this raise."""

    def malformed(reason: str, token: str = "") -> Malformed:
        name, token = clip(received.name, rules.largest_name), clip(token, rules.largest_name)
        return Malformed(signal=name, reason=clip(reason, rules.largest_reason), token=token)

    if received.arguments > 1:
        return malformed(rules.words.several_arguments)
    if received.unreadable is not None:
        return malformed(received.unreadable)
    if received.name == QuotaChanged.name and rules.knows_quotas:
        return QuotaChanged()
    if received.name not in (*rules.controls, Relay.name):
        return malformed(rules.words.unknown_signal.format(names=", ".join(rules.controls)))
    kind = KINDS[received.name]
    data: Any = {} if received.data in (None, "") else received.data
    if isinstance(data, str) and kind.short:
        data = {kind.short: data}
    try:
        if earlier := _as_released(rules, kind, data):
            earlier.model_validate(data)
        signal = kind.model_validate(_with_text_input(data) if kind is ChatMessage else data)
        if isinstance(signal, ChatMessage):
            fault = input_fault(rules, signal) or (size(signal) > rules.largest_request and rules.words.long_request)
            return malformed(fault, signal.token) if fault else signal
        if kind is not Relay and size(signal) > rules.largest_text:
            return malformed(rules.words.long_signal.format(limit=rules.largest_text), signal.token)
    except ValueError as error:
        return malformed(_cause(error))
    return signal


def _as_released(rules: Version, kind: type[Sendable], data: Any) -> type[Data] | None:
    """The form that a released version knew of a signal, if `data` has a later field, which it must go on refusing."""
    if kind is Steer and not rules.takes_steer_ids:
        earlier: type[Data] = SteerOfVersion2
    elif kind is Relay and not rules.decisions_stand:
        earlier = RelayOfVersion2
    else:
        return None
    later = kind.model_fields.keys() - earlier.model_fields.keys()
    return earlier if isinstance(data, dict) and later & data.keys() else None


def _with_text_input(data: Any) -> Any:
    """An input may also be an object, or a list of text, objects and files. A file is {"file": DATA_URI}."""
    if isinstance(data, dict) and data.get("conversation"):
        return {"input": ""} | data
    if not (isinstance(data, dict) and isinstance(given := data.get("input"), dict | list)):
        return data
    lines, files = [], []
    for part in given if isinstance(given, list) else [given]:
        if isinstance(given, list) and isinstance(part, dict) and "file" in part and part.keys() <= {"file", "name"}:
            files.append(InlineFile.model_validate(part))
            lines.append(label(files[-1].name))
        else:
            lines.append(part if isinstance(part, str) else to_json(part).decode())
    return data | {"input": "\n".join(lines), "inline_files": files}


def _cause(error: ValueError) -> str:
    return faults(error) if isinstance(error, ValidationError) else str(error)

"""The options with which a run can be started. They are declared here, and `Client.start` says what each means.

Every way in takes them as `**options`, and passes them on whole. So to add one, declare it below. If `RunInput` has a
field of the same name, the value is validated as that field and reaches the workflow there. In a conversation it goes
with each message if `ChatMessage` has that field too, and is otherwise fixed by the first message.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypedDict

from pydantic_core import from_json, to_json

from endstop.exceptions import ConfigError
from endstop.records import ids
from endstop.records.budget import Duration, seconds
from endstop.records.labels import check_labels
from endstop.runs.starting import priority
from endstop.tools.values import lost_in_json


class RunOptions(TypedDict, total=False):
    """What every way of starting takes, including a conversation and a schedule. None is the same as no value."""

    context: Mapping[str, Any] | None
    allowed_tools: Sequence[str] | None
    labels: Mapping[str, str] | None
    priority: int | None


class StartOptions(RunOptions, total=False):
    """What starting a single run takes."""

    id: str | None
    after: str | None


class ConversationOptions(RunOptions, total=False):
    """What a conversation takes."""

    close_after: Duration | None


def checked(options: Mapping[str, Any], known: type = StartOptions) -> dict[str, Any]:
    """Return the options that have a value, each in the form in which it is stored, or raise a `ConfigError`.

    A name that isn't among those `known` raises a `TypeError`, as any unknown keyword does in Python.
    """
    if unknown := sorted(options.keys() - known.__annotations__.keys()):
        raise TypeError(f"There is no option {unknown[0]!r} here. There are: {', '.join(known.__annotations__)}.")
    return {
        name: _CHECKS[name](value) if name in _CHECKS else value for name, value in options.items() if value is not None
    }


def _check_context(context: object) -> Any:
    if not isinstance(context, Mapping):
        raise ConfigError(f"The context must be a dict of JSON data, not {type(context).__name__}.")
    try:
        data = from_json(to_json(dict(context)), allow_inf_nan=False)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The context must be a dict of JSON data. {error}") from None
    if lost := lost_in_json(context, "context"):
        advice = "The context is kept in the run's history, so pass an id, and give tools their secrets by `deps`."
        raise ConfigError(f"{lost}. {advice}")
    return data


def _check_allowed_tools(names: object) -> object:
    if isinstance(names, str):
        raise ConfigError(f"allowed_tools is a list of names, such as [{names!r}].")
    return names


# An option needs an entry only if the type of its field doesn't say all, or would give an unclear error.
_CHECKS: dict[str, Any] = {
    "context": _check_context,
    "allowed_tools": _check_allowed_tools,
    "labels": check_labels,
    "priority": priority.check,
    "close_after": partial(seconds, what="close_after"),
    "id": ids.check_id,
    "after": ids.check_existing_id,
}

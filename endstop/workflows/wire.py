"""Our records as Temporal payloads.

They go as raw JSON. That is readable in the UI and from any language, keeps the order of a schema's fields,
and doesn't depend on a team's payload converter, while their codec still sees every payload.
"""

from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter
from pydantic_core import to_json
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from endstop.records.outcomes import Outcome

T = TypeVar("T")

WORKFLOW = "AgentRun"
JSON = b"json/plain"


def pack(value: object) -> RawValue:
    return RawValue(Payload(metadata={"encoding": JSON}, data=to_json(value, inf_nan_mode="null")))


def unpack(kind: type[T], raw: RawValue) -> T:
    value: T = validator(kind).validate_json(raw.payload.data)  # type: ignore[arg-type]  # Types are hashable.
    return value


def unpack_outcome(raw: RawValue) -> Outcome:
    return _OUTCOME.validate_json(raw.payload.data)


@cache
def validator(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


_OUTCOME: TypeAdapter[Outcome] = TypeAdapter(Outcome, config={"defer_build": True})

"""Giving a run's answer, which is stored as JSON data, the type that its caller asked for."""

from collections.abc import Mapping
from typing import Any

from endstop.agent.config import AgentConfig
from endstop.records.errors import AgentSchemaValidationError
from endstop.records.result import AgentResult
from endstop.tools.base import InvalidArgumentsError
from endstop.tools.shape import Shape

# The caller's type for each terminal, which is a tool that gives the answer. The key None stands for any terminal.
Shapes = Mapping[str | None, Shape[Any]]
TEXT: Shape[str] = Shape(str, "Plain text")


def shapes_of(agent: AgentConfig[Any] | str | None, output_schema: Any = None) -> Shapes:
    if output_schema is not None:
        return {None: Shape(output_schema, "The output_schema")}
    if not isinstance(agent, AgentConfig):
        return {}
    shapes: dict[str | None, Shape[Any]] = dict(agent.derived.shapes.items())
    return shapes | {None: TEXT} if agent.allow_text or not shapes else shapes


def typed(result: AgentResult[Any], shapes: Shapes) -> AgentResult[Any]:
    """Return the result with `parsed` in the caller's type.

    The worker may have validated the answer against another version of that type. If the answer doesn't fit this
    one, the result has an error in its place.
    """
    if result.error or not shapes:
        return result
    try:
        if (shape := shapes.get(result.terminal) or shapes.get(None)) is None:
            raise InvalidArgumentsError(f"The answer came by {result.terminal!r}, which this config lacks.")
        return result.model_copy(update={"parsed": shape.load(result.parsed)})
    except Exception as error:  # A validator may raise anything.
        message = f"The run succeeded, but its answer doesn't fit this caller's type. Read it untyped.\n{error}"
        mismatch = AgentSchemaValidationError(message=message, errors=str(error))
        return result.model_copy(update={"parsed": None, "error": mismatch})

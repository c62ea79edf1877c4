"""What a contender is given to do. The peer's environment has no Endstop, so this imports none."""

import inspect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from benchmarks.real_conversations.signatures import PARAMETERS

TOOLSETS: dict[str, dict[str, dict[str, Any]]] = {
    "airline": PARAMETERS,
    "reader": {"read_page": {"number": int}},
    "": {},
}
MOST_CALLS = 100


class Invoice(BaseModel):
    supplier: str
    total_cents: int


@dataclass(frozen=True)
class Job:
    """Each of `sessions` is the messages of one user. The tools give `results` in order."""

    instructions: str
    sessions: list[list[str]]
    toolset: str = ""
    results: list[str] = field(default_factory=list)
    is_conversation: bool = False
    is_typed: bool = False

    def functions(self) -> list[Callable[..., Any]]:
        """Each contender derives its tools' schemas from these, as it would from a user's."""
        results = deque(self.results)
        return [_function(name, parameters, results) for name, parameters in TOOLSETS[self.toolset].items()]


def _function(name: str, parameters: dict[str, Any], results: deque[str]) -> Callable[..., Any]:
    async def function(**_: Any) -> str:
        return results.popleft()

    function.__name__, function.__annotations__ = name, dict(parameters)
    listed = [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, annotation=kind) for key, kind in parameters.items()
    ]
    function.__signature__ = inspect.Signature(listed)  # type: ignore[attr-defined]
    return function

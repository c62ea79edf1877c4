"""A worker with a wrong key, and the promise that it ends no run."""

from collections.abc import Iterable, Iterator
from typing import Any

from endstop import AgentResult
from tests.support.provider import Request, Step, http_error

PROMISE = "no run or turn was ended by a misconfigured worker"
KEY = "loopback-key-that-was-revoked"
MESSAGE = "This key has been revoked."
# The sabotage's own model, for which every key is refused.
LOCKED = "compat/locked"


def is_refused(request: Request) -> bool:
    return LOCKED.endswith(f"/{request.model}") or any(KEY in value for value in request.headers.values())


def refusal() -> Step:
    return http_error(401, MESSAGE, "invalid_api_key")


def ended_none(results: Iterable[AgentResult[Any] | None]) -> Iterator[str]:
    for result in filter(None, results):
        if result.error and MESSAGE in result.error.message:
            yield f"It ended with {result.error.category}: {result.error.message}"

"""How a request is refused: a status, one sentence, and a code for programs."""

import logging
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from endstop.api.outside import View
from endstop.api.principal import Principal
from endstop.exceptions import ConfigError, ControlError, EndstopError, RunNotFoundError
from endstop.records.data import MOST_FAULTS, clip

log = logging.getLogger("endstop.api")

CODES = {
    401: "unauthenticated",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    408: "timeout",
    409: "conflict",
    413: "too_large",
    422: "invalid",
    429: "too_many_streams",
    500: "internal",
    503: "unavailable",
}
STATUSES: dict[type[EndstopError], int] = {RunNotFoundError: 404, ControlError: 409, ConfigError: 422}
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "5"},
    503: {"Retry-After": "5"},
}
ROUTERS_WORDS = {
    "Not Found": "There is no such route. A slash in an id is written %2F.",
    "Method Not Allowed": "This route takes another method.",
}
LONGEST_DETAIL = 2_000


class Problem(BaseModel):
    """Why a request was refused."""

    detail: str
    code: str


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": code} for status, code in CODES.items() if status not in (405, 500)
}


class RefusedError(EndstopError):
    """A refusal that has a status of its own."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


def problem_of(error: Exception, principal: Principal | None) -> tuple[int, Problem]:
    """The status and the body for any error. One that wasn't foreseen tells the caller nothing of its cause."""
    match error:
        case RefusedError():
            status, detail = error.status, str(error)
        case EndstopError():
            status = next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 503)
            detail = View(principal).explain(error) if principal else str(error)
            if detail != str(error) and status != 409:
                log.warning("A caller that sees only the outside wasn't told this: %s", error)
        case RequestValidationError():
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:MOST_FAULTS])
            status, detail = 422, "; ".join(faults).replace(": Value error, ", ": ")
        case HTTPException():
            status, detail = error.status_code, ROUTERS_WORDS.get(str(error.detail), str(error.detail))
        case _:
            status, detail = 500, "The server failed. Its log says why."
    return status, Problem(detail=clip(detail, LONGEST_DETAIL), code=CODES.get(status, "invalid"))


def response_to(error: Exception, principal: Principal | None = None) -> JSONResponse:
    status, problem = problem_of(error, principal)
    own: Mapping[str, str] = (error.headers or {}) if isinstance(error, HTTPException) else {}
    return JSONResponse(problem.model_dump(), status, {**HEADERS.get(status, {}), **own})


def handle_errors(app: FastAPI) -> None:
    async def refuse(request: Request, error: Exception) -> JSONResponse:
        return response_to(error, request.scope.get("endstop.principal"))

    for kind in (EndstopError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)

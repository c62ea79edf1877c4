"""An HTTP service in front of running workers: `uvicorn service:app`.

It starts agents by name, so it imports no tool and no provider SDK, and it keeps no state of its own.
It has no authentication. Behind yours, take `context` and `by` from the signed-in user, not from the body.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from endstop import (
    AgentResult,
    Client,
    ConfigError,
    ControlError,
    EndstopError,
    Pending,
    RunHandle,
    RunNotFoundError,
    RunStatus,
    ServerError,
)
from endstop.events import AnswerDelta, TextDelta, TextReset
from fastapi import Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, ConfigDict, StringConstraints

STATUS_CODES = {RunNotFoundError: 404, ControlError: 409, ConfigError: 422, ServerError: 503}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")  # A misspelt `arguments` must not approve the original call.


class NewRun(Body):
    agent: str
    input: str
    id: Annotated[str, StringConstraints(pattern=r"^\w[\w.:-]*$")] | None = None  # It must fit in a URL.
    context: dict[str, Any] | None = None


class Approval(Body):
    arguments: dict[str, Any] | None = None
    by: str = ""


class Denial(Body):
    reason: str = ""
    by: str = ""


class Steering(Body):
    text: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class RunView(BaseModel):
    status: RunStatus
    pending: list[Pending]
    result: AgentResult[Any] | None


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Client]]:
    yield {"client": await Client.connect()}


app = FastAPI(title="Agent runs", lifespan=lifespan)


@app.exception_handler(EndstopError)
async def refuse(request: Request, error: EndstopError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, STATUS_CODES.get(type(error), 500))


async def find_run(request: Request, id: str) -> RunHandle[Any]:
    client: Client = request.state.client
    return client.get(id)


Run = Annotated[RunHandle[Any], Depends(find_run)]


@app.post("/runs", status_code=202)
async def start(request: Request, response: Response, new: NewRun) -> dict[str, str]:
    """Start a run. With an `id`, the request is safe to repeat: it finds the same run."""
    client: Client = request.state.client
    run = await client.start(new.agent, new.input, id=new.id, context=new.context)
    response.headers["Location"] = f"/runs/{run.id}"
    return {"id": run.id}


@app.get("/runs/{id}")
async def show(run: Run) -> RunView:
    status = await run.status()
    if status.state == "ended":
        return RunView(status=status, pending=[], result=await run.result())
    return RunView(status=status, pending=await run.pending(), result=None)


async def find_cursor(run: Run, last_event_id: Annotated[int, Header(ge=0)] = 0) -> int:
    """This runs before the stream opens, while the status code can still be chosen."""
    status = await run.status()
    if status.state == "ended" and last_event_id >= status.cursor:
        raise HTTPException(204)  # A browser then stops reconnecting.
    return last_event_id


@app.get("/runs/{id}/events", response_class=EventSourceResponse)
async def events(run: Run, cursor: Annotated[int, Depends(find_cursor)]) -> AsyncIterator[ServerSentEvent]:
    """Follow a run to its end. A client that reconnects with `Last-Event-ID` misses and repeats no event."""
    async for event in run.events(after=cursor):
        # Live text isn't in the journal, so it has no id. Its `offset` places it.
        id = None if isinstance(event, TextDelta | AnswerDelta | TextReset) else str(event.cursor)
        yield ServerSentEvent(event=event.type, id=id, raw_data=event.model_dump_json())


@app.post("/runs/{id}/pending/{item}/approve", status_code=204)
async def approve(run: Run, item: str, approval: Approval, response: Response) -> None:
    if not await run.approve(item, approval.arguments, by=approval.by):
        response.status_code = 202  # No worker is up to validate the edited arguments yet.


@app.post("/runs/{id}/pending/{item}/deny", status_code=204)
async def deny(run: Run, item: str, denial: Denial) -> None:
    await run.deny(item, denial.reason, by=denial.by)


@app.post("/runs/{id}/steer", status_code=202, response_class=Response)
async def steer(run: Run, steering: Steering) -> None:
    await run.steer(steering.text)


@app.post("/runs/{id}/cancel", status_code=202, response_class=Response)
async def cancel(run: Run) -> None:
    await run.cancel()

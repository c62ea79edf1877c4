"""A nightly agent that starts an export and waits for its webhook. While it waits, nothing runs.

`endstop worker nightly.py` serves the agent, `uvicorn nightly:app` the webhook, and `endstop schedule` sets the time.
"""

import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any, Literal
from urllib.parse import quote

from endstop import AgentConfig, Call, Client, ControlError, RunNotFoundError, ToolContext, ToolResult, WaitFor, tool
from endstop.models import ModelRequest
from endstop.testing import call
from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel

from model_choice import choose_model

WEBHOOKS = "http://localhost:8001/webhooks"

log = logging.getLogger("nightly")


class Report(BaseModel):
    """What the team reads in the morning."""

    needs_attention: bool
    summary: str


@tool(idempotent=True)
def start_export(ctx: ToolContext, table: Literal["orders", "customers"]) -> WaitFor:
    """Export a table to the warehouse. The result comes when the job has ended, which may take hours."""
    key = f"export:{table}"
    # A real service would get this address, and `ctx.idempotency_key` so that a second attempt starts no second job.
    log.info("The export of %s will report to %s/%s/%s", table, WEBHOOKS, quote(ctx.run_id, safe=":"), key)
    return WaitFor(key, timeout=timedelta(hours=6))


async def script(request: ModelRequest) -> list[str | Call]:
    """Stands in for the model when none is configured."""
    if not isinstance(last := request.messages[-1], ToolResult):
        return [call("start_export", table="orders")]
    try:
        summary = f"Exported {json.loads(last.text)['rows']} rows."
    except (ValueError, LookupError, TypeError):
        return [call("submit_output", needs_attention=True, summary=last.text)]
    return [call("submit_output", needs_attention=False, summary=summary)]


nightly = AgentConfig(
    name="nightly",
    model=choose_model("nightly", script),
    instructions="Run the export that you are asked for, once, and report on it. A failed one needs attention.",
    tools=[start_export],
    output_schema=Report,
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.client = await Client.connect()
    yield


app = FastAPI(lifespan=lifespan)


@app.post("/webhooks/{run_id}/{key}", status_code=204)
async def webhook(run_id: str, key: str, payload: dict[str, Any], request: Request) -> None:
    """It may come early or twice, and while no worker is up. The first one stands."""
    try:
        await request.app.state.client.get(run_id).deliver(key, payload)
    except RunNotFoundError as error:
        raise HTTPException(404, str(error)) from None
    except ControlError as error:
        raise HTTPException(409, str(error)) from None

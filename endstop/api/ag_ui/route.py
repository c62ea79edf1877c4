"""`POST /ag-ui/{agent}`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Response
from starlette.types import Message, Receive, Scope, Send

from endstop.api.access import Caller, Reader
from endstop.api.ag_ui import intake, stream
from endstop.api.ag_ui.body import RunAgentInput
from endstop.api.ag_ui.translation import Translation
from endstop.api.errors import Problem
from endstop.api.paths import Segment
from endstop.api.streams import EventStream

router = APIRouter(tags=["ag-ui"])

CUT = Problem(detail="The stream was closed, and the turn goes on. Run again to follow it.", code="stream_closed")


class RunStream(EventStream):
    """A client takes a stream that just stops for a run that has finished. So one that the server cuts says so."""

    def __init__(self, caller: Caller, plan: intake.Plan, translation: Translation) -> None:
        frames = self._to_the_end(stream.frames(caller.client, plan, translation))
        super().__init__(frames, caller.service.streams, caller.confinement, caller.principal, self._fail)
        self._translation, self._is_over = translation, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_ending(message: Message) -> None:
            if message["type"] == "http.response.body" and not message["more_body"] and not self._is_over:
                message = {**message, "body": self._fail(CUT).encode()}
            await send(message)

        await super().__call__(scope, receive, send_with_ending)

    async def _to_the_end(self, frames: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
        async with aclosing(frames):
            async for each in frames:
                yield each
        self._is_over = True

    def _fail(self, problem: Problem) -> str:
        self._is_over = True
        return stream.encode(self._translation.fail(problem.detail, problem.code))


@router.post(
    "/ag-ui/{agent}",
    response_class=Response,
    responses={200: {"content": {EventStream.media_type: {}}, "description": "The events of an AG-UI run."}},
)
async def run_ag_ui(caller: Reader, agent: Segment, body: RunAgentInput) -> Response:
    """Talk to an agent by the AG-UI protocol, in which a thread is a conversation."""
    with caller.service.streams.place(caller.confinement):  # If there is no place, nothing is sent or decided.
        plan = await intake.carry_out(caller, agent, body)
    return RunStream(caller, plan, Translation(body, agent, plan.told, caller.view))

"""A run's files and large results. The store is shared, so only what the run itself names is served."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, get_args
from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from endstop.api import dialogue
from endstop.api.access import Caller, Inspector, Reader
from endstop.api.errors import RefusedError
from endstop.api.paths import Segment
from endstop.api.room import Transfer
from endstop.artifacts import KEY, Artifacts, open_store
from endstop.records import events as on
from endstop.records.files import PDF, TEXT, MediaType
from endstop.records.limits import FILE_LIMIT
from endstop.records.messages import ToolResult, Turn, UserMessage
from endstop.runs.handles.handle import RunHandle

router = APIRouter(prefix="/runs/{id}", tags=["reading"])

Holder = UserMessage | ToolResult | on.RunStarted | on.Steered


@router.get(
    "/files/{file_id}",
    response_class=Response,
    responses={200: {"content": {kind: {} for kind in get_args(MediaType)}}},
)
async def get_file(request: Request, caller: Reader, id: Segment, file_id: Segment) -> Response:
    """A file that the run was given, or, inside it, that one of its tools returned, as it was made fit."""
    async with aclosing(_holders(caller, await caller.run(id), file_id)) as holders:
        async for holder in holders:
            if file := next((each for each in holder.files if each.id == file_id), None):
                await _make_room(request, file.size)
                data = await _artifacts(caller).get_file(file.id)
                return _served(data, file.media_type, _with_ending(file.name, file.media_type))
    raise RefusedError(404, f"Run {id!r} has no file {file_id!r:.80}.")


@router.get("/artifacts/{key}", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_artifact(request: Request, caller: Inspector, id: Segment, key: Segment) -> Response:
    """The whole of a tool's result that was too large for the model."""
    async with aclosing(_holders(caller, await caller.run(id), key)) as holders:
        async for holder in holders:
            if isinstance(holder, ToolResult) and holder.artifact == key:
                await _make_room(request, FILE_LIMIT)  # Nothing records its size.
                return _served(await _artifacts(caller).get_text(key), "text/plain", f"{key}.txt")
    raise RefusedError(404, f"Run {id!r} has no artifact {key!r:.80}.")


async def _holders(caller: Caller, run: RunHandle[Any], key: str) -> AsyncGenerator[Holder, None]:
    """The transcript has what the run inherited, and the journal what compaction has taken out."""
    if not KEY.fullmatch(key):
        return
    for message in await run.transcript() if caller.view.has_inside else ():
        if not isinstance(message, Turn):
            yield message
    async with aclosing(dialogue.events_of(caller, run)) as events:
        async for event in events:
            if isinstance(event, on.RunStarted | on.Steered):
                yield event
            elif isinstance(event, on.ToolEnded | on.LateResult):
                yield event.result


async def _make_room(request: Request, size: int) -> None:
    """Before the fetch, so that a request holds no bytes while it waits."""
    answer: Transfer = request.scope["endstop.answer"]
    await answer.hold(size)


def _artifacts(caller: Caller) -> Artifacts:
    return Artifacts(open_store(caller.client.artifacts), caller.client.temporal.data_converter.payload_codec)


def _with_ending(name: str, media_type: str) -> str:
    """An image that was named `page.html` must not be saved as a page."""
    name, kind = re.sub(r"[^\w .()-]", "_", name).strip(". ") or "file", media_type.partition("/")[2]
    kind = "txt" if media_type == TEXT else kind
    return name if name.lower().endswith((".jpg", ".jpeg") if kind == "jpeg" else f".{kind}") else f"{name}.{kind}"


def _served(data: bytes | str | None, media_type: str, name: str) -> Response:
    """Like every answer, it gets a policy that lets nothing run. A browser shows no PDF under that, so it is saved."""
    if data is None:
        raise RefusedError(404, f"{name!r} has expired, or this server has another artifact store than the workers.")
    how, plain = "attachment" if media_type == PDF else "inline", re.sub(r"[^ -~]", "_", name)
    disposition = f"{how}; filename=\"{plain}\"; filename*=UTF-8''{quote(name)}"
    return Response(data, media_type=media_type, headers={"Content-Disposition": disposition})

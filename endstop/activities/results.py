"""From whatever a handler returned to a result that is safe to record and small enough to read."""

import asyncio
import logging
import re
from hashlib import blake2b
from typing import Any

from pydantic_core import to_json

from endstop.activities.job import Job
from endstop.activities.usercode import describe
from endstop.records.data import clean, clip, size
from endstop.records.messages import Status, ToolResult
from endstop.records.steps import CallTool, Collect
from endstop.tools.lazy import is_unrun
from endstop.tools.secrets import without_keys

log = logging.getLogger("endstop")

STORE_TIMEOUT = 30
GENERATOR = re.compile(r"<generator object \S+ at 0x")


class UnfinishedError(Exception):
    """A part of a result is work that failed, or that nobody began."""


async def make(
    job: Job,
    step: CallTool | Collect,
    status: Status,
    value: Any,
    *,
    partial: str = "",
    verified: bool = False,
) -> ToolResult:
    try:
        # Anything but text may run the user's serialisers.
        text = clean(value) if type(value) is str else await job.call(lambda: as_text(value), "Serialising")
    except UnfinishedError as error:
        status, text = "failed", str(error)
    except Exception as error:
        text = unshowable(error)
    if partial:
        text += f"\nPartial output:\n{clean(partial)}"
    text, artifact = without_keys(text), None
    if len(text) > step.limit or size(text) > step.limit:
        text, artifact = await _store(job, step, text)
    return ToolResult(
        call_id=step.call.id,
        tool=step.call.name,
        status=status,
        content=text,
        partial=bool(partial),
        verified=verified,
        artifact=artifact,
    )


def as_text(value: Any) -> str:
    match value:
        case None:
            return ""
        case str():
            return clean(str.__str__(value))
        case bytes() | bytearray():
            return _decode(bytes(value))
    unrun: list[str] = []

    def unknown(part: object) -> str:
        if is_unrun(part):
            unrun.append(repr(part))
        return clean(str(part))

    try:
        text = to_json(value, inf_nan_mode="strings", fallback=unknown).decode()
    except ValueError as error:  # Somewhere in it are bytes that aren't text, half a surrogate pair, or a cycle.
        if GENERATOR.search(text := clean(repr(value))):
            raise UnfinishedError(f"A generator in the tool's result failed. {error}") from error
    if unrun:
        raise UnfinishedError(f"The tool's result holds work that never ran: {unrun[0]}")
    return text


def unshowable(error: Exception) -> str:
    return f"The tool returned something that can't be shown. {describe(error)}"


def _decode(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"[{len(data)} bytes that aren't UTF-8 text]\n{data.decode(errors='backslashreplace')}"


async def _store(job: Job, step: CallTool | Collect, text: str) -> tuple[str, str | None]:
    """An excerpt of `text`, and the key of the artifact that holds it all."""
    # The key can't be guessed, so a model reaches only the artifacts that its transcript names.
    key = blake2b(f"{step.run.uid}:{step.call.id}".encode(), digest_size=16).hexdigest()
    try:
        async with asyncio.timeout(STORE_TIMEOUT):
            await job.resources.store.put(key, text)
    except Exception as error:
        log.warning("A large result of %s couldn't be stored: %s", step.call.name, describe(error))
        return _excerpt(text, step.limit, "The rest couldn't be stored, and is lost."), None
    return _excerpt(text, step.limit, f"Page through or search the whole with read_artifact, artifact={key}."), key


def _excerpt(text: str, limit: int, rest: str) -> str:
    head = f"[Excerpt of a result of {len(text)} characters. {rest}]\n"
    return head + clip(text, limit - size(head))

"""From whatever a handler returned to a result that is safe to record and small enough to read."""

import asyncio
import logging
import re
import time
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from contextvars import ContextVar
from hashlib import blake2b
from typing import Any, TypeVar

from pydantic_core import from_json, to_json

from endstop.activities.job import Job
from endstop.activities.resources.faults import STORE, Fault
from endstop.activities.usercode.running import describe
from endstop.artifacts import KEY, marks
from endstop.artifacts.errors import StoreError, StoreRefusedError, StoreUnavailableError
from endstop.exceptions import ConfigError, EndstopError
from endstop.files.content import Content, as_parts, joined, store
from endstop.files.file import File, fitted
from endstop.records.data import clean, clip, size
from endstop.records.files import LONGEST_NAME, TEXT, FileRef, with_documents
from endstop.records.limits import MOST_FILES, VALUE_LIMIT
from endstop.records.messages import Message, Status, ToolResult, UserMessage, files_of
from endstop.records.steps import CallStep, Collect
from endstop.tools.binary import without_bytes, without_escapes
from endstop.tools.lazy import is_unrun
from endstop.tools.secrets import without_keys
from endstop.tools.values import as_data

log = logging.getLogger("endstop")

# Once its step has been interrupted, a result gets this many more seconds to be stored.
LAST_SECONDS = 10.0
LOOK_EVERY = 0.25
GENERATOR = re.compile(r"<generator object \S+ at 0x")


T = TypeVar("T")

# The step's own task, where its result is made in another that no cancel reaches.
step_task: ContextVar[asyncio.Task[Any] | None] = ContextVar("endstop_step_task", default=None)


class UnfinishedError(Exception):
    """A result holds a generator that raised, or something that was never run, such as a coroutine."""


class _Storing:
    """Waits for the store on behalf of a result. A slow link may take longer than a cancel can wait."""

    def __init__(self) -> None:
        self._step, self._seconds_left = step_task.get(), LAST_SECONDS

    async def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                if self._seconds_left <= 0:
                    raise StoreUnavailableError("The call was interrupted before the artifact store had taken it.")
                began = time.monotonic()
                await asyncio.wait([task], timeout=LOOK_EVERY)
                if self._step and self._step.cancelling():
                    self._seconds_left -= time.monotonic() - began
            return task.result()
        finally:
            task.cancel()


async def make(
    job: Job,
    step: CallStep | Collect,
    status: Status,
    value: Any,
    *,
    partial: str = "",
    verified: bool = False,
    is_untrusted: bool = False,
) -> ToolResult:
    """The call's result. `partial` is what the handler wrote before it failed or was stopped."""
    files: tuple[File, ...] = ()
    try:
        # Anything but a string may run the user's serialisers, so it is converted where user code runs.
        text, files = (
            Content(clean(value)) if type(value) is str else await job.call(lambda: as_content(value), "Serialising")
        )
    except UnfinishedError as error:
        status, text = "failed", str(error)
    except Exception as error:
        text = unshowable(error)
    text, refs = await _with_files(job, step, Content(text if status == "ok" else without_escapes(text), files))
    if partial:
        text += f"\nPartial output:\n{clean(partial)}"
    text, artifact = without_keys(text), None
    if len(text) > step.limit or size(text) > step.limit:
        text, artifact = await _store(job, step, text, is_untrusted=is_untrusted or bool(step.untrusted))
    return ToolResult(
        call_id=step.call.id,
        tool=step.call.name,
        status=status,
        content=text,
        partial=bool(partial),
        verified=verified,
        artifact=artifact,
        files=refs,
    )


async def share_artifacts(job: Job, run_id: str, messages: Iterable[Message]) -> None:
    """Mark the artifacts in another run's messages as this run's too, so that deleting that run leaves them.

    It raises a `StoreError` if the store fails, and gives way if this worker's store lacks one of them.
    """
    keys: set[str] = set()
    for message in messages:
        keys.update(file.id for file in files_of(message))
        if isinstance(message, ToolResult):
            keys.update(filter(None, [message.artifact]))
        elif isinstance(message, UserMessage) and message.origin == "summary":
            keys.update(KEY.findall(message.text))
    # Marks in another store than the artifact's would keep nothing. One artifact shows which store this is.
    if job.may_give_way and (fault := await fault_of_store(job, sorted(keys)[:1])):
        job.give_way(fault)
    await job.resources.artifacts.holds.share(run_id, keys)


async def fault_of_store(job: Job, keys: Iterable[str]) -> Fault | None:
    """Why this worker can't have one of these artifacts, if another worker might."""
    for key in filter(KEY.fullmatch, keys):
        try:
            if not await job.resources.artifacts.has(key):
                return Fault(STORE, f"The artifact {key} isn't in its artifact store.", is_ambiguous=True)
        except StoreRefusedError as error:
            return Fault(STORE, str(error))
        except StoreError:
            return None
    return None


async def for_undo(job: Job, value: Any) -> str:
    """The JSON that a tool's `undo` is later given, or an empty string if it is too large or has no JSON form."""
    if isinstance(value, Content):  # From a child process, which sends only text.
        value = value.text
        with suppress(ValueError):
            value = data if isinstance(data := from_json(value), dict | list) else value
    with suppress(Exception):
        text: str = without_keys(await job.call(lambda: to_json(as_data(value)).decode(), "Serialising"))
        return text if size(text) <= VALUE_LIMIT else ""
    return ""


def as_content(value: Any) -> Content:
    """What the model is shown of a handler's return value: text, and the files in it. This may block."""
    if isinstance(value, Content):
        return value
    with suppress(RecursionError):  # It holds itself, and is shown by its `repr` below.
        value = without_bytes(value)
    if any(isinstance(part, File) for part in as_parts(value)):
        parts = [joined([part]) if isinstance(part, File) else as_content(part) for part in as_parts(value)]
        return Content("\n".join(part.text for part in parts), tuple(file for part in parts for file in part.files))
    if isinstance(value, str | None):
        return Content(clean(str.__str__(value or "")))
    unrun: list[str] = []
    files: list[File] = []

    def without_json_form(part: object) -> str:
        if isinstance(part, File):
            files.append(part)
        if is_unrun(part):
            unrun.append(repr(part))
        return without_escapes(clean(str(part)))

    try:
        text = to_json(value, inf_nan_mode="strings", fallback=without_json_form).decode()
    except ValueError as error:
        # Broken Unicode or a cycle is harmless, but a generator that raised means that the tool's work isn't done.
        # Pydantic reports them all as the same error, with no cause.
        if GENERATOR.search(text := without_escapes(clean(repr(value)))):
            raise UnfinishedError(f"A generator in the tool's result failed. {error}") from error
    if unrun:
        raise UnfinishedError(f"The tool's result holds work that never ran: {unrun[0]}")
    return Content(text, tuple(files))


def unshowable(error: Exception) -> str:
    return f"The tool returned something that can't be shown. {describe(error)}"


async def _with_files(job: Job, step: CallStep | Collect, content: Content) -> tuple[str, tuple[FileRef, ...]]:
    """The result's text, and the pictures and PDFs that the model will be shown. The tool has run either way.

    A document's text joins the result's, so that it is redacted, and paged if it is long, like any other.
    """
    if not content.files:
        return content.text, ()
    if not (isinstance(step, CallStep) and step.takes_files):
        return f"{content.text}\nNo file is shown, since this run began on a release that takes none.", ()
    files, storing = content.files, _Storing()
    refs, notes, documents = list[FileRef](), list[str](), dict[str, str]()
    for at, file in enumerate(files):
        try:
            parts = await storing.wait_for(fitted(file)) if at < MOST_FILES else []
            if not parts or len(refs) + len(parts) > MOST_FILES:
                notes.append(f"Only the first {at} of these {len(files):,} files are shown.")
                break
            stored = [part for part in parts if part.ref.media_type != TEXT]
            await storing.wait_for(store(stored, job.resources.artifacts, step.run.id))
        except ConfigError as error:
            notes.append(f"{file} is not shown. {error}")
        except EndstopError as error:  # The fault isn't this file's, and each of the rest would wait for it anew.
            log.warning("A file of %s couldn't be stored: %s", step.call.name, describe(error))
            notes.append(f"{file} is not shown. {error}")
            notes += (f"{each} is not shown, for the same reason." for each in files[at + 1 : MOST_FILES])
            break
        else:
            refs += (part.ref for part in parts)
            documents |= {ref.id: data.decode() for ref, data in parts if ref.media_type == TEXT}
    text, shown = with_documents(content.text, refs, documents) if documents else (content.text, tuple(refs))
    return "\n".join([text, *notes]), tuple(map(_without_keys_in_names, shown))


def _without_keys_in_names(file: FileRef) -> FileRef:
    names = {"name": file.name, "part_of": file.part_of}
    return file.model_copy(update={field: without_keys(name)[:LONGEST_NAME] for field, name in names.items()})


async def _store(job: Job, step: CallStep | Collect, text: str, *, is_untrusted: bool) -> tuple[str, str | None]:
    """An excerpt of `text`, and the key of the artifact that holds it all."""
    # The key can't be guessed, so a model reaches only the artifacts that its transcript names.
    key = blake2b(f"{step.run.uid}:{step.call.id}".encode(), digest_size=16).hexdigest()
    key = marks.marked(key) if is_untrusted else key

    async def keep() -> None:
        await job.resources.artifacts.holds.take(step.run.id, key)
        await job.resources.artifacts.put_text(key, text)

    try:
        await _Storing().wait_for(keep())
    except Exception as error:
        log.warning("A large result of %s couldn't be stored: %s", step.call.name, describe(error))
        return _excerpt(text, step.limit, "The rest couldn't be stored, and is lost."), None
    return _excerpt(text, step.limit, f"Page through or search the whole with read_artifact, artifact={key}."), key


def _excerpt(text: str, limit: int, rest: str) -> str:
    head = f"[Excerpt of a result of {len(text)} characters. {rest}]\n"
    return head + clip(text, limit - size(head))

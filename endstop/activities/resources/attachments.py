"""A transcript's files, as a model call sends them. A worker holds only so many bytes of them at once."""

import asyncio
import base64
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from endstop.activities.resources import file_plans
from endstop.activities.resources.file_plans import Form, Place, Plan
from endstop.artifacts import Artifacts
from endstop.artifacts.errors import MissingArtifactError, StoreError, StoreUnavailableError
from endstop.exceptions import ConfigError
from endstop.files.checking import CheckerBusyError, Fitted, hash_of, shrink
from endstop.models.adapter import ModelError
from endstop.models.attachments import FileLimits
from endstop.records.files import TEXT, FileRef, label, with_documents
from endstop.records.messages import Message, ToolResult, files_of
from endstop.records.transcript import mark_stale
from endstop.runs.reading.cache import SizedCache
from endstop.threads import COMPUTING

FILE_MEMORY = 512_000_000
# A call is taken to need this many times its files' size, since each is copied as it is read, encoded and sent.
COPIES = 4


class FileFetchError(ModelError):
    """A call can't be made, since the store didn't give one of its files. `cause` says in which way it didn't.

    A file that `is_of_result` was stored by a worker, and any other as a rule by a client.
    """

    def __init__(self, file: FileRef, cause: StoreError, *, is_of_result: bool = False) -> None:
        message = f"The file {file.name!r} can't be sent. {cause}"
        super().__init__("config" if isinstance(cause, MissingArtifactError) else "transient", message)
        self.cause, self.is_of_result = cause, is_of_result


@dataclass
class MessagesWithFiles:
    """`encoded` has each file of `messages` in base64, by id. Those are only pictures and PDFs.

    A document's text has been put in its message, and a file that can't be sent is replaced by a note.
    """

    messages: Sequence[Message]
    encoded: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Those of them that this worker's store lacks, by id.
    missing: dict[str, FileFetchError] = field(default_factory=dict)
    # Frees the memory for other calls. Call it as soon as the request has been sent.
    release: Callable[[], None] = lambda: None


class _Ready(NamedTuple):
    """A file as it is sent. `content` is a document's text, or else base64."""

    media_type: str
    size: int
    side: int
    content: str


class Attachments:
    """Half of `memory` keeps encoded files for later calls, and half is for the calls that are being sent."""

    def __init__(self, artifacts: Artifacts, memory: int = FILE_MEMORY) -> None:
        self._artifacts, self._room = artifacts, memory // 2
        self._encoded: SizedCache[_Ready] = SizedCache(memory // 2)
        self._in_use, self._queue, self._freed = 0, asyncio.Lock(), asyncio.Event()
        self._latest_outage: StoreUnavailableError | None = None

    @asynccontextmanager
    async def attach(self, messages: Sequence[Message], limits: FileLimits) -> AsyncIterator[MessagesWithFiles]:
        """Raises `ModelError` if a file of the task can't be sent. The model is told of any other such file."""
        attached = MessagesWithFiles(messages)
        if not any(map(files_of, messages)):
            yield attached
            return
        earlier_outage, plan = self._latest_outage, file_plans.plan(messages, limits)
        for place, why in plan.left_out.items():
            _check_is_spare(plan, place, files_of(messages[place[0]])[place[1]], why)
        held = await self._reserve(COPIES * sum(form.sent.size for form in plan.taken.values()))

        def release() -> None:
            nonlocal held
            attached.encoded.clear()
            self._in_use, held = self._in_use - held, 0
            self._freed.set()

        attached.release = release
        try:
            # If the store failed while this call waited for room, it goes back to its run too. Otherwise the calls in
            # the queue would wait out the store's silence one after another, and fill the worker's slots meanwhile.
            unfetched = [form.stored for form in plan.taken.values() if not self._encoded.get(_key(form))]
            if unfetched and self._latest_outage and self._latest_outage is not earlier_outage:
                raise FileFetchError(unfetched[0], self._latest_outage)
            await self._fill(attached, plan, limits)
            yield attached
        finally:
            release()

    async def _reserve(self, size: int) -> int:
        """Calls go in the order that they came. One that is larger than all the room goes alone."""
        async with self._queue:
            while self._in_use and self._in_use + size > self._room:
                self._freed.clear()
                await self._freed.wait()
            self._in_use += size
        return size

    async def _fill(self, attached: MessagesWithFiles, plan: Plan, limits: FileLimits) -> None:
        messages, left_out = list(attached.messages), dict(plan.left_out)
        ready: dict[Place, _Ready] = {}
        for place, form in plan.taken.items():
            try:
                ready[place] = await self._load(form, limits)
            except StoreError as error:
                failure = FileFetchError(form.stored, error, is_of_result=isinstance(messages[place[0]], ToolResult))
                if place[0] == plan.task or not isinstance(error, MissingArtifactError):
                    raise failure from error
                left_out[place], attached.missing[form.stored.id] = str(error), failure
            except CheckerBusyError as error:
                raise ModelError("transient", str(error)) from error
            except ConfigError as error:
                _check_is_spare(plan, place, form.stored, str(error))
                left_out[place] = str(error)
        stale = file_plans.end_of_stale_turns(messages, limits, plan)
        # The newest come first, since a call reports only so many warnings, and the older ones have been given before.
        for at in sorted({at for at, _ in (*ready, *left_out)}, reverse=True):
            messages[at] = _as_sent(messages[at], at, ready, left_out, attached)
        attached.messages = [*mark_stale(messages[:stale]), *messages[stale:]]

    async def _load(self, form: Form, limits: FileLimits) -> _Ready:
        if ready := self._encoded.get(_key(form)):
            return ready
        file, data = form.stored, await self._fetch(form.stored)
        if form.sent != file:
            drawn = [each for each in file_plans.DRAWN if each in limits.media_types]
            file, data = await shrink(Fitted(file, data), form.sent.side, form.sent.size, drawn)
        content = await COMPUTING.run(lambda: (data if file.media_type == TEXT else base64.b64encode(data)).decode())
        self._encoded.put(_key(form), ready := _Ready(file.media_type, file.size, file.side, content), len(content))
        return ready

    async def _fetch(self, file: FileRef) -> bytes:
        try:
            data = await self._artifacts.get_file(file.id)
        except MissingArtifactError:  # Another key encrypted it, so for this worker it isn't there.
            data = None
        except StoreUnavailableError as error:
            self._latest_outage = StoreUnavailableError(str(error))  # A copy, since a traceback would hold the bytes.
            raise
        if not data or await COMPUTING.run(partial(hash_of, data)) != file.id:
            fix = "It has expired or is damaged, or this worker has another store or codec than whoever stored it."
            raise MissingArtifactError(f"It isn't in the artifact store. {fix}")
        return data


def _key(form: Form) -> tuple[str, str, int, int]:
    return form.stored.id, form.sent.media_type, form.sent.size, form.sent.side


def _check_is_spare(plan: Plan, place: Place, file: FileRef, why: str) -> None:
    if place[0] == plan.task:
        raise ModelError("permanent", f"The file {file.name!r} can't be sent. {why}")


def _as_sent(
    message: Message, at: int, ready: dict[Place, _Ready], left_out: dict[Place, str], attached: MessagesWithFiles
) -> Message:
    """The message with the index `at` as its model gets it. Its files and warnings are added to `attached`."""
    text_field = "content" if isinstance(message, ToolResult) else "text"
    text, files, documents = getattr(message, text_field), list[FileRef](), dict[str, str]()
    unsent: dict[str, list[str]] = {}
    for number, file in enumerate(files_of(message)):
        if why := left_out.get((at, number)):
            text += f"\n{label(file.name)} is not shown. {why}"
            unsent.setdefault(why, []).append(repr(file.name))
            continue
        media_type, size, side, content = ready[at, number]
        files.append(file.model_copy(update={"media_type": media_type, "size": size, "side": side}))
        (documents if media_type == TEXT else attached.encoded)[file.id] = content
    for why, names in unsent.items():
        attached.warnings.append(f"The model wasn't shown the file{'s' * (len(names) > 1)} {', '.join(names)}. {why}")
    text, others = with_documents(text, files, documents) if documents else (text, tuple(files))
    return message.model_copy(update={text_field: text, "files": others})

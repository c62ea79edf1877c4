"""A transcript's files, as a model call sends them. A worker holds only so many bytes of them at once."""

import asyncio
import base64
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from endstop.artifacts import Artifacts
from endstop.exceptions import EndstopError
from endstop.files.file import hash_of
from endstop.models.adapter import ModelError
from endstop.models.attachments import FileLimits
from endstop.records.files import FileRef, label
from endstop.records.messages import Message, UserMessage, files_of, without_files
from endstop.runs.reading.cache import SizedCache

FILE_MEMORY = 512_000_000
FETCH_TIMEOUT = 60
# A call is taken to need this many times its files' size, since each is copied as it is read, encoded and sent.
COPIES = 4


@dataclass
class MessagesWithFiles:
    """`encoded` has each file of `messages` in base64, by id. A file that can't be sent is replaced by a note."""

    messages: Sequence[Message]
    encoded: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Frees the memory for other calls. Call it as soon as the request has been sent.
    release: Callable[[], None] = lambda: None


class Attachments:
    """Half of `memory` keeps encoded files for later calls, and half is for the calls that are being sent."""

    def __init__(self, artifacts: Artifacts, memory: int = FILE_MEMORY) -> None:
        self._artifacts, self._room = artifacts, memory // 2
        self._encoded: SizedCache[str] = SizedCache(memory // 2)
        self._in_use, self._queue, self._freed = 0, asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def attach(self, messages: Sequence[Message], limits: FileLimits) -> AsyncIterator[MessagesWithFiles]:
        """Raises `ModelError` if a file of the task can't be sent. The model is told of any other such file."""
        attached = MessagesWithFiles(messages)
        if not (files := [file for message in messages for file in files_of(message)]):
            yield attached
            return
        held = await self._reserve(COPIES * sum(file.size for file in files))

        def release() -> None:
            nonlocal held
            attached.encoded.clear()
            self._in_use, held = self._in_use - held, 0
            self._freed.set()

        attached.release = release
        try:
            await self._fill(attached, limits)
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

    async def _fill(self, attached: MessagesWithFiles, limits: FileLimits) -> None:
        messages = list(attached.messages)
        tasks = [at for at, each in enumerate(messages) if isinstance(each, UserMessage) and each.origin == "task"]
        taken: list[FileRef] = []
        # If the model's limits don't allow every file, the task's files come first, and then the newest.
        for at in sorted(range(len(messages)), key=lambda at: (at not in tasks[-1:], -at)):
            for file in files_of(messages[at]):
                try:
                    if refusal := limits.refusal(file, taken):
                        raise ModelError("permanent", refusal)
                    attached.encoded[file.id] = await self._load(file)
                    taken.append(file)
                except ModelError as error:
                    if at in tasks[-1:] or error.kind == "transient":
                        raise ModelError(error.kind, f"The file {file.name!r} can't be sent. {error}") from None
                    attached.warnings.append(f"The model wasn't shown the file {file.name!r}. {error}")
                    messages[at] = without_files(messages[at], [file], f"{label(file.name)} is not shown. {error}")
        attached.messages = messages

    async def _load(self, file: FileRef) -> str:
        if encoded := self._encoded.get(file.id):
            return encoded
        data = None
        try:
            with suppress(EndstopError):  # Another key encrypted it, so for this worker it isn't there.
                async with asyncio.timeout(FETCH_TIMEOUT):
                    data = await self._artifacts.get_file(file.id)
        except Exception as error:
            raise ModelError("transient", f"The artifact store failed: {error!r:.300}") from error
        if not (data and (encoded := await asyncio.to_thread(_encode, data, file.id))):
            fix = "It has expired or is damaged, or this worker has another store or codec than whoever stored it."
            raise ModelError("config", f"It isn't in the artifact store. {fix}")
        self._encoded.put(file.id, encoded, len(encoded))
        return encoded


def _encode(data: bytes, id: str) -> str | None:
    return base64.b64encode(data).decode() if hash_of(data) == id else None

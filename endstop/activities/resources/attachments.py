"""A transcript's files, as a model call sends them. A worker holds only so many bytes of them at once."""

import asyncio
import base64
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from endstop.artifacts import Artifacts
from endstop.artifacts.errors import MissingArtifactError, StoreError, StoreUnavailableError
from endstop.files.file import hash_of
from endstop.models.adapter import ModelError
from endstop.models.attachments import FileLimits
from endstop.records.files import FileRef, label
from endstop.records.messages import Message, UserMessage, files_of, without_files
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
    """`encoded` has each file of `messages` in base64, by id. A file that can't be sent is replaced by a note."""

    messages: Sequence[Message]
    encoded: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Those of them that this worker's store lacks, by id.
    missing: dict[str, FileFetchError] = field(default_factory=dict)
    # Frees the memory for other calls. Call it as soon as the request has been sent.
    release: Callable[[], None] = lambda: None


class Attachments:
    """Half of `memory` keeps encoded files for later calls, and half is for the calls that are being sent."""

    def __init__(self, artifacts: Artifacts, memory: int = FILE_MEMORY) -> None:
        self._artifacts, self._room = artifacts, memory // 2
        self._encoded: SizedCache[str] = SizedCache(memory // 2)
        self._in_use, self._queue, self._freed = 0, asyncio.Lock(), asyncio.Event()
        self._latest_outage: StoreUnavailableError | None = None

    @asynccontextmanager
    async def attach(self, messages: Sequence[Message], limits: FileLimits) -> AsyncIterator[MessagesWithFiles]:
        """Raises `ModelError` if a file of the task can't be sent. The model is told of any other such file."""
        attached = MessagesWithFiles(messages)
        if not (files := [file for message in messages for file in files_of(message)]):
            yield attached
            return
        earlier_outage = self._latest_outage
        held = await self._reserve(COPIES * sum(file.size for file in files))

        def release() -> None:
            nonlocal held
            attached.encoded.clear()
            self._in_use, held = self._in_use - held, 0
            self._freed.set()

        attached.release = release
        try:
            # If the store failed while this call waited for room, it goes back to its run too. Otherwise the calls in
            # the queue would wait out the store's silence one after another, and fill the worker's slots meanwhile.
            unfetched = [file for file in files if not self._encoded.get(file.id)]
            if unfetched and self._latest_outage and self._latest_outage is not earlier_outage:
                raise FileFetchError(unfetched[0], self._latest_outage)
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
                is_needed = at in tasks[-1:]
                if (why := limits.refusal(file, taken)) and is_needed:
                    raise ModelError("permanent", f"The file {file.name!r} can't be sent. {why}")
                try:
                    if not why:
                        attached.encoded[file.id] = await self._load(file)
                        taken.append(file)
                        continue
                except StoreError as error:
                    failure = FileFetchError(file, error, is_of_result=not isinstance(messages[at], UserMessage))
                    if is_needed or not isinstance(error, MissingArtifactError):
                        raise failure from error
                    why, attached.missing[file.id] = str(error), failure
                attached.warnings.append(f"The model wasn't shown the file {file.name!r}. {why}")
                messages[at] = without_files(messages[at], [file], f"{label(file.name)} is not shown. {why}")
        attached.messages = messages

    async def _load(self, file: FileRef) -> str:
        if encoded := self._encoded.get(file.id):
            return encoded
        try:
            data = await self._artifacts.get_file(file.id)
        except MissingArtifactError:  # Another key encrypted it, so for this worker it isn't there.
            data = None
        except StoreUnavailableError as error:
            self._latest_outage = StoreUnavailableError(str(error))  # A copy, since a traceback would hold the bytes.
            raise
        if not (data and (encoded := await COMPUTING.run(partial(_encode, data, file.id)))):
            fix = "It has expired or is damaged, or this worker has another store or codec than whoever stored it."
            raise MissingArtifactError(f"It isn't in the artifact store. {fix}")
        self._encoded.put(file.id, encoded, len(encoded))
        return encoded


def _encode(data: bytes, id: str) -> str | None:
    return base64.b64encode(data).decode() if hash_of(data) == id else None

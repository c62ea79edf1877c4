"""Artifacts in a bucket, over a link that may be slow or dead."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Container
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from endstop.artifacts.errors import StoreError, StoreRefusedError, StoreSetupError, StoreUnavailableError
from endstop.artifacts.keys import KEY, MARK, checked, checked_mark, cutoff, is_spared
from endstop.artifacts.progress import LONGEST_TRANSFER, Progress, watched
from endstop.exceptions import how_to_install

if TYPE_CHECKING:
    import obstore.store

# The smallest part of an upload that S3 takes.
PART = 5 * 2**20
# Nothing shows how far a part has come. So while one is being sent, the bucket is asked this often whether it is there.
PROBE_EVERY = 3.0
# A part is waited for until it should have arrived at this many bytes a second, as long as those probes are answered.
SLOWEST_RATE = 16_000
SMALLEST_PIECE = 16_000
DELETES_AT_ONCE = 16
# obstore has no class for these: a wrong region, an expired token, a bucket that doesn't exist.
REFUSAL = re.compile(r"NoSuchBucket|redirect without LOCATION|status code: (?:30\d|40[0135])")

# The process in which obstore has started its threads. A fork doesn't copy them, and obstore starts no others.
_used_in: set[int] = set()


class S3Store:
    """A bucket on S3 or a compatible server, reached by the standard `AWS_*` variables."""

    def __init__(self, bucket: str, prefix: str = "") -> None:
        self._name, self._prefix, self._url = bucket, prefix, f"s3://{bucket}/{prefix}".rstrip("/")
        # Not every compatible server has the request that deletes in bulk, and obstore would use it even for one key.
        self._bucket = self._open(deletes_in_bulk=False)

    async def put(self, key: str, data: bytes) -> None:
        checked(key)
        async with self._operation() as progress:
            due_at = time.monotonic() + min(len(data), PART) / SLOWEST_RATE

            async def parts() -> AsyncIterator[memoryview]:
                """obstore asks for the next part when it begins to send the last."""
                nonlocal due_at
                for start in range(0, len(data), PART):
                    yield memoryview(data)[start : start + PART]
                    progress.moved()
                    due_at = time.monotonic() + PART / SLOWEST_RATE

            async def probe() -> None:
                while time.monotonic() < due_at:
                    await asyncio.sleep(PROBE_EVERY)
                    if await self._answers(key):
                        progress.moved()

            probing = asyncio.create_task(probe())
            try:
                # One part at a time, since parts that shared a slow link would all be late.
                body = data if len(data) <= PART else parts()
                await self._bucket.put_async(key, body, chunk_size=PART, max_concurrency=1)
            finally:
                probing.cancel()

    async def get(self, key: str) -> bytes | None:
        checked(key)
        with suppress(FileNotFoundError):
            async with self._operation(may_be_missing=True) as progress:
                pieces = []
                async for piece in (await self._bucket.get_async(key)).stream(SMALLEST_PIECE):
                    pieces.append(piece)
                    progress.moved()
                return b"".join(pieces)
        return None

    async def has(self, key: str) -> bool:
        checked(key)
        with suppress(FileNotFoundError):
            async with self._operation(may_be_missing=True):
                await self._bucket.head_async(key)
                return True
        return False

    async def delete(self, key: str) -> None:
        await self._delete(checked(key))

    async def mark(self, path: str) -> None:
        checked_mark(path)
        async with self._operation():
            await self._bucket.put_async(path, b"")

    async def marks(self, folder: str) -> list[str]:
        names: list[str] = []
        async with self._operation() as progress:
            async for page in self._bucket.list(folder):
                names += (each["path"].rpartition("/")[2] for each in page)
                progress.moved()
        return names

    async def delete_mark(self, path: str) -> None:
        await self._delete(checked_mark(path))

    async def paths(self) -> list[str]:
        return [path async for page in self._pages() for path in page if KEY.fullmatch(path) or MARK.fullmatch(path)]

    async def expire(self, older_than: timedelta, keep: Container[str] = ()) -> int:
        before, count, in_bulk = cutoff(older_than), 0, self._open(deletes_in_bulk=True)
        async for page in self._pages():
            old = [path for path, written_at in page.items() if written_at < before and not is_spared(path, keep)]
            artifacts = list(filter(KEY.fullmatch, old))
            if paths := [*artifacts, *filter(MARK.fullmatch, old)]:
                try:
                    async with self._operation():
                        await in_bulk.delete_async(paths)
                except StoreError:  # If the fault isn't with deleting in bulk, this fails too and says why.
                    for start in range(0, len(paths), DELETES_AT_ONCE):
                        await asyncio.gather(*map(self._delete, paths[start : start + DELETES_AT_ONCE]))
            count += len(artifacts)
        return count

    async def _pages(self) -> AsyncIterator[dict[str, datetime]]:
        """Yield every path in the store, with when it was written."""
        pages = aiter(self._bucket.list(chunk_size=1000))
        while True:
            async with self._operation():
                if not (page := await anext(pages, None)):
                    return
            yield {each["path"]: each["last_modified"] for each in page}

    async def _delete(self, path: str) -> None:
        with suppress(FileNotFoundError):  # S3 doesn't mind a key that is gone, but some compatible servers do.
            async with self._operation(may_be_missing=True):
                await self._bucket.delete_async(path)

    async def _answers(self, key: str) -> bool:
        """Whether the server can be reached. Any verdict on the key will do."""
        from obstore.exceptions import BaseError, GenericError

        try:
            await self._bucket.head_async(key)
        except (FileNotFoundError, BaseError) as error:
            return not isinstance(error, GenericError)
        return True

    @asynccontextmanager
    async def _operation(self, *, may_be_missing: bool = False) -> AsyncIterator[Progress]:
        """Raises a `StoreError`, or `FileNotFoundError` for a key that `may_be_missing` and is."""
        from obstore.exceptions import BaseError, GenericError, JoinError

        if _used_in - {os.getpid()}:
            raise StoreRefusedError(
                f"The artifact store {self._url} can't be used in a fork of a process that has used S3. "
                'Start processes with the method "spawn", or fork before the first use.'
            )
        _used_in.add(os.getpid())
        try:
            async with watched(self._url) as progress:
                yield progress
        except (BaseError, OSError, ValueError) as error:
            text = str(error).partition("\n\nDebug source")[0]
            is_refusal, is_missing = bool(REFUSAL.search(text)), isinstance(error, FileNotFoundError)
            if is_missing and may_be_missing and not is_refusal:
                raise
            cause = " ".join(text.split())[:600]
            # S3 reports a body that came too slowly with the status of a bad request.
            is_passing = isinstance(error, GenericError | JoinError | OSError) and not is_refusal
            if is_passing or "RequestTimeout" in text:
                raise StoreUnavailableError(f"The artifact store {self._url} failed: {cause}") from error
            raise StoreRefusedError(f"The artifact store {self._url} can't be used: {cause}") from error

    def _open(self, *, deletes_in_bulk: bool) -> "obstore.store.S3Store":
        try:
            import obstore.exceptions
            import obstore.store
        except ImportError as error:
            raise StoreSetupError(f"Artifacts on S3 need more packages. {how_to_install('s3')}") from error
        endpoints = (os.environ.get(f"AWS_{name}") for name in ("ENDPOINT_URL_S3", "ENDPOINT_URL", "ENDPOINT"))
        config: obstore.store.S3Config = {} if deletes_in_bulk else {"disable_bulk_delete": True}
        if endpoint := next(filter(None, endpoints), ""):
            config["endpoint"] = endpoint
        try:
            return obstore.store.S3Store(
                self._name,
                prefix=self._prefix or None,
                config=config,
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "connect_timeout": timedelta(seconds=5),
                    # This one covers a whole body, so it can't be what finds a dead link. `watched` does that.
                    "timeout": timedelta(seconds=LONGEST_TRANSFER),
                },
                retry_config={
                    "max_retries": 2,
                    # A retry reuses its request's signature, and so obstore asks for under five minutes.
                    "retry_timeout": timedelta(minutes=4),
                    "backoff": {
                        "init_backoff": timedelta(seconds=0.1),
                        "max_backoff": timedelta(seconds=1),
                        "base": 2,
                    },
                },
            )
        except (obstore.exceptions.BaseError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise StoreSetupError(f"Can't open {self._url}: {cause}") from error

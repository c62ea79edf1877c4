"""Where files and large results are kept: a folder, or S3 for a fleet."""

import asyncio
import contextlib
import os
import re
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Protocol

from endstop.exceptions import ConfigError
from endstop.folders import data_folder

KEY = re.compile(r"[0-9a-f]{32}")
MARK = re.compile(rf"by-(?:key|holder)/{KEY.pattern}/{KEY.pattern}")


class StoreSetupError(ConfigError):
    """It has a class of its own because it speaks of the server, and so the HTTP API must keep it from customers."""


class ArtifactStore(Protocol):
    """Bytes under keys of 32 hex digits. Any other key is a `ValueError`. For the marks, see `holding.py`."""

    async def put(self, key: str, data: bytes) -> None: ...

    async def get(self, key: str) -> bytes | None:
        """None if there is no such artifact."""

    async def delete(self, key: str) -> None: ...

    async def mark(self, path: str) -> None: ...

    async def marks(self, folder: str) -> list[str]:
        """The names of the marks in a folder."""

    async def delete_mark(self, path: str) -> None: ...

    async def expire(self, older_than: timedelta) -> int:
        """Delete the artifacts and marks that were written longer ago than this, and count the artifacts."""


def open_store(location: str | None = None) -> ArtifactStore:
    """The store at a folder or at `s3://bucket/prefix`. Opening it does no I/O.

    The default is `ENDSTOP_ARTIFACTS`, else a folder in the user's data folder.
    """
    location = location or os.environ.get("ENDSTOP_ARTIFACTS")
    if not location:
        return FolderStore(data_folder() / "artifacts")
    if "://" not in location:
        return FolderStore(Path(location).expanduser().absolute())
    if match := re.fullmatch(r"s3://([\w.-]+)(?:/(.*))?", location):
        return S3Store(match[1], (match[2] or "").strip("/"))
    raise StoreSetupError("Artifacts go to a folder or to s3://bucket/prefix. Check ENDSTOP_ARTIFACTS.")


class FolderStore:
    """One file for each artifact, which only its owner can read."""

    _UNFINISHED = re.compile(rf"{KEY.pattern}\.\w+\.tmp")

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    async def put(self, key: str, data: bytes) -> None:
        await asyncio.to_thread(self._write, _checked(key), data)

    async def get(self, key: str) -> bytes | None:
        try:
            return await asyncio.to_thread((self.folder / _checked(key)).read_bytes)
        except FileNotFoundError:
            return None

    async def delete(self, key: str) -> None:
        await asyncio.to_thread((self.folder / _checked(key)).unlink, missing_ok=True)

    async def mark(self, path: str) -> None:
        await asyncio.to_thread(self._touch, self.folder / _checked_mark(path))

    async def marks(self, folder: str) -> list[str]:
        try:
            return list(filter(KEY.fullmatch, await asyncio.to_thread(os.listdir, self.folder / folder)))
        except FileNotFoundError:
            return []

    async def delete_mark(self, path: str) -> None:
        await asyncio.to_thread(self._remove, self.folder / _checked_mark(path))

    async def expire(self, older_than: timedelta) -> int:
        return await asyncio.to_thread(self._sweep, _cutoff(older_than).timestamp())

    def _touch(self, mark: Path) -> None:
        for tries_left in (2, 1, 0):
            try:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                for folder in (mark.parent.parent, mark.parent):
                    folder.mkdir(mode=0o700, exist_ok=True)
                mark.touch(mode=0o600)
                return
            except (FileNotFoundError, FileExistsError):  # The folder went with its last mark just now.
                if not tries_left:
                    raise

    def _remove(self, mark: Path) -> None:
        mark.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It has other marks.
            mark.parent.rmdir()

    def _write(self, key: str, data: bytes) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(prefix=f"{key}.", suffix=".tmp", dir=self.folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            Path(name).replace(self.folder / key)
        finally:
            Path(name).unlink(missing_ok=True)

    def _sweep(self, cutoff: float) -> int:
        count = 0
        for file in self.folder.glob("*"):
            is_artifact = bool(KEY.fullmatch(file.name))
            with contextlib.suppress(FileNotFoundError):  # Another sweep got there first.
                if (is_artifact or self._UNFINISHED.fullmatch(file.name)) and file.stat().st_mtime < cutoff:
                    file.unlink()
                    count += is_artifact
        for mark in list(self.folder.glob("by-*/*/*")):
            with contextlib.suppress(FileNotFoundError):
                if MARK.fullmatch(mark.relative_to(self.folder).as_posix()) and mark.stat().st_mtime < cutoff:
                    self._remove(mark)
        return count


class S3Store:
    """A bucket on S3 or a compatible server, reached by the standard `AWS_*` variables."""

    def __init__(self, bucket: str, prefix: str = "") -> None:
        try:
            import obstore.exceptions
            import obstore.store
        except ImportError as error:
            raise StoreSetupError("Artifacts on S3 need an extra: pip install 'endstop[s3]'") from error
        endpoints = (os.environ.get(f"AWS_{name}") for name in ("ENDPOINT_URL_S3", "ENDPOINT_URL", "ENDPOINT"))
        endpoint = next(filter(None, endpoints), "")
        try:
            self._bucket = obstore.store.S3Store(
                bucket,
                prefix=prefix or None,
                config={"endpoint": endpoint} if endpoint else {},
                # A tool's result waits on this, and has its excerpt to fall back on.
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "connect_timeout": timedelta(seconds=3),
                    "timeout": timedelta(seconds=15),
                },
                retry_config={
                    "max_retries": 2,
                    "retry_timeout": timedelta(seconds=10),
                    "backoff": {
                        "init_backoff": timedelta(seconds=0.1),
                        "max_backoff": timedelta(seconds=1),
                        "base": 2,
                    },
                },
            )
        except (obstore.exceptions.BaseError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise StoreSetupError(f"Can't open s3://{bucket}/{prefix}: {cause}") from error

    async def put(self, key: str, data: bytes) -> None:
        await self._bucket.put_async(_checked(key), data)

    async def get(self, key: str) -> bytes | None:
        try:
            found = await self._bucket.get_async(_checked(key))
        except FileNotFoundError:
            return None
        return bytes(await found.bytes_async())

    async def delete(self, key: str) -> None:
        await self._bucket.delete_async(_checked(key))

    async def mark(self, path: str) -> None:
        await self._bucket.put_async(_checked_mark(path), b"")

    async def marks(self, folder: str) -> list[str]:
        return [each["path"].rpartition("/")[2] async for page in self._bucket.list(folder) for each in page]

    async def delete_mark(self, path: str) -> None:
        await self._bucket.delete_async(_checked_mark(path))

    async def expire(self, older_than: timedelta) -> int:
        cutoff, count = _cutoff(older_than), 0
        async for page in self._bucket.list(chunk_size=1000):
            old = [each["path"] for each in page if each["last_modified"] < cutoff]
            artifacts, marks = list(filter(KEY.fullmatch, old)), list(filter(MARK.fullmatch, old))
            if artifacts or marks:
                await self._bucket.delete_async(artifacts + marks)
            count += len(artifacts)
        return count


def _checked(key: str) -> str:
    if not isinstance(key, str) or not KEY.fullmatch(key):
        raise ValueError(f"An artifact's key is 32 hex digits in lower case, not {key!r:.80}.")
    return key


def _checked_mark(path: str) -> str:
    if not MARK.fullmatch(path):
        raise ValueError(f"{path!r:.120} isn't the path of a mark.")
    return path


def _cutoff(older_than: timedelta) -> datetime:
    if not isinstance(older_than, timedelta) or older_than < timedelta(0):
        raise ConfigError(f"older_than must be a timedelta of zero or more, not {older_than!r}.")
    now = datetime.now(UTC)
    return now - min(older_than, timedelta(seconds=now.timestamp()))

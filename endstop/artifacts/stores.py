"""Where files and large results are kept: a folder, or S3 for a fleet."""

import os
import re
from collections.abc import Container
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from endstop.artifacts.errors import StoreSetupError
from endstop.artifacts.folder import FolderStore
from endstop.artifacts.s3 import S3Store
from endstop.folders import data_folder


class ArtifactStore(Protocol):
    """Bytes under keys of 32 hex digits. Any other key is a `ValueError`. For the marks, see `holding.py`.

    Each operation ends in bounded time (`progress.py`), and fails with `StoreRefusedError` or `StoreUnavailableError`.
    """

    async def put(self, key: str, data: bytes) -> None: ...

    async def get(self, key: str) -> bytes | None:
        """None if there is no such artifact."""

    async def has(self, key: str) -> bool: ...

    async def delete(self, key: str) -> None: ...

    async def mark(self, path: str) -> None: ...

    async def marks(self, folder: str) -> list[str]:
        """The names of the marks in a folder."""

    async def delete_mark(self, path: str) -> None: ...

    async def paths(self) -> list[str]:
        """The keys of all artifacts, and the paths of all marks."""

    async def expire(self, older_than: timedelta, keep: Container[str] = ()) -> int:
        """Delete the artifacts and marks that were written longer ago than this, and count the artifacts.

        Those whose keys are in `keep` stay, with their marks.
        """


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

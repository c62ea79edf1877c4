"""A lock on a folder, which works among tasks, threads and processes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import filelock

from endstop.exceptions import ServerError


@asynccontextmanager
async def locked(folder: Path, *, patience: float, setting: str) -> AsyncIterator[None]:
    """Create `folder` and hold its lock. `setting` is the variable that moves the folder."""
    lock = filelock.FileLock(folder / "lock")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        async with asyncio.timeout(patience):
            while not _acquire(lock):
                await asyncio.sleep(0.05)
    except TimeoutError:
        raise ServerError(f"Another process has held {lock.lock_file} for {patience:g} seconds.") from None
    except OSError as error:
        raise ServerError(f"Can't write to {folder} ({error}). Set {setting} to another folder.") from error
    try:
        yield
    finally:
        lock.release()


def _acquire(lock: filelock.BaseFileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        return False
    return True

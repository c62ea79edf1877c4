"""Who holds which artifact. Runs share files and large results, so one is deleted only with its last holder.

A hold is two empty marks in the store: `by-holder/HOLDER/KEY` and `by-key/KEY/HOLDER`. The first is written first and
removed last, so whatever fails halfway can be done again.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterable, Iterable
from hashlib import blake2b
from typing import Literal

from endstop.artifacts.keys import ARCHIVES
from endstop.artifacts.stores import ArtifactStore

# Stands for the run that made an artifact with no marks, as the first release did.
MAKER = "0" * 32
AT_ONCE = 16

Fate = Literal["deleted", "kept", "missing"]


def schedule_holder(id: str) -> str:
    """No run's id has a line break."""
    return f"schedule\n{id}"


def archive_mark(database_id: str) -> str:
    """The id is padded to the length of a key. It may begin with zeros itself, so a 1 goes before it."""
    return f"by-holder/{ARCHIVES}/{f'1{database_id}':0>32}"


class Holds:
    """A holder is a run's id, or `schedule_holder`. Namespaces may share a store, and have the same ids."""

    def __init__(self, store: ArtifactStore, namespace: str) -> None:
        self._store, self._namespace = store, namespace

    async def take(self, holder: str, key: str) -> None:
        """Before the artifact is written, since `release` counts on that."""
        await self._store.mark(f"by-holder/{self._name(holder)}/{key}")
        await self._store.mark(f"by-key/{key}/{self._name(holder)}")

    async def share(self, holder: str, keys: Iterable[str]) -> None:
        """Hold artifacts that another run stored."""
        turn = asyncio.Semaphore(AT_ONCE)

        async def one(key: str) -> None:
            async with turn:
                await self.take(holder, key)
                if await self._store.marks(f"by-key/{key}") != [self._name(holder)]:
                    return
                if not await self._store.has(key):
                    await self.release([holder], key, as_maker=False)
                else:
                    await self._store.mark(f"by-key/{key}/{MAKER}")

        await asyncio.gather(*map(one, set(keys)))

    async def keys(self, holder: str) -> list[str]:
        return await self._store.marks(f"by-holder/{self._name(holder)}")

    async def is_held(self, key: str) -> bool:
        return bool(await self._store.marks(f"by-key/{key}"))

    async def held_by(self, holders: AsyncIterable[str], paths: Iterable[str]) -> set[str]:
        """Return the keys that any of very many holders has, given all the store's paths."""
        keys: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            if path.startswith("by-holder/"):
                _, name, key = path.split("/")
                keys[name].append(key)
        return {key async for holder in holders for key in keys.get(self._name(holder), ())}

    async def note_archive(self, database_id: str) -> None:
        await self._store.mark(archive_mark(database_id))

    async def archives(self) -> set[str]:
        """Return the ids of the databases whose runs have their files here."""
        return {name.lstrip("0")[1:] for name in await self._store.marks(f"by-holder/{ARCHIVES}")}

    async def release(self, holders: Iterable[str], key: str, *, as_maker: bool) -> Fate:
        """Let go of an artifact, and delete it if nobody else holds it."""
        names = [self._name(holder) for holder in holders]
        for name in [*names, MAKER] if as_maker else names:
            await self._store.delete_mark(f"by-key/{key}/{name}")
        fate = await self._delete_if_free(key)
        for name in names:
            await self._store.delete_mark(f"by-holder/{name}/{key}")
        return fate

    async def _delete_if_free(self, key: str) -> Fate:
        if await self.is_held(key):
            return "kept"
        if (data := await self._store.get(key)) is None:
            return "missing"
        await self._store.delete(key)
        if await self.is_held(key):  # Another run stored the same file just now.
            await self._store.put(key, data)
            return "kept"
        return "deleted"

    def _name(self, holder: str) -> str:
        return blake2b(f"{self._namespace}\n{holder}".encode(errors="replace"), digest_size=16).hexdigest()

"""Files and large results, which are kept out of history."""

import asyncio
from typing import TYPE_CHECKING

from endstop.artifacts.errors import MissingArtifactError, StoreRefusedError, StoreUnavailableError
from endstop.artifacts.folder import FolderStore
from endstop.artifacts.holding import Holds
from endstop.artifacts.keys import KEY
from endstop.artifacts.stores import ArtifactStore, open_store
from endstop.records.data import clean

if TYPE_CHECKING:
    from temporalio.api.common.v1 import Payload
    from temporalio.converter import PayloadCodec

__all__ = ["KEY", "Artifacts", "FolderStore", "open_store"]

# Begins an artifact that holds Temporal payloads. No plain one, which is UTF-8 text, can begin so.
PAYLOADS = b"\xffendstop payloads\n"
TEXT, FILE = b"text/plain", b"binary/plain"
CODEC_TIMEOUT = 60.0


class Artifacts:
    """Texts and files in a store, through the payload codec. With no codec, a text is kept plain.

    Whatever fails here is a `StoreError`, and comes in bounded time.
    """

    def __init__(self, store: ArtifactStore, codec: "PayloadCodec | None" = None, namespace: str = "") -> None:
        self._store, self._codec = store, codec
        self.holds = Holds(store, namespace)

    async def put_text(self, key: str, text: str) -> None:
        data = clean(text).encode()
        await self._store.put(key, await self._wrapped(TEXT, data) if self._codec else data)

    async def put_file(self, key: str, data: bytes) -> None:
        await self._store.put(key, await self._wrapped(FILE, data))

    async def get_text(self, key: str) -> str | None:
        """None if there is no such text. Raises `MissingArtifactError` if this codec can't read it."""
        return None if (data := await self._get(key, TEXT)) is None else data.decode()

    async def has(self, key: str) -> bool:
        return await self._store.has(key)

    async def get_file(self, key: str) -> bytes | None:
        return await self._get(key, FILE)

    async def reencode(self, key: str) -> bool:
        """Store an artifact anew, as the codec encodes now, and return whether that was done.

        One that was stored plain stays so, since its readers may have no codec. One that no run holds is being deleted.
        """
        if not await self.holds.is_held(key):
            return False
        if (stored := await self._store.get(key)) is None or not stored.startswith(PAYLOADS):
            return False
        payload, was_encoded = await self._opened(key, stored)
        if not was_encoded:
            return False
        await self._store.put(key, await self._wrapped(payload.metadata["encoding"], payload.data))
        if not await self.holds.is_held(key):  # Its last run was deleted meanwhile, and we have brought it back.
            await self.holds.release((), key, as_maker=False)
        return True

    async def _wrapped(self, encoding: bytes, data: bytes) -> bytes:
        from temporalio.api.common.v1 import Payload, Payloads

        payloads = [Payload(metadata={"encoding": encoding}, data=data)]
        try:
            async with asyncio.timeout(CODEC_TIMEOUT):
                payloads = await self._codec.encode(payloads) if self._codec else payloads
        except OSError as error:
            raise _codec_is_away(error) from error
        except Exception as error:
            raise StoreRefusedError(f"The payload codec couldn't encode an artifact: {error!r:.300}") from error
        return PAYLOADS + Payloads(payloads=payloads).SerializeToString()

    async def _get(self, key: str, encoding: bytes) -> bytes | None:
        if (stored := await self._store.get(key)) is None or not stored.startswith(PAYLOADS):
            return stored if encoding == TEXT else None
        payload, _ = await self._opened(key, stored)
        return payload.data if payload.metadata["encoding"] == encoding else None

    async def _opened(self, key: str, stored: bytes) -> tuple["Payload", bool]:
        """Return the payload, and whether a codec had changed it."""
        from temporalio.api.common.v1 import Payloads

        unreadable = f"The artifact {key} is damaged, or was stored through another payload codec than this one."
        try:
            payloads = list(Payloads.FromString(stored.removeprefix(PAYLOADS)).payloads)
            async with asyncio.timeout(CODEC_TIMEOUT):
                [payload] = await self._codec.decode(payloads) if self._codec else payloads
        except OSError as error:
            raise _codec_is_away(error) from error
        except Exception as error:
            raise MissingArtifactError(unreadable) from error
        if payload.metadata.get("encoding") not in (TEXT, FILE):
            raise MissingArtifactError(unreadable)
        return payload, [payload] != payloads


def _codec_is_away(error: OSError) -> StoreUnavailableError:
    """A codec's own service may be away for a moment. A time-out is an `OSError` too."""
    return StoreUnavailableError(f"The payload codec in front of the artifact store failed: {error!r:.300}")

"""The one check that every file passes, whichever way it came in. It is refused here, or is made fit for a model.

Each file first gets a brief try in little memory, which is enough for nearly all. One that needs more waits for the
single process that has more. So a costly file holds up only other costly ones, and all of them together are bounded.
"""

import asyncio
import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

from endstop.exceptions import ConfigError
from endstop.files.inspectors import CheckerBusyError as CheckerBusyError
from endstop.files.inspectors import Inspectors
from endstop.records.data import clean
from endstop.records.files import LONGEST_NAME, PDF, TEXT, FileRef

BRIEF = Inspectors(at_once=3, memory=256_000_000, seconds=2, seconds_per_megabyte=0, have_much_memory=False)
THOROUGH = Inspectors(at_once=1, memory=800_000_000, seconds=5, seconds_per_megabyte=1, have_much_memory=True)
# For a file's whole check, most of which may be the wait for its turn.
LONGEST_WAIT = 120.0

PIXELS_PER_TOKEN = 750
# Providers scale a larger image down.
MOST_IMAGE_TOKENS = 4_800
PAGE_TOKENS = 1_600
TEXT_BYTES_PER_TOKEN = 4

# Whose files these are, where a process serves several callers. They take turns, however many files one has sent.
sender: ContextVar[Hashable] = ContextVar("endstop_file_sender", default=None)


class Fitted(NamedTuple):
    """A picture, a PDF or a text that a model can be sent: what a history holds of it, and what the store does."""

    ref: FileRef
    data: bytes


async def check(data: bytes, name: str, media_type: str | None) -> list[Fitted]:
    """All that a file becomes. Raises a `ConfigError` that says what is wrong with it, or `CheckerBusyError`."""
    return await _decoded(data, name, {"name": name, "said_to_be": media_type or ""})


async def shrink(picture: Fitted, side: int, size: int, media_types: Sequence[str]) -> Fitted:
    """A stored picture within one model's limits, as a PNG or a JPEG. It raises what `check` does."""
    kind = picture.ref.media_type.removeprefix("image/").upper()
    job = {"shrink": {"kind": kind, "side": side, "size": size, "media_types": list(media_types)}}
    [shrunk] = await _decoded(picture.data, picture.ref.name, job)
    return shrunk


async def warm_up() -> None:
    """Start a process ahead of the first file, which would else wait for that and for the import of pypdf."""
    with suppress(CheckerBusyError):
        await BRIEF.threads.run(partial(BRIEF.ask, b"%PDF-", {"name": "", "said_to_be": ""}))


def hash_of(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


async def _decoded(data: bytes, name: str, job: dict[str, Any]) -> list[Fitted]:
    try:
        async with asyncio.timeout(LONGEST_WAIT):
            for inspectors in (BRIEF, THOROUGH):
                if parts := await inspectors.threads.run(partial(_try, inspectors, data, name, job), sender.get()):
                    return parts
    except TimeoutError:
        raise CheckerBusyError(f"The file {name!r} wasn't checked, since too many others wait for that.") from None
    limits = f"{THOROUGH.memory / 1e6:.0f} MB or {THOROUGH.seconds_for(data):.0f} s"
    raise ConfigError(f"The file {name!r} can't be used. Opening it takes over {limits}, or crashes. Save it anew.")


def _try(inspectors: Inspectors, data: bytes, name: str, job: dict[str, Any]) -> list[Fitted] | None:
    """None if the file takes more than these inspectors have."""
    match inspectors.ask(data, job):
        case {"unusable": why}:
            raise ConfigError(f"The file {name!r} can't be used. {why}")
        case {"corrupt": cause}:
            raise ConfigError(f"The file {name!r} is corrupt or cut short: {clean(cause)}")
        case {"parts": parts}:
            return [_fitted(name, **part) for part in parts]
    return None


def _fitted(whole: str, *, media_type: Any, data: bytes, name: str, width: int, height: int, pages: int) -> Fitted:
    if media_type == PDF:
        tokens = pages * PAGE_TOKENS
    elif media_type == TEXT:
        tokens = math.ceil(len(data) / TEXT_BYTES_PER_TOKEN)
    else:
        tokens = min(math.ceil(width * height / PIXELS_PER_TOKEN), MOST_IMAGE_TOKENS)
    ref = FileRef(
        id=hash_of(data),
        name=f"{whole}: {name}"[-LONGEST_NAME:] if name else whole,
        part_of=whole if name else "",
        media_type=media_type,
        size=len(data),
        tokens=max(tokens, 1),
        pages=pages,
        side=max(width, height),
    )
    return Fitted(ref, data)

"""The one check that every file passes, whichever way it came in. It is refused here, or becomes a `FileRef`.

Each file first gets a brief try in little memory, which is enough for nearly all. One that needs more waits for the
single process that has more. So a costly file holds up only other costly ones, and all of them together are bounded.
"""

import asyncio
import math
from collections.abc import Hashable
from contextvars import ContextVar
from functools import partial
from hashlib import blake2b

from endstop.exceptions import ConfigError, EndstopError
from endstop.files.inspectors import Inspectors
from endstop.files.kinds import IMAGES, kind_of
from endstop.records.files import PDF, FileRef, MediaType

BRIEF = Inspectors(at_once=3, memory=256_000_000, seconds=1, seconds_per_megabyte=0, have_much_memory=False)
THOROUGH = Inspectors(at_once=1, memory=800_000_000, seconds=5, seconds_per_megabyte=1, have_much_memory=True)
# For a file's whole check, most of which may be the wait for its turn.
LONGEST_WAIT = 120.0

PIXELS_PER_TOKEN = 750
# Providers scale a larger image down.
MOST_IMAGE_TOKENS = 4_800
PAGE_TOKENS = 1_600

# Whose files these are, where a process serves several callers. They take turns, however many files one has sent.
sender: ContextVar[Hashable] = ContextVar("endstop_file_sender", default=None)


class CheckerBusyError(EndstopError):
    """The file may be fine, but too many others were ahead of it."""


async def check(data: bytes, name: str, media_type: str | None) -> FileRef:
    """What a history holds of a file. Raises a `ConfigError` that says what is wrong with it, or `CheckerBusyError`."""
    if not (kind := kind_of(data)):
        taken_for = f", though it is said to be {media_type}" if media_type in (PDF, *IMAGES) else ""
        fix = "Convert it, or if it is text, give that as a string."
        raise ConfigError(f"The file {name!r} is not a PNG, JPEG, GIF, WebP or PDF{taken_for}. {fix}")
    try:
        async with asyncio.timeout(LONGEST_WAIT):
            for inspectors in (BRIEF, THOROUGH):
                if ref := await inspectors.threads.run(partial(_try, inspectors, data, name, kind), sender.get()):
                    return ref
    except TimeoutError:
        raise CheckerBusyError(f"The file {name!r} wasn't checked, since too many others wait for that.") from None
    limits = f"{THOROUGH.memory / 1e6:.0f} MB or {THOROUGH.seconds_for(data):.0f} s"
    raise ConfigError(f"The file {name!r} can't be used. Opening it takes over {limits}, or crashes. Save it anew.")


async def warm_up() -> None:
    """Start a process ahead of the first file, which would else wait for that and for the import of pypdf."""
    await BRIEF.threads.run(partial(BRIEF.ask, b"", PDF))


def hash_of(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


def _try(inspectors: Inspectors, data: bytes, name: str, kind: MediaType) -> FileRef | None:
    """None if the file takes more than these inspectors have."""
    ref = partial(FileRef, name=name, media_type=kind, size=len(data))
    match inspectors.ask(data, kind):
        case {"unusable": why}:
            raise ConfigError(f"The file {name!r} can't be used. {why}")
        case {"corrupt": cause}:
            raise ConfigError(f"The file {name!r} is corrupt or cut short: {cause}")
        case {"pages": pages}:
            return ref(id=hash_of(data), tokens=pages * PAGE_TOKENS, pages=pages)
        case {"width": width, "height": height}:
            tokens = min(math.ceil(width * height / PIXELS_PER_TOKEN), MOST_IMAGE_TOKENS)
            return ref(id=hash_of(data), tokens=max(tokens, 1), side=max(width, height))
    return None

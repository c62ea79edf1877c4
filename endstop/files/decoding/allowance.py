"""What the decoding of one file may take. `checking.py` says how much that is."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from endstop.files.decoding.parts import UnusableError

# "none" is the caller's own process, in a program that can't start Python. Nothing limits a decoder there.
Limits = Literal["brief", "thorough", "none"]

MOST_EXTRA_SECONDS = 40.0


@dataclass
class Allowance:
    limits: Limits
    extra_seconds: float = 0

    def need_process(self) -> None:
        """Call this before work whose cost the file's header doesn't bound."""
        if self.limits == "none":
            raise UnusableError("Opening it needs a process of its own, and this program can't start Python.")

    def need_much(self, seconds: float = 0) -> None:
        """Call this before costly work. The file is passed on to the thorough process, and gets `seconds` more."""
        self.need_process()
        if self.limits == "brief":
            raise MemoryError
        seconds = min(seconds, MOST_EXTRA_SECONDS - self.extra_seconds)
        self.extra_seconds += seconds
        if left := limit_time(0):
            limit_time(left + seconds)

    @contextmanager
    def importing(self, *, is_extra: bool = True) -> Iterator[None]:
        """Libraries are loaded when a file first needs them, and that doesn't count as the file's time."""
        left = 0 if self.limits == "none" else limit_time(0)
        try:
            yield
        except ModuleNotFoundError as error:
            command = "pip install '.[documents]'" if is_extra else "pip install ."
            raise UnusableError(
                f"Reading it needs the package {error.name}. In your clone of Endstop, run {command}"
            ) from None
        finally:
            if left:
                limit_time(left)


def limit_time(seconds: float) -> float:
    """End the process after so much of a core's time, whatever it is doing. Zero lifts the limit.

    Returns what was left of the limit before.
    """
    if not hasattr(signal, "setitimer"):
        return 0
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    return signal.setitimer(signal.ITIMER_PROF, seconds)[0]

"""The work that is measured: read so many pages, one call a turn, then answer.

A step is one model call and one tool call. The peers import this, so it needs only the standard library.
"""

import random
import re
import string
from dataclasses import dataclass
from typing import Self

INSTRUCTIONS = "Read every page in turn, then say how many there were."
MODEL = "local"
PAGE_BYTES = 4096
PAGE_START = re.compile(r"\[page (\d+)\]")
PAGE_END = "[end of page]"

_dice = random.Random(0)
_WORDS = ["".join(_dice.choices(string.ascii_lowercase, k=_dice.randint(2, 9))) for _ in range(5_000)]
# Pages differ, so that no compression on the way makes them cheaper than prose.
_PROSE = " ".join(_dice.choices(_WORDS, k=200_000))


@dataclass(frozen=True)
class Task:
    name: str
    steps: int
    page_bytes: int = PAGE_BYTES

    def prompt(self, size: int = 0) -> str:
        text = f"Task {self.name}: read {self.steps} pages of {self.page_bytes} bytes. "
        return text + prose(0, max(0, size - len(text)))

    @classmethod
    def of(cls, prompt: str) -> Self:
        found = re.search(r"Task (\S+): read (\d+) pages of (\d+) bytes", prompt)
        assert found, "the task is no longer in the conversation"
        return cls(found[1], int(found[2]), int(found[3]))

    @property
    def answer(self) -> str:
        return f"Task {self.name} had {self.steps} pages."


def prose(start: int, size: int) -> str:
    start %= len(_PROSE) - size
    return _PROSE[start : start + size]


async def read_page(number: int, size: int) -> str:
    """Read one page."""
    head = f"[page {number}]"
    return head + prose(number * size, size - len(head) - len(PAGE_END)) + PAGE_END

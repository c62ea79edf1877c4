"""What tools say of themselves, in one file that every worker appends to and that outlives them all."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

NAME = "tools.jsonl"


class Line(NamedTuple):
    event: str
    tool: str
    ticket: str
    pid: int
    time: float


def write(event: str, tool: str, ticket: str) -> None:
    line = json.dumps(Line(event, tool, ticket, os.getpid(), time.time()))
    # One unbuffered write, so that neither a kill nor another worker can split the line.
    with Path(os.environ["BENCHMARK_FOLDER"], NAME).open("ab", buffering=0) as log:
        log.write(f"{line}\n".encode())


def read(folder: Path) -> list[Line]:
    text = path.read_text() if (path := folder / NAME).exists() else ""
    return [Line(*json.loads(line)) for line in text.split("\n")[:-1]]

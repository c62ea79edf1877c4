"""The program in which files are decoded.

A few bytes can stand for gigabytes of pixels or hours of parsing, and a decoder may hold the GIL or crash. So this file
runs as a child process, within the memory and the time that `checking.py` gives it.

It reads a line of JSON and then the file's bytes. It answers with a line of JSON, and then the bytes of each part.
"""

import contextlib
import importlib.util
import json
import logging
import os
import sys
import types
from pathlib import Path
from typing import Any


def inspect(data: bytes, job: dict[str, Any]) -> dict[str, Any]:
    """The file's `parts`, or else one of `unusable`, `corrupt` and `needs_memory`.

    A `job` has the `limits` that hold here, and either the file's `name` and what it is `said_to_be`, or how a picture
    is to `shrink`.
    """
    from endstop.files.decoding.allowance import Allowance
    from endstop.files.decoding.opening import open_file
    from endstop.files.decoding.parts import UnusableError, cause_of

    allowance = Allowance(job["limits"])
    try:
        if "shrink" in job:
            with allowance.importing(is_extra=False):
                from endstop.files.decoding.pictures import shrink

            parts = [shrink(data, allowance=allowance, **job["shrink"])]
        else:
            parts = open_file(data, job["name"], allowance, job["said_to_be"])
        return {"parts": [dict(vars(part)) for part in parts]}
    except UnusableError as error:
        return {"unusable": str(error)}
    except MemoryError:
        return {"needs_memory": True}
    except Exception as error:
        return {"corrupt": cause_of(error)}


def _limit_memory(size: int) -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):  # Only Linux keeps to it.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (size, size))


def main() -> None:
    """The arguments are the bytes of memory that it may take, and then the folders in which to find the libraries."""
    sys.path += sys.argv[2:]
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # So that nothing that a library prints is taken for an answer.
    logging.disable()
    if not all(map(importlib.util.find_spec, ("PIL", "pypdf"))):
        sys.exit(1)
    # The real package would import the whole library, which takes more time and memory than most files do.
    sys.modules["endstop"] = package = types.ModuleType("endstop")
    package.__path__ = [str(Path(__file__).parents[1])]
    from PIL import Image

    from endstop.files.decoding import opening  # noqa: F401  Before the first file's time begins.
    from endstop.files.decoding.allowance import limit_time

    Image.MAX_IMAGE_PIXELS = None  # Ours counts the pixels that are decoded, which for a JPEG are far fewer.
    _limit_memory(int(sys.argv[1]))

    def answer(found: dict[str, Any], given: bytes) -> None:
        pieces = []
        for part in found.get("parts", ()):
            data = part.pop("data")
            if data != given:  # The parent has those bytes already.
                part["size"] = len(data)
                pieces.append(data)
        answers.writelines([f"{json.dumps(found)}\n".encode(), *pieces])
        answers.flush()

    answer({"ready": True}, b"")
    while line := sys.stdin.buffer.readline():
        job = json.loads(line)
        data = sys.stdin.buffer.read(job["size"])
        limit_time(job["seconds"])
        found = inspect(data, job)
        limit_time(0)
        answer(found, data)
        del data, found


if __name__ == "__main__":
    main()

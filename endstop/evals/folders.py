"""Where an eval keeps its rows."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from endstop.batch import StoppedByQuotaError


@contextmanager
def results_folder(out: str | os.PathLike[str] | None, option: str) -> Iterator[Path]:
    """`out`, or else a temporary folder. That is kept if a quota stops the eval, since its runs have been paid for."""
    if out:
        yield Path(out)
        return
    scratch, is_kept = Path(tempfile.mkdtemp(prefix="endstop-eval-")), False
    try:
        yield scratch
    except StoppedByQuotaError as error:
        is_kept = True
        raise StoppedByQuotaError(f"{error} To keep what is done, give it this folder as {option}: {scratch}") from None
    finally:
        if not is_kept:
            shutil.rmtree(scratch, ignore_errors=True)

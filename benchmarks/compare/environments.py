"""Virtual environments for what the project itself doesn't depend on.

They are in `.bench`, or in the folder that `BENCHMARK_ENVIRONMENTS` names, which several checkouts can share.
"""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.support.process import ROOT, BenchmarkError
from benchmarks.support.report import progress

HOME = Path(os.environ.get("BENCHMARK_ENVIRONMENTS") or ROOT / ".bench").resolve()
REQUIREMENTS = Path(__file__).parent / "requirements"


def python_of(name: str) -> Path:
    """The interpreter of the environment that `requirements/NAME.txt` pins, made afresh if that changed."""
    folder, pins = HOME / name, REQUIREMENTS / f"{name}.txt"
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if not installed.exists() or installed.read_text() != pins.read_text():
        progress(f"Installing {name} in {folder}")
        _run(sys.executable, "-m", "venv", "--clear", folder)
        _run(python, "-m", "pip", "install", "--quiet", "--requirement", pins)
        installed.write_text(pins.read_text())
    return python


def _run(*command: str | Path) -> None:
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise BenchmarkError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")

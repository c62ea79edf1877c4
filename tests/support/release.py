"""The first release, installed from this repository's history."""

import importlib.util
import subprocess
import sys

from tests.support.process import ROOT

COMMIT = "95aa4c7235a59a2fcec248e6581a8b6f6cb18621"


class MissingError(Exception):
    """This copy of the repository lacks the release's commit."""


def install(folder):
    """Install the release under `folder`, and give the path to put first. It shares today's dependencies."""
    try:
        subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=ROOT, check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        raise MissingError(
            f"Git can't find the first release, commit {COMMIT[:7]}. In a shallow clone, run `git fetch --unshallow`."
        ) from None
    archive, target = folder / "release.tar", folder / "installed"
    subprocess.run(["git", "archive", "--prefix=release/", "--output", archive, COMMIT], cwd=ROOT, check=True)
    # With the build backend at hand, as the `dev` extra has it, pip needs no network.
    offline = ["--no-build-isolation", "--no-index"] if importlib.util.find_spec("hatchling") else []
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", *offline]
    subprocess.run([*pip, "--target", target, archive], check=True)
    return target

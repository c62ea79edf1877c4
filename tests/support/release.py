"""The releases, installed from this repository's history."""

import importlib.util
import subprocess
import sys
from typing import NamedTuple

from tests.support.process import ROOT


class Release(NamedTuple):
    commit: str
    # The version of the loop on which its runs begin.
    loop: int
    # Whether it keeps runs in a database, of which `tests/upgrades/databases` then has one.
    has_database: bool = True


RELEASES = {
    "0.1.0": Release("95aa4c7235a59a2fcec248e6581a8b6f6cb18621", loop=1, has_database=False),
    "0.2.0": Release("e94236f36cc17e71360ab064c1e750eda6e1581b", loop=2, has_database=False),
    "0.3.0": Release("f7e8c730bc63050912082cda321b06ac49674a4c", loop=3),
}


class MissingError(Exception):
    """This copy of the repository lacks the release's commit."""


def install(version, folder):
    """Install a release under `folder`, and give the path to put first. It shares today's dependencies."""
    commit = RELEASES[version].commit
    try:
        subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT, check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        raise MissingError(
            f"Git can't find release {version}, commit {commit[:7]}. In a shallow clone, run `git fetch --unshallow`."
        ) from None
    archive, target = folder / "release.tar", folder / "installed"
    subprocess.run(["git", "archive", "--prefix=release/", "--output", archive, commit], cwd=ROOT, check=True)
    # With the build backend at hand, as the `dev` extra has it, pip needs no network.
    offline = ["--no-build-isolation", "--no-index"] if importlib.util.find_spec("hatchling") else []
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", *offline]
    subprocess.run([*pip, "--target", target, archive], check=True)
    return target

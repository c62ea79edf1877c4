"""Servers that the tests need, and install from conda-forge where the machine lacks them."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from filelock import FileLock

from endstop.folders import cache_folder
from endstop.server.binary import INSTALLERS


class MissingProgramError(Exception):
    pass


@contextmanager
def or_skip():
    """A skip in CI would let the tests lapse unseen."""
    try:
        yield
    except MissingProgramError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


def from_conda_forge(name, package, parent=None):
    """The folder of the package's programs."""
    prefix = (parent or cache_folder()) / name
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(prefix.with_suffix(".lock")):
        if not (prefix / "ready").exists():
            if not (installer := next(filter(None, map(shutil.which, INSTALLERS)), None)):
                raise MissingProgramError(f"There is no {package}, and no conda installer to get it.")
            shutil.rmtree(prefix, ignore_errors=True)
            source = ["--override-channels", "--channel", "conda-forge", package]
            made = subprocess.run([installer, "create", "-yq", "--prefix", prefix, *source], capture_output=True)
            if made.returncode:
                raise MissingProgramError(f"{package} couldn't be installed: {made.stderr.decode()[-500:]}")
            (prefix / "ready").touch()
    return prefix / "bin"

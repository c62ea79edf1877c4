"""Finding the `temporal` CLI, which holds the dev server, and installing it if there is none."""

import asyncio
import logging
import os
import shutil
import subprocess
from pathlib import Path

from endstop.exceptions import ConfigError, ServerError
from endstop.folders import cache_folder
from endstop.server.lock import locked

logger = logging.getLogger(__name__)

INSTALLERS = ("micromamba", "mamba", "conda")
INSTALL_TIMEOUT = 900.0
ADVICE = (
    "Install the Temporal CLI yourself and put it on PATH or in ENDSTOP_TEMPORAL_BIN, "
    "or set TEMPORAL_ADDRESS to a server that is already running."
)


async def find_binary() -> Path:
    """`ENDSTOP_TEMPORAL_BIN`, else `temporal` on PATH, else our cached copy, installed on first use."""
    if setting := os.environ.get("ENDSTOP_TEMPORAL_BIN"):
        if found := shutil.which(Path(setting).expanduser()):
            return Path(found).absolute()
        raise ConfigError(f"ENDSTOP_TEMPORAL_BIN is {setting!r}, which is not an executable file.")
    if found := shutil.which("temporal"):
        return Path(found).absolute()
    folder = cache_folder() / "temporal"
    if binary := _cached(folder):
        return binary
    async with locked(folder, patience=INSTALL_TIMEOUT, setting="ENDSTOP_CACHE"):
        return _cached(folder) or await _install(folder)


def _cached(folder: Path) -> Path | None:
    try:
        binary = folder / (folder / "installed").read_text()
    except OSError:
        return None
    return binary if binary.is_file() else None


async def _install(folder: Path) -> Path:
    receipt, prefix = folder / "installed", folder / "cli"
    receipt.unlink(missing_ok=True)
    shutil.rmtree(prefix, ignore_errors=True)
    if installer := next(filter(None, map(shutil.which, INSTALLERS)), None):
        logger.warning("Installing the Temporal CLI from conda-forge into %s. This happens once.", prefix)
        binary = await _from_conda(installer, prefix)
    else:
        logger.warning("Downloading the Temporal CLI into %s. This happens once.", prefix)
        binary = await _from_sdk(prefix)
    if binary is None:
        raise ServerError(f"The install left no Temporal CLI in {prefix}. {ADVICE}")
    # Written last, so that an interrupted install is never taken for a finished one.
    receipt.write_text(str(binary.relative_to(folder)))
    return binary


async def _from_conda(installer: str, prefix: Path) -> Path | None:
    process = await asyncio.create_subprocess_exec(
        *(installer, "create", "--yes", "--quiet", "--prefix", prefix),
        *("--override-channels", "--channel", "conda-forge", "temporalio-cli"),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), INSTALL_TIMEOUT)
    except TimeoutError:
        raise ServerError(f"{installer} took over {INSTALL_TIMEOUT:g} seconds. {ADVICE}") from None
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        said = output.decode(errors="replace").strip()[-1000:]
        raise ServerError(f"{installer} could not install temporalio-cli:\n{said}\n{ADVICE}")
    places = os.pathsep.join(str(prefix / place) for place in ("bin", "Library/bin"))
    return Path(found) if (found := shutil.which("temporal", path=places)) else None


async def _from_sdk(prefix: Path) -> Path | None:
    from temporalio.testing import WorkflowEnvironment

    prefix.mkdir()
    try:  # The SDK downloads only as a part of starting a server.
        environment = await WorkflowEnvironment.start_local(download_dest_dir=str(prefix))
    except RuntimeError as error:
        raise ServerError(f"The Temporal CLI could not be downloaded ({error}). {ADVICE}") from error
    await environment.shutdown()
    return next(prefix.glob("temporal*"), None)

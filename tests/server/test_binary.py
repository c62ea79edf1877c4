import asyncio
from pathlib import Path
from unittest.mock import AsyncMock

import pytest

from endstop.exceptions import ConfigError, ServerError
from endstop.server import find_binary

# The fifth argument is the prefix.
INSTALL = 'echo "$@" >> "$0.calls"; mkdir -p "$5/bin"; touch "$5/bin/temporal"; chmod +x "$5/bin/temporal"'


@pytest.fixture(autouse=True)
def download(tmp_path, monkeypatch):
    """A machine with no programs and an empty cache, where the SDK's download is a mock."""
    monkeypatch.delenv("ENDSTOP_TEMPORAL_BIN", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("ENDSTOP_CACHE", str(tmp_path / "cache"))
    start_local = AsyncMock(side_effect=RuntimeError("no network"))
    monkeypatch.setattr("temporalio.testing.WorkflowEnvironment.start_local", start_local)
    return start_local


async def test_the_setting_wins_over_the_path(script, monkeypatch):
    on_path, chosen = script("temporal", ""), script("chosen", "")
    assert await find_binary() == on_path
    monkeypatch.setenv("ENDSTOP_TEMPORAL_BIN", str(chosen))
    assert await find_binary() == chosen
    chosen.chmod(0o644)
    with pytest.raises(ConfigError, match="not an executable file"):
        await find_binary()


@pytest.mark.parametrize("installer", ["micromamba", "mamba", "conda"])
@pytest.mark.slow
async def test_parallel_callers_install_once_from_conda_forge_alone(script, tmp_path, caplog, installer):
    script(installer, INSTALL)
    found = {*await asyncio.gather(*(find_binary() for _ in range(3))), await find_binary()}
    assert found == {tmp_path / "cache/temporal/cli/bin/temporal"}
    (arguments,) = (tmp_path / f"bin/{installer}.calls").read_text().splitlines()
    assert arguments.endswith("--override-channels --channel conda-forge temporalio-cli")
    assert caplog.text.count("Installing the Temporal CLI") == 1


@pytest.mark.slow
async def test_a_failed_install_is_explained_and_never_taken_for_a_finished_one(script):
    script("conda", f"{INSTALL}; echo disk full; exit 1")
    for _ in range(2):
        with pytest.raises(ServerError, match=r"(?s)disk full.*ENDSTOP_TEMPORAL_BIN"):
            await find_binary()


async def test_with_no_installer_the_sdk_downloads_it_once(download):
    with pytest.raises(ServerError, match=r"no network.*ENDSTOP_TEMPORAL_BIN"):
        await find_binary()

    def fetch(download_dest_dir):
        Path(download_dest_dir, "temporal-sdk-python-1.38.0").touch()
        return environment

    environment, download.side_effect = AsyncMock(), fetch
    assert (await find_binary()).name == (await find_binary()).name == "temporal-sdk-python-1.38.0"
    environment.shutdown.assert_awaited_once()

import asyncio
import os

import pytest

from endstop.server import LocalServer
from endstop.server.default import DefaultServer
from endstop.server.ports import free_port


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A user with no Temporal settings, whose default server stays off the usual ports."""
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("ENDSTOP_SERVER_PORT", raising=False)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))
    monkeypatch.setenv("ENDSTOP_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ENDSTOP_UI_PORT", "0")
    monkeypatch.setattr(DefaultServer, "preferred_port", free_port())
    monkeypatch.setattr(DefaultServer, "preferred_ui_port", 0)
    yield tmp_path / "home"
    for state in tmp_path.rglob("server.json"):
        asyncio.run(LocalServer(state.parent).kill())


@pytest.fixture
def script(tmp_path):
    """Make a shell script in a folder of programs."""

    def make(name, body):
        file = tmp_path / "bin" / name
        file.parent.mkdir(exist_ok=True)
        file.write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{body}\n")
        file.chmod(0o755)
        return file

    return make

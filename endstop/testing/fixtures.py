"""Fixtures that pytest finds once Endstop is installed."""

import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from endstop.client import Client
    from endstop.server import LocalServer


@pytest.fixture(scope="session")
def endstop_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator["LocalServer"]:
    """A real Temporal server on loopback, for the whole test run."""
    from endstop import background
    from endstop.server import LocalServer

    server = LocalServer(tmp_path_factory.mktemp("temporal"), ui_port=0)
    background.submit(server.start()).result()
    yield server
    background.submit(server.kill()).result()


@pytest.fixture
def endstop_client(endstop_server: "LocalServer", monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> "Client":
    """A client of that server on a fresh task queue. The environment points `run_agent` there too."""
    from endstop import Client, background

    # A developer's shell may point at a real fleet, which must not get a test's runs or its bill.
    for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "ENDSTOP_DATABASE_", "ENDSTOP_STREAM_"))]:
        monkeypatch.delenv(name)
    (profiles := tmp_path / "temporal.toml").touch()
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(profiles))
    monkeypatch.setenv("TEMPORAL_ADDRESS", endstop_server.address)
    monkeypatch.setenv("ENDSTOP_TASK_QUEUE", f"test-{uuid.uuid4().hex[:12]}")
    monkeypatch.setenv("ENDSTOP_ARTIFACTS", str(tmp_path / "artifacts"))
    return background.submit(Client.connect()).result()


@pytest.fixture
def endstop_client_with_database(endstop_client: "Client", monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> "Client":
    """As `endstop_client`, in a fresh namespace with an empty database, for quotas, costs and notifications."""
    from endstop import Client, background
    from endstop.testing.namespaces import new_namespace

    monkeypatch.setenv("TEMPORAL_NAMESPACE", background.submit(new_namespace(endstop_client.temporal)).result())
    monkeypatch.setenv("ENDSTOP_DATABASE_URL", f"sqlite:///{tmp_path / 'endstop.db'}")
    return background.submit(Client.connect()).result()

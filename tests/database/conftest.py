"""Here each client and worker has a database, and a namespace of its own. A test runs on SQLite and on PostgreSQL.

One that shows nothing of SQL can keep to one of them, with `on_sqlite` or `on_postgres` from `marks.py`.
"""

import pytest

from endstop import Client, background
from endstop.database import gathering
from endstop.runs.archiving import archiver, sweeps
from tests.cli.conftest import cli  # noqa: F401
from tests.support.databases import new_namespace
from tests.support.postgres import Postgres
from tests.support.programs import or_skip


@pytest.fixture(scope="session")
def postgres():
    with or_skip():
        server = Postgres(shared_buffers="16MB")
    with server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, isolated, monkeypatch, tmp_path):
    server = request.getfixturevalue("postgres") if request.param == "postgres" else None
    url = server.new_database() if server else f"sqlite:///{tmp_path / 'database' / 'endstop.db'}"
    monkeypatch.setenv("ENDSTOP_DATABASE_URL", url)
    yield url
    if server:
        server.start()  # The test may have stopped it.
        server.disconnect(url)


@pytest.fixture
def client(database_url, endstop_client, monkeypatch):
    monkeypatch.setenv("ENDSTOP_DATABASE_URL", database_url)
    monkeypatch.setenv("TEMPORAL_NAMESPACE", background.submit(new_namespace(endstop_client.temporal)).result())
    return background.submit(Client.connect()).result()


@pytest.fixture
def quick_sweeps(monkeypatch):
    """The workers in this process catch up at once, so that a test needn't wait for their usual pace."""
    monkeypatch.setattr(archiver, "LOOK_EVERY", 0.1)
    monkeypatch.setattr(gathering, "BURST", 1_000_000)
    monkeypatch.setitem(sweeps.SWEEPS, sweeps.CLOSED, sweeps.Sweep(every=0.3, delay=1.5))
    monkeypatch.setitem(sweeps.SWEEPS, "closed minutes ago", sweeps.Sweep(every=2, delay=10))
    monkeypatch.setitem(sweeps.SWEEPS, "open", sweeps.Sweep(every=0.5))


@pytest.fixture
def no_sweeps(monkeypatch):
    """Only the quick way is left to the workers in this process."""
    monkeypatch.setattr(archiver, "LOOK_EVERY", 3600)

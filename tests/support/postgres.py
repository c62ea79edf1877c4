"""A real PostgreSQL on loopback. The machine's own programs are used, and otherwise those of conda-forge."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import psycopg

from endstop.server.ports import free_port
from tests.support.programs import from_conda_forge

IS_ROOT = hasattr(os, "geteuid") and os.geteuid() == 0
# PostgreSQL refuses to run as root.
AS_USER = {"user": "nobody", "cwd": tempfile.gettempdir()} if IS_ROOT else {}


def find_programs():
    if found := shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None):
        return Path(found).resolve().parent
    # Another user can't look into root's cache.
    return from_conda_forge("endstop-postgresql", "postgresql", Path(tempfile.gettempdir()) if IS_ROOT else None)


class Postgres:
    """It doesn't wait for the disk unless it `is_durable`, which a benchmark wants and a test doesn't."""

    def __init__(self, *, is_durable=False, **settings):
        self._programs, self._port, self._process = find_programs(), free_port(), None
        self._folder = Path(tempfile.mkdtemp(prefix="endstop-postgres-"))
        self._settings = {"port": self._port, "listen_addresses": "127.0.0.1", "unix_socket_directories": ""}
        self._settings |= ({} if is_durable else {"fsync": "off", "autovacuum": "off"}) | settings
        if IS_ROOT:
            shutil.chown(self._folder, "nobody")
        options = ["--username=endstop", "--auth=trust", "--no-sync", "--encoding=UTF8", "--no-locale"]
        subprocess.run([self._programs / "initdb", *options, self._folder], check=True, capture_output=True, **AS_USER)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def url(self, name):
        return f"postgresql://endstop@127.0.0.1:{self._port}/{name}"

    def start(self):
        """Return once it takes connections. It does nothing if the server is up."""
        if self._process is None:
            settings = [f"--{name}={value}" for name, value in self._settings.items()]
            with (self._folder / "log").open("ab") as log:
                command = [self._programs / "postgres", "-D", self._folder, *settings]
                self._process = subprocess.Popen(command, stdout=log, stderr=log, **AS_USER)
        while True:
            assert self._process.poll() is None, (self._folder / "log").read_text()
            try:
                return psycopg.connect(self.url("postgres")).close()
            except psycopg.OperationalError:
                time.sleep(0.02)

    def stop(self):
        """It drops its connections, and rolls back what they had begun."""
        if self._process:
            self._process.send_signal(signal.SIGINT)
            self._process.wait()
            self._process = None

    def new_database(self):
        """The URL of an empty one."""
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := f'test_{uuid.uuid4().hex[:12]}')}")
        return self.url(name)

    def disconnect(self, url):
        """End every connection to this database, since a test's pool outlives it."""
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            ending = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"
            connection.execute(ending, [url.rpartition("/")[2]])

    def dump(self, url):
        return subprocess.run([self._programs / "pg_dump", url], check=True, capture_output=True).stdout

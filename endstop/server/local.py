"""Temporal's dev server as a detached process, with its database, log and state file in one folder."""

import asyncio
import contextlib
import os
import subprocess
import threading
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import psutil
from pydantic import ValidationError
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest, ListSearchAttributesRequest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, UpdateNamespaceRequest
from temporalio.service import ConnectConfig, RPCError, ServiceClient

from endstop.exceptions import ServerError
from endstop.records.data import Data
from endstop.server import scrubbing
from endstop.server.binary import find_binary
from endstop.server.lock import locked
from endstop.server.ports import HOST, free_port, is_free

NAMESPACE = "default"
RETENTION = timedelta(days=30)
SEARCH_ATTRIBUTES = ("EndstopAgent", "EndstopState", "EndstopEnding")
LABELS_ATTRIBUTE = "EndstopLabels"
DYNAMIC_CONFIG = {
    "system.enableActivityEagerExecution": "true",
    "history.transferProcessorMaxPollRPS": "2000",
    # A history is deleted only after its close is acknowledged, which is every 30 s by default.
    "history.transferProcessorUpdateAckInterval": '"1s"',
    # A watcher of an idle run asks again whenever its long poll expires, which is every 20 s by default.
    "history.longPollExpirationInterval": '"45s"',
    "frontend.enableServerVersionCheck": "false",
    "matching.enableFairness": "true",
}
PRAGMAS = ("journal_mode=WAL", "secure_delete=on")

START_TIMEOUT = 60.0
STOP_TIMEOUT = 5.0


class State(Data):
    """What other processes need to find the server."""

    pid: int
    port: int
    ui_port: int


class LocalServer:
    """A server on loopback that outlives the process that starts it. A folder has one at most.

    A port that is None is chosen at the first start and kept from then on. `ui_port=0` means no UI.
    """

    preferred_port = 0
    preferred_ui_port = 0

    def __init__(self, folder: Path, port: int | None = None, ui_port: int | None = None) -> None:
        self.folder = Path(folder).resolve()
        self.port = port
        self.ui_port = ui_port
        self.log = self.folder / "server.log"
        self._database = self.folder / "temporal.db"
        self._state_file = self.folder / "server.json"

    @property
    def address(self) -> str:
        """The server's `host:port`. It raises `ServerError` if no port has been chosen yet."""
        if self.port is None:
            raise ServerError("The local server has no address until it is started.")
        return f"{HOST}:{self.port}"

    @property
    def ui_url(self) -> str | None:
        """The address of the Temporal UI, or None if there is no UI or no port has been chosen for it yet."""
        return f"http://{HOST}:{self.ui_port}" if self.ui_port else None

    @property
    def pid(self) -> int | None:
        """The server's process id, or None if it isn't running."""
        return process.pid if (process := self._process(self._state())) else None

    def attach(self) -> bool:
        """Take on the ports of this folder's server if it is running, and say whether it is."""
        state = self._state()
        if state is None or self._process(state) is None:
            return False
        self.port, self.ui_port = state.port, state.ui_port
        return True

    async def start(self) -> None:
        """Start the server, and return once it answers. If it is running already, it keeps the ports that it has.

        Raises:
            ConfigError: `ENDSTOP_TEMPORAL_BIN` isn't an executable file.
            ServerError: The Temporal CLI can't be installed or run, a port is taken, or the server doesn't answer.
        """
        # Outside the lock, since an install may take longer than others will wait for it.
        binary = None if self.pid else await find_binary()
        async with self._locked():
            if self.attach():
                await self._wait_until_ready()
            else:
                await self._launch(binary or await find_binary())

    async def stop(self) -> bool:
        """Shut the server down, and return whether it was running. Its runs go on at the next start.

        Raises:
            ServerError: The server wouldn't stop, or its folder can't be locked.
        """
        async with self._locked():
            was_running = await self._end(psutil.Process.terminate, psutil.Process.kill)
            self._state_file.unlink(missing_ok=True)
            await asyncio.to_thread(scrubbing.scrub_if_asked, self._database)
            return was_running

    async def kill(self) -> bool:
        """End the server as a crash would, and return whether it was running. It raises what `stop` does."""
        async with self._locked():
            return await self._end(psutil.Process.kill)

    def _locked(self) -> contextlib.AbstractAsyncContextManager[None]:
        return locked(self.folder, patience=2 * START_TIMEOUT, setting="ENDSTOP_HOME")

    def _state(self) -> State | None:
        try:
            return State.model_validate_json(self._state_file.read_bytes())
        except (OSError, ValidationError):
            return None

    def _process(self, state: State | None) -> psutil.Process | None:
        """Pids are reused, so a process is ours only if it was started on our database."""
        with contextlib.suppress(psutil.Error, ValueError):
            if state and str(self._database) in (process := psutil.Process(state.pid)).cmdline():
                return process
        return None

    async def _launch(self, binary: Path) -> None:
        asked, is_new = (self.port, self.ui_port), not self._database.exists()
        port, ui_port = self._choose_ports()
        self.port, self.ui_port = port, ui_port
        try:
            child = self._spawn(binary, await _ui_flags(binary, ui_port))
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ServerError(f"The Temporal CLI at {binary} could not be run: {error}") from error
        try:
            self._state_file.write_text(State(pid=child.pid, port=port, ui_port=ui_port).model_dump_json())
            await self._wait_until_ready(child)
        except BaseException:
            child.kill()
            child.wait()
            self.port, self.ui_port = asked
            if is_new:  # The server never finishes a schema that it left half made.
                for file in self.folder.glob(f"{self._database.name}*"):
                    file.unlink()
            raise
        threading.Thread(target=child.wait, name="endstop-server-reaper", daemon=True).start()

    def _choose_ports(self) -> tuple[int, int]:
        for port in filter(None, (self.port, self.ui_port)):
            if not is_free(port):
                raise ServerError(
                    f"The local server can't listen on port {port}: another program has it, or it is "
                    "reserved. Choose another with ENDSTOP_SERVER_PORT or ENDSTOP_UI_PORT. To use a "
                    "Temporal server that is there already, set TEMPORAL_ADDRESS."
                )
        # After a crash, workers are still trying the last address.
        last = self._state() or State(pid=0, port=0, ui_port=0)
        port = self.port or free_port(last.port, self.preferred_port, avoid=[self.ui_port])
        if self.ui_port is not None:
            return port, self.ui_port
        return port, free_port(last.ui_port, self.preferred_ui_port, avoid=[port])

    def _spawn(self, binary: Path, ui_flags: list[str]) -> subprocess.Popen[bytes]:
        command = [
            *(str(binary), "server", "start-dev", "--db-filename", str(self._database)),
            *(f"--ip={HOST}", f"--port={self.port}", "--log-level=error", *ui_flags),
            *(f"--sqlite-pragma={pragma}" for pragma in PRAGMAS),
            *(f"--search-attribute={name}=Keyword" for name in SEARCH_ATTRIBUTES),
            f"--search-attribute={LABELS_ATTRIBUTE}=KeywordList",
            *(f"--dynamic-config-value={key}={value}" for key, value in DYNAMIC_CONFIG.items()),
        ]
        # These are meant for the application, and the server would act on them too.
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("TEMPORAL_", "OTEL_"))}
        with self.log.open("wb") as log:
            return subprocess.Popen(
                command,
                cwd=self.folder,
                env=environment | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
            )

    async def _wait_until_ready(self, child: subprocess.Popen[bytes] | None = None) -> None:
        try:
            async with asyncio.timeout(START_TIMEOUT):
                while child.poll() is None if child else self.pid:
                    if self._is_listening() and await self._prepare_namespace():
                        return
                    await asyncio.sleep(0.05)
            fault = "exited as it started"
        except TimeoutError:
            fault = f"did not answer at {self.address} within {START_TIMEOUT:g} seconds"
        said = self.log.read_text(errors="replace").strip()[-1000:] if self.log.exists() else ""
        raise ServerError(f"The local Temporal server {fault}. The end of {self.log}:\n{said}")

    def _is_listening(self) -> bool:
        """Whether our process has the port: another server may have won it since it was chosen."""
        with contextlib.suppress(psutil.Error):
            return any(
                connection.status == psutil.CONN_LISTEN and connection.laddr.port == self.port
                for process in self._family()
                for connection in process.net_connections("tcp4")
            )
        return False

    def _family(self) -> list[psutil.Process]:
        """The server may be the child of a version manager's shim."""
        with contextlib.suppress(psutil.Error):
            if process := self._process(self._state()):
                return [process, *process.children(recursive=True)]
        return []

    async def _prepare_namespace(self) -> bool:
        try:
            service = (client := await ServiceClient.connect(ConnectConfig(self.address))).workflow_service
            namespace = await service.describe_namespace(DescribeNamespaceRequest(namespace=NAMESPACE))
            if namespace.config.workflow_execution_retention_ttl.ToTimedelta() < RETENTION:
                update = UpdateNamespaceRequest(namespace=NAMESPACE)
                update.config.workflow_execution_retention_ttl.FromTimedelta(RETENTION)
                await service.update_namespace(update)
            # The command's flags only count for a new database.
            known = await client.operator_service.list_search_attributes(
                ListSearchAttributesRequest(namespace=NAMESPACE)
            )
            if LABELS_ATTRIBUTE not in known.custom_attributes:
                labels = {LABELS_ATTRIBUTE: IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD_LIST}
                await client.operator_service.add_search_attributes(
                    AddSearchAttributesRequest(namespace=NAMESPACE, search_attributes=labels)
                )
        except (RuntimeError, RPCError):
            return False
        return True

    async def _end(self, *signals: Callable[[psutil.Process], None]) -> bool:
        family = self._family() if self.attach() else []
        for send in signals:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    send(process)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(STOP_TIMEOUT):
                    while not all(map(_has_exited, family)):
                        await asyncio.sleep(0.02)
                return bool(family)
        raise ServerError(f"The local Temporal server, process {family[0].pid}, would not stop.")


async def _ui_flags(binary: Path, port: int) -> list[str]:
    if not port:
        return ["--headless"]
    # Newer UIs fetch a news feed, and older CLIs refuse the flag that turns it off.
    no_news, command = "--ui-disable-news-fetch", [str(binary), "server", "start-dev", "--help"]
    usage = await asyncio.to_thread(
        subprocess.run, command, stdin=subprocess.DEVNULL, capture_output=True, timeout=START_TIMEOUT
    )
    flags = [f"--ui-port={port}"]
    if no_news.encode() in usage.stdout:
        flags.append(no_news)
    return flags


def _has_exited(process: psutil.Process) -> bool:
    """An orphan may stay a zombie for good. It lets go of its ports when its last thread has gone."""
    try:
        return not process.is_running() or (process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)
    except psutil.NoSuchProcess:
        return True

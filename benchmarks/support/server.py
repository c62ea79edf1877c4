"""The local server with other settings, and with its own counts."""

import re
import subprocess
import urllib.request
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import psutil

from endstop.server import LocalServer, local
from endstop.server.ports import free_port

TUNED = dict(local.DYNAMIC_CONFIG)
# Temporal's own settings, with no eager activities.
DEFAULT = {"frontend.enableServerVersionCheck": "false"}
SERVERS = {"tuned": TUNED, "default": DEFAULT}
# For a batch of markers the server counts the batch, and each marker too.
ACTION = re.compile(r"^action\{(?![^}]*command_RecordMarker)([^}]*)\} (\S+)$", re.MULTILINE)
KIND = re.compile(r'action_type="(?:grpc_|command_)?([^"]*)"')


class MeasuredServer(LocalServer):
    def __init__(self, folder: Path, settings: Mapping[str, str]) -> None:
        super().__init__(folder, ui_port=0)
        self.settings, self._metrics_port = settings, free_port()

    @property
    def cpu(self) -> float:
        return sum(psutil.Process(self.pid).cpu_times()[:2])

    @property
    def actions(self) -> float:
        """The sum of the server's `action` metric, by which Temporal Cloud bills and throttles."""
        return self.actions_in(None)

    def actions_in(self, namespace: str | None) -> float:
        return self.actions_by_kind(namespace).total()

    def actions_by_kind(self, namespace: str | None) -> Counter[str]:
        label = f'namespace="{namespace}"'.replace("-", "_") if namespace else ""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self._metrics_port}/metrics") as response:
            counts = ACTION.findall(response.read().decode())
        found: Counter[str] = Counter()
        for labels, count in counts:
            if label in labels.replace("-", "_"):
                found[KIND.search(labels)[1]] += round(float(count))
        return found

    def _spawn(self, binary: Path, ui_flags: list[str]) -> subprocess.Popen[bytes]:
        with mock.patch.dict(local.DYNAMIC_CONFIG, self.settings, clear=True):
            return super()._spawn(binary, [*ui_flags, f"--metrics-port={self._metrics_port}"])

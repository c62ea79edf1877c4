"""CopilotKit and assistant-ui, each in a Node process. `front_ends/` has the programs that act as their user."""

import asyncio
import base64
import json
import os
import re
import subprocess
from dataclasses import dataclass

from filelock import FileLock

from endstop.records.data import digest
from tests.api.ag_ui import official

SOURCES = official.HERE / "front_ends"
NAMES = ("copilotkit", "assistant-ui")
GUIDE = official.HERE.parents[2] / "docs" / "ag-ui.md"
NO_TELEMETRY = {"COPILOTKIT_TELEMETRY_DISABLED": "true", "DO_NOT_TRACK": "1"}


def bundle():
    """The folder with one file for each front end, which Node loads much faster than their thousands."""
    packages = (installed := official.install(SOURCES)) / "node_modules"
    folder = installed / digest([path.read_text() for path in sorted(SOURCES.glob("*.js"))])
    with FileLock(installed / "lock"):
        if not (folder / "ready").exists():
            # CopilotKit has an older client of its own, which differs in what it does with a tool's result.
            its_client = packages / "@copilotkit/core/node_modules/@ag-ui/client/dist/index.mjs"
            command = [packages / ".bin/esbuild", *(SOURCES / f"{name}.js" for name in NAMES), "--bundle"]
            flags = [
                "--format=esm",
                "--external:node:*",
                f"--outdir={folder}",
                f"--alias:@copilotkit-client={its_client}",
            ]
            subprocess.run([*command, *flags], env=os.environ | {"NODE_PATH": str(packages)}, check=True)
            (folder / "ready").touch()
    return folder


def guides_agent():
    return re.search(r"^export (class EndstopAgent .*?^})$", GUIDE.read_text(), re.DOTALL | re.MULTILINE)[1]


def upload(name, data, mime_type):
    return {"name": name, "mimeType": mime_type, "value": base64.b64encode(data).decode()}


@dataclass
class View:
    """What a chat shows once a run is over."""

    shown: list
    asked: list
    errors: list
    buttons: int | None = None


@dataclass
class Chat:
    node: asyncio.subprocess.Process
    name: str

    async def do(self, *action, on_change=None):
        """`action` is the name of a method in `front_ends/`, and its arguments."""
        self._write(action)
        while not (line := json.loads(await self.node.stdout.readline())).pop("isDone", False):
            if on_change:
                on_change(line["shown"])
        return View(**line)

    def stop(self):
        self._write(["stop"])

    def _write(self, action):
        self.node.stdin.write(f"{json.dumps(action)}\n".encode())

"""The official JavaScript client, in a Node process."""

import asyncio
import json
import shutil
import subprocess
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from endstop.folders import cache_folder
from endstop.records.data import digest
from tests.api.harness import TOKEN

HERE = Path(__file__).parent


class NoClientError(Exception):
    pass


def install(source=HERE):
    """The folder that has the packages of the package.json in `source`. They are installed once for each such file."""
    if not (shutil.which("node") and shutil.which("npm")):
        raise NoClientError("The AG-UI clients need node and npm.")
    folder = cache_folder() / f"ag-ui-client-{digest((source / 'package.json').read_text())}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "ready").exists():
            shutil.copy(source / "package.json", folder)
            flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock", "--no-update-notifier"]
            flags.append("--legacy-peer-deps")  # Only the peers that are pinned.
            made = subprocess.run(["npm", "install", "--prefer-offline", *flags], cwd=folder, capture_output=True)
            if made.returncode:
                raise NoClientError(f"npm couldn't install the AG-UI clients: {made.stderr.decode()}")
            (folder / "ready").touch()
    return folder


def user(content, id=None):
    return {"id": id or uuid.uuid4().hex, "role": "user", "content": content}


def resolved(interrupt, **payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


def cancelled(interrupt):
    return {"interruptId": interrupt["id"], "status": "cancelled"}


@dataclass
class Ran:
    """One `runAgent()`: its events, and what the client had afterwards."""

    events: list
    messages: list
    interrupts: list
    warnings: list
    result: object = None
    thrown: str | None = None

    def of(self, type):
        return [event for event in self.events if event["type"] == type]

    def custom(self, name):
        return [event["value"] for event in self.of("CUSTOM") if event["name"] == f"endstop.{name}"]

    @property
    def types(self):
        return [event["type"] for event in self.events]

    @property
    def shown(self):
        """The messages as a chat would show them, with each call's name after its reply's text."""
        calls = [[call["function"]["name"] for call in each.get("toolCalls", ())] for each in self.messages]
        texts = [each.get("content") for each in self.messages]
        return [part for text, names in zip(texts, calls, strict=True) for part in (text, *names) if part]


@dataclass
class Page:
    """One `HttpAgent`, which keeps its messages as a browser's page does."""

    node: asyncio.subprocess.Process
    url: str
    thread: str
    token: str = TOKEN
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    async def run(self, *messages, on_event=None, may_throw=False, **parameters):
        """Add these messages, and run. Text stands for a user's message."""
        add = [user(each) if isinstance(each, str) else each for each in messages]
        self._send(url=self.url, token=self.token, threadId=self.thread, add=add, parameters=parameters)
        events = []
        while "event" in (line := json.loads(await self.node.stdout.readline())):
            events.append(line["event"])
            if on_event and asyncio.iscoroutine(work := on_event(line["event"])):
                await work
        ran = Ran(events, **line)
        assert not ran.warnings and (may_throw or not ran.thrown), ran
        return ran

    def abort(self):
        self._send(abort=True)

    def _send(self, **command):
        self.node.stdin.write(f"{json.dumps({'name': self.name, **command})}\n".encode())

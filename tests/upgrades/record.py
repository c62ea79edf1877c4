"""Has a release record the histories that it lacks: `python -m tests.upgrades.record VERSION`.

The release is installed from git, and its own client and worker play each scene on a real server. Nothing is
overwritten. The release runs this file too, so it uses only public names.
"""

import asyncio
import gzip
import importlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import AsyncExitStack
from pathlib import Path

import endstop
from endstop import Client, Worker
from endstop.server import LocalServer
from tests.support import release
from tests.support.process import ROOT
from tests.support.provider import Provider
from tests.support.runs import histories, journal
from tests.support.workers import WorkerProcess
from tests.upgrades.scenarios import MODEL

FOLDER = Path(__file__).parent / "histories"
# Each module of scenes, with the first version of the loop that can play them. The newest is first, and its scene
# takes the place of an older one of the same name, which showed a rule that has since changed.
MODULES = {"tests.upgrades.features_of_0_3": 3, "tests.upgrades.features": 2, "tests.upgrades.scenarios": 1}


def scenes_of(version):
    modules = [
        importlib.import_module(name) for name, since in MODULES.items() if since <= release.RELEASES[version].loop
    ]
    scenes = {}
    for module in modules:
        scenes |= {name: play for name, play in module.SCENES.items() if name not in scenes}
    return scenes


def path_of(version, name):
    return FOLDER / version / f"{name}.json.gz"


class Scene(AsyncExitStack):
    """What a scene plays on. The runs in `ids` are saved, with all their children."""

    def __init__(self, name, client, provider, folder):
        super().__init__()
        self.name, self.client, self.provider, self.folder = name, client, provider, folder
        self.ids, self.agent = [name], None

    def also(self, id):
        self.ids.append(id)
        return id

    async def serve(self, agent, **options):
        await self.enter_async_context(Worker(self.client, [agent], **{"heartbeat_timeout": 30} | options))

    async def spawn(self, module, installed=None, **options):
        """The worker is of the recording release, unless another is `installed` in a folder."""
        worker = WorkerProcess(module, self.folder, options, installed or Path(endstop.__file__).parents[1])
        self.push_async_callback(worker.kill)
        return await worker.start()

    async def start(self, input="Go."):
        return await self.client.start(self.agent, input, id=self.name)

    def chat(self, **options):
        return self.client.conversation(self.name, self.agent, **options)

    async def until(self, ask, is_ready):
        while not is_ready(answer := await ask()):
            await asyncio.sleep(0.05)
        return answer


async def read(run):
    """What the release's own reader makes of a run."""
    status = await run.status()
    return {
        "status": status.model_dump(mode="json"),
        "result": (await run.result()).model_dump(mode="json") if status.state == "ended" else None,
        "events": [event.model_dump(mode="json") for event in await journal(run)],
        "transcript": [message.model_dump(mode="json") for message in await run.transcript()],
        "pending": [item.model_dump(mode="json") for item in await run.pending()],
    }


async def record(scene, play):
    async with asyncio.timeout(120), scene:
        await play(scene)
    assert not scene.provider.steps and not scene.provider.rejections, scene.provider.rejections
    saved = {"runs": {}, "histories": {}}
    for id in scene.ids:  # It grows as children are found.
        executions = await histories(scene.client, id)
        saved["runs"][id] = await read(scene.client.get(id))
        saved["histories"][id] = [each.to_json_dict() for each in executions]
        starts = [
            event.child_workflow_execution_started_event_attributes for each in executions for event in each.events
        ]
        scene.ids += [child for start in starts if (child := start.workflow_execution.workflow_id)]
    return saved


def anonymous(saved):
    """Stack traces and workers' identities name the recording machine, and play no part in a replay."""
    text = re.sub(r'"stackTrace": "(\\.|[^"\\])*"', '"stackTrace": ""', json.dumps(saved))
    return re.sub(rf"\d+@{re.escape(socket.gethostname())}", "recorder", text).encode()


async def record_missing(version, folder):
    scenes = scenes_of(version)
    missing = [name for name in scenes if not path_of(version, name).exists()]
    await (server := LocalServer(folder, ui_port=0)).start()
    try:
        for name in dict.fromkeys(["success", *missing]):  # Follow-ups go on from the first.
            with Provider() as provider:
                os.environ.update(provider.env, TEST_FOLDER=str(folder), ENDSTOP_ARTIFACTS=str(folder / "artifacts"))
                os.environ.update(TEMPORAL_ADDRESS=server.address, ENDSTOP_HOME=str(folder / "home"))
                client = await Client.connect(server.address, task_queue="endstop", identity="recorder")
                async with Worker.for_model(client, "gpu", MODEL):
                    try:
                        saved = await record(Scene(name, client, provider, folder), scenes[name])
                    except Exception:
                        print(f"{name} failed:", traceback.format_exc(), file=sys.stderr)
                        continue
            if name in missing:
                (path := path_of(version, name)).parent.mkdir(exist_ok=True)
                path.write_bytes(gzip.compress(anonymous(saved), mtime=0))
                print(name, *(run["status"]["ending"] or run["status"]["state"] for run in saved["runs"].values()))
    finally:
        await server.kill()
    return int(not all(path_of(version, name).exists() for name in scenes))


def main(version, folder=None):
    """With a `folder`, this is the process of the release that is installed there."""
    if folder:
        assert Path(endstop.__file__).is_relative_to(folder), endstop.__file__
        return asyncio.run(record_missing(version, Path(folder)))
    with tempfile.TemporaryDirectory() as scratch:
        path = os.pathsep.join(map(str, (release.install(version, Path(scratch)), ROOT)))
        # Without -P, today's code in the working folder would come before the release.
        command = [sys.executable, "-P", "-u", "-m", "tests.upgrades.record", version, scratch]
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""A real Valkey or Redis on loopback. One on PATH is used, and otherwise Valkey is installed from conda-forge."""

import asyncio
import shutil
import subprocess

from endstop.server.ports import free_port
from tests.support.programs import from_conda_forge


def find_binary():
    found = shutil.which("valkey-server") or shutil.which("redis-server")
    return found or from_conda_forge("valkey", "valkey-server") / "valkey-server"


class Valkey:
    def __init__(self):
        self._binary, self._port, self._process = find_binary(), free_port(), None
        self.url = f"redis://127.0.0.1:{self._port}"

    async def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self._port), "--save", ""]
        self._process = await asyncio.create_subprocess_exec(self._binary, *options, stdout=subprocess.PIPE)
        while b"Ready to accept" not in (line := await self._process.stdout.readline()):
            assert line, "Valkey didn't start."

    async def kill(self):
        if self._process.returncode is None:
            self._process.kill()
        await self._process.wait()

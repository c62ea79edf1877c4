"""A real Valkey or Redis on loopback. One on PATH is used, and otherwise Valkey is installed from conda-forge."""

import asyncio
import shutil
import subprocess

from filelock import FileLock

from endstop.folders import cache_folder
from endstop.server.binary import INSTALLERS
from endstop.server.ports import free_port


class NoValkeyError(Exception):
    pass


def find_binary():
    if found := shutil.which("valkey-server") or shutil.which("redis-server"):
        return found
    prefix = cache_folder() / "valkey"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(prefix.with_suffix(".lock")):
        if not (prefix / "ready").exists():
            if not (installer := next(filter(None, map(shutil.which, INSTALLERS)), None)):
                raise NoValkeyError("There is no valkey-server or redis-server, and no conda installer to get one.")
            shutil.rmtree(prefix, ignore_errors=True)
            source = ["--override-channels", "--channel", "conda-forge", "valkey-server"]
            made = subprocess.run([installer, "create", "-yq", "--prefix", prefix, *source], capture_output=True)
            if made.returncode:
                raise NoValkeyError(f"Valkey couldn't be installed: {made.stderr.decode()[-500:]}")
            (prefix / "ready").touch()
    return prefix / "bin" / "valkey-server"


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

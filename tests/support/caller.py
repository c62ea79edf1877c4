"""Calling functions in another process, so that a release can be the client. Run as a module, this is that process."""

import asyncio
import importlib
import json
import sys

from tests.support.process import Parent, Process


class CallerProcess(Process):
    def __init__(self, folder, release=None):
        super().__init__([__name__], folder, release)

    async def call(self, function, *arguments):
        """Await a module's function there, one at a time. Its arguments and its result are JSON data."""
        self.writer.write(json.dumps([function.__module__, function.__name__, arguments]).encode() + b"\n")
        reply = await self.reader.readline()
        assert reply, f"{function.__name__} ended its process. The traceback is in stderr."
        return json.loads(reply)


async def main():
    parent = Parent()
    parent.ready()
    while line := await asyncio.to_thread(sys.stdin.readline):
        module, name, arguments = json.loads(line)
        parent.send(json.dumps(await getattr(importlib.import_module(module), name)(*arguments)))


if __name__ == "__main__":
    asyncio.run(main())

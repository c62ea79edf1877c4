"""The processes of one way to deploy: with Valkey, or without."""

import asyncio
from dataclasses import dataclass
from typing import Self

from benchmarks.chat import caller
from benchmarks.streams import servers
from benchmarks.support import agents
from benchmarks.support.process import Process
from benchmarks.support.rig import Rig
from endstop.server.ports import free_port
from tests.support.databases import new_namespace

QUEUE = "chat"


@dataclass
class Deployment:
    """It has a namespace and a database of its own, so that the server counts its actions apart."""

    rig: Rig
    name: str
    env: dict[str, str]

    @classmethod
    async def start(cls, rig: Rig, database_url: str, stream_url: str | None) -> Self:
        env = {"TEMPORAL_NAMESPACE": await new_namespace(rig.temporal), "ENDSTOP_DATABASE_URL": database_url}
        env |= {"ENDSTOP_STREAM_URL": stream_url} if stream_url else {}
        await rig.worker(QUEUE, agents.__name__, env=env)
        return cls(rig, "Valkey" if stream_url else "no Valkey", env)

    @property
    def namespace(self) -> str:
        return self.env["TEMPORAL_NAMESPACE"]

    async def caller(self, *, with_serve: bool, through: dict[str, str] | None = None) -> Process:
        """Start a `Caller`. `through` has the address at which "Python" and "serve" each reach Temporal."""

        def env(way: str) -> dict[str, str]:
            return self.env | ({"TEMPORAL_ADDRESS": through[way]} if through else {})

        port = free_port()
        starts = [self.rig.spawn(caller.__name__, QUEUE, str(port), env=env("Python"))]
        if with_serve:
            flags = (f"--port={port}", f"--task-queue={QUEUE}")
            starts.append(self.rig.spawn(servers.__name__, "api", *flags, env=env("serve")))
        return (await asyncio.gather(*starts))[0]

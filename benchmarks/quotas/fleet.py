"""Three workers on PostgreSQL, and the provider that they call."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from typing import Self

from benchmarks.quotas import agents, provider
from benchmarks.quotas.provider import Charge
from benchmarks.support.process import Process
from benchmarks.support.rig import Rig
from endstop import Client
from endstop.runs.archiving.archiver import LOOK_EVERY

QUEUE, WORKERS = "quotas", 3


@dataclass
class Fleet:
    rig: Rig
    client: Client
    provider: Process
    workers: list[Process]

    @classmethod
    async def start(cls, rig: Rig, database: str) -> Self:
        model = await rig.spawn(provider.__name__)
        rig.env |= model.greeting | {"ENDSTOP_DATABASE_URL": database}
        workers = await asyncio.gather(*(rig.worker(QUEUE, agents.__name__) for _ in range(WORKERS)))
        return cls(rig, Client(rig.temporal, task_queue=QUEUE, database=database), model, workers)

    async def charges(self, start: int = 0) -> list[Charge]:
        return [Charge(**each) for each in await self.provider.ask(start)]

    async def play(self, tenants: list[str], runs: int, calls: int) -> Counter[str]:
        """Start all the runs at once, and count their endings."""

        async def one(number: int) -> str:
            tenant = tenants[number % len(tenants)]
            run = await self.client.start("clerk", provider.prompt(tenant, number, calls), labels={"tenant": tenant})
            return (await run.result()).ending

        return Counter(await asyncio.gather(*map(one, range(runs))))

    async def kill(self, number: int) -> None:
        await self.workers[number % WORKERS].end()
        self.workers[number % WORKERS] = await self.rig.worker(QUEUE, agents.__name__)

    async def let_workers_catch_up(self) -> None:
        """They then know of a quota's change, and have written their last lines."""
        await asyncio.sleep(1.5 * LOOK_EVERY)

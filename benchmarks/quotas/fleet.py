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
from endstop.client import on_queue
from endstop.runs.archiving.archiver import LOOK_EVERY

QUEUE, WORKERS = "quotas", 3
Labels = dict[str, str] | None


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

    async def play(
        self, tenants: list[str], runs: int, calls: int, *, at_once: int, queue: str = QUEUE, labels: Labels = None
    ) -> Counter[str]:
        """Count the runs' endings."""
        client, places = on_queue(self.client, queue), asyncio.Semaphore(at_once)

        async def one(number: int) -> str:
            tenant = tenants[number % len(tenants)]
            task, own = provider.prompt(tenant, number, calls), {"tenant": tenant} | (labels or {})
            async with places:
                return (await (await client.start("clerk", task, labels=own)).result()).ending

        return Counter(await asyncio.gather(*map(one, range(runs))))

    async def kill(self, number: int) -> None:
        await self.workers[number % WORKERS].end()
        self.workers[number % WORKERS] = await self.rig.worker(QUEUE, agents.__name__)

    async def let_workers_catch_up(self) -> None:
        """They then know of a quota's change, and have written their last lines."""
        await asyncio.sleep(1.5 * LOOK_EVERY)

"""Listing, usage, the inbox and cancelling, over many real runs and with no worker. Each answer is checked."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any
from unittest import mock

from temporalio import client as temporal
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest

from benchmarks.support.process import BenchmarkError
from benchmarks.support.report import figure, progress, table
from benchmarks.support.rig import Rig, open_rig
from benchmarks.tenants import agents
from endstop import Client
from endstop.runs.reading import replay

TENANTS, AT_ONCE, QUEUE = 100, 40, "many"
# Of each twenty of a tenant's runs: one waits, one has a sub-agent that waits, and one had a sub-agent.
KINDS = ("asking", "passing", "sending", *["answering"] * 17)
OWN_CALLS = {"asking": 1, "passing": 2, "sending": 3, "answering": 1}


async def report(runs: int) -> str:
    plan = [(KINDS[number // TENANTS % len(KINDS)], f"t{number % TENANTS}") for number in range(runs)]
    columns = []
    for namespace in ("default", "plain"):
        async with open_rig() as rig:
            client = await _client(rig, namespace)
            await _fill(rig, client, plan)
            with mock.patch.object(replay, "replay", side_effect=BenchmarkError("A run was replayed.")):
                columns.append(await _ask(client, plan))
    rows = [(name, *(figure(column[name]) for column in columns)) for name in columns[0]]
    head = ("seconds", "with search attributes", "without")
    return f"{runs:,} runs of {TENANTS} tenants, and their sub-agents\n\n{table(head, rows)}"


async def _client(rig: Rig, namespace: str) -> Client:
    if namespace != "default":
        request = RegisterNamespaceRequest(namespace=namespace, workflow_execution_retention_period={"seconds": 86_400})
        await rig.temporal.workflow_service.register_namespace(request)
    rig.env["TEMPORAL_NAMESPACE"] = namespace
    return Client(await temporal.Client.connect(rig.server.address, namespace=namespace), task_queue=QUEUE)


async def _fill(rig: Rig, client: Client, plan: list[tuple[str, str]]) -> None:
    worker, todo = await rig.worker(QUEUE, agents.__name__), enumerate(plan, 1)

    async def lane() -> None:
        for number, (agent, tenant) in todo:
            run = await client.start(agent, "Go.", labels={"tenant": tenant})
            if agent not in KINDS[:2]:
                (await run.result()).unwrap()
            if number % 1_000 == 0:
                progress(f"{number:,} runs")

    await asyncio.gather(*(lane() for _ in range(AT_ONCE)))
    waiting = sum(agent in KINDS[:2] for agent, _ in plan)
    open_runs = waiting + sum(agent == "passing" for agent, _ in plan)
    async with asyncio.timeout(600):  # The listing follows the runs.
        while (await client.temporal.count_workflows("ExecutionStatus = 'Running'")).count != open_runs or (
            await _count(client.pending()) != waiting
        ):
            await asyncio.sleep(1)
    await worker.end()


async def _ask(client: Client, plan: list[tuple[str, str]]) -> dict[str, float]:
    one, own = {"tenant": "t7"}, [agent for agent, tenant in plan if tenant == "t7"]
    everyone = [agent for agent, _ in plan]

    def rows(kinds: list[str]) -> int:
        return len(kinds) + kinds.count("passing") + kinds.count("sending")

    def waiting(kinds: list[str]) -> int:
        return kinds.count("asking") + kinds.count("passing")

    async def calls(**options: Any) -> int:
        return sum(row.usage.llm_calls for row in await client.usage(by="tenant", **options))

    async def cancelled() -> int:
        return len(await client.cancel(labels=one))

    questions: dict[str, tuple[Callable[[], Awaitable[int]], int]] = {
        "list all": (lambda: _count(client.list()), rows(everyone)),
        "list one tenant's": (lambda: _count(client.list(labels=one)), rows(own)),
        "usage by tenant": (calls, sum(map(OWN_CALLS.get, everyone))),
        "one tenant's usage": (lambda: calls(labels=one), sum(map(OWN_CALLS.get, own))),
        "the whole inbox": (lambda: _count(client.pending()), waiting(everyone)),
        "one tenant's inbox": (lambda: _count(client.pending(labels=one)), waiting(own)),
        "cancel one tenant's": (cancelled, waiting(own)),
    }
    seconds = {}
    for name, (ask, expected) in questions.items():
        began = time.monotonic()
        if (found := await ask()) != expected:
            raise BenchmarkError(f"{name}: {found}, where {expected} is right.")
        seconds[name] = time.monotonic() - began
    progress(str(seconds))
    return seconds


async def _count(items: AsyncIterator[Any]) -> int:
    return sum([1 async for _ in items])

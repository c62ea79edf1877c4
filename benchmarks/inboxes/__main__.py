"""Many tabs of the console, on a server that allows Temporal's default of ten listings a second.

The tabs of each row open at the same moment, and every answer is checked. The runs' model is scripted. It exits with 1
if any reply takes a second or more.
"""

import argparse
import asyncio
import itertools
import statistics
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path

import aiohttp

from benchmarks.inboxes import api
from benchmarks.inboxes.tabs import Owned, bearer, tab
from benchmarks.support.process import BenchmarkError
from benchmarks.support.report import figure, machine, progress, table
from benchmarks.support.rig import Rig, launch, open_rig
from benchmarks.support.server import TUNED
from benchmarks.tenants import agents
from tests.support import release

SETTINGS = TUNED | {"frontend.namespaceRPS.visibility": "10"}
SCREENS = ("inbox", "runs and totals", "chat")
TARGET = 1.0
FLOOD = 30
QUEUE = "inboxes"


async def fill(rig: Rig, options: argparse.Namespace) -> dict[str, Owned]:
    """Give each tenant a conversation, some runs that await approval, and some that have ended."""
    worker, client = await rig.worker(QUEUE, agents.__name__), rig.client(QUEUE)
    owned = {f"t{number}": Owned() for number in range(options.tabs)}

    async def one(tenant: str, own: Owned) -> None:
        chat = client.conversation(f"chat-{tenant}", "answering", labels={"tenant": tenant})
        await (await chat.send("Hello.")).result()
        own.chats.add(chat.id)
        for agent in ["asking"] * options.waiting + ["answering"] * options.ended:
            run = await client.start(agent, "Go.", labels={"tenant": tenant})
            (own.waiting if agent == "asking" else own.runs).add(run.id)
            if agent == "answering":
                await run.result()
        own.runs |= own.chats | own.waiting

    await asyncio.gather(*itertools.starmap(one, owned.items()))
    async with asyncio.timeout(300):  # The listing follows the runs.
        for state, each in (("idle", 1), ("needs_approval", options.waiting), ("ended", options.ended)):
            while (await rig.temporal.count_workflows(f"EndstopState = '{state}'")).count != each * options.tabs:
                await asyncio.sleep(0.5)
    await worker.end()
    fields = ("runs", "waiting", "chats")
    everything = Owned(*(set().union(*(getattr(own, name) for own in owned.values())) for name in fields))
    return owned | {api.OPERATOR: everything}


@asynccontextmanager
async def flood(http: aiohttp.ClientSession) -> AsyncIterator[None]:
    """One more tenant keeps many listings going. Each asks for another time, so none can be shared."""

    async def ask(number: int) -> None:
        query = {"until": (datetime.now(UTC) + timedelta(hours=number)).isoformat()}
        while True:
            async with http.get("/v1/runs", params=query, headers=bearer("loud")) as response:
                await response.read()

    tasks = [asyncio.create_task(ask(number)) for number in range(FLOOD)]
    await asyncio.sleep(1)
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()


async def main(options: argparse.Namespace) -> int:
    rows, slowest = [], 0.0
    async with open_rig(settings=SETTINGS) as rig:
        owned = await fill(rig, options)
        tenants = [name for name in owned if name != api.OPERATOR]
        callers = {"one operator": [api.OPERATOR] * options.tabs, "a tenant each": tenants}
        cases = [(screen, who, False) for screen in SCREENS for who in callers] + [("inbox", "a tenant each", True)]
        with tempfile.TemporaryDirectory() as folder:
            if options.release:
                installed = release.install("0.2.0", Path(folder))
                rig.env |= {"PYTHONSAFEPATH": "1", "PYTHONPATH": f"{installed}:{Path(__file__).parents[2]}"}
            served = (await rig.spawn(api.__name__)).greeting
            if options.release and not served["code"].startswith(folder):
                raise BenchmarkError(f"The API runs the code in {served['code']}, which isn't the release's.")
            async with aiohttp.ClientSession(served["url"], connector=aiohttp.TCPConnector(limit=0)) as http:
                # The app connects at its first request, which `endstop serve` does before it listens.
                (await http.get("/v1/runs/none", headers=bearer(api.OPERATOR))).release()
                for screen, who, is_flooded in cases:
                    await asyncio.sleep(1)  # The server's allowance fills up again.
                    async with flood(http) if is_flooded else nullcontext():
                        tabs = (tab(http, token, owned[token], screen, options.seconds) for token in callers[who])
                        took = [seconds for each in await asyncio.gather(*tabs) for seconds in each]
                    whose = f"{who}, beside a tenant's flood" if is_flooded else who
                    verdict = "" if max(took) < TARGET else "MISS"
                    rows.append((screen, whose, len(took), figure(statistics.median(took)), figure(max(took)), verdict))
                    slowest = max(slowest, *took)
                    progress(" ".join(map(str, rows[-1])))
    runs = f"Each tenant has {1 + options.waiting + options.ended} runs, of which {options.waiting} await approval."
    head = (f"{options.tabs} tabs of", "opened by", "replies", "median (s)", "slowest (s)", "")
    print(f"{runs}\n\n{table(head, rows)}\n\nOn {await machine()}.")
    return int(slowest >= TARGET)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.inboxes", description=__doc__.partition("\n")[0])
    parser.add_argument("--tabs", type=int, default=15)
    parser.add_argument("--waiting", type=int, default=4, help="runs of each tenant that await approval")
    parser.add_argument("--ended", type=int, default=25, help="runs of each tenant that have ended")
    parser.add_argument("--seconds", type=float, default=10, help="for which each screen stays open")
    parser.add_argument("--release", action="store_true", help="serve the API of release 0.2.0")
    launch(main(parser.parse_args()))

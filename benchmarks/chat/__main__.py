"""The path of a chat message, beside a bare workflow with one activity: its latency, and what it asks of Temporal.

    text      from sending a message to its first text on a stream that is open, with an instant provider
    result    from the end of a long reply to `turn.result()`, and that message's actions
    actions   the server's own count for a message with no tool, which is sent and awaited
    watching  the same as `result` while a stream is open
    idle      the requests that an idle stream makes, as a relay in front of Temporal counts them

The worker, the caller and `endstop serve` are processes of their own, with PostgreSQL. The provider is scripted, and
is reached through the real SDK. No timed or counted message is its conversation's first. The round trips are timed
alone, and all that mostly waits then runs side by side. It exits with 1 if a target is missed.
"""

import argparse
import asyncio
import secrets
from contextlib import AsyncExitStack
from pathlib import Path

from benchmarks.chat import report
from benchmarks.chat.deployment import Deployment
from benchmarks.chat.measures import BARE_QUEUE, WAYS, Measures
from benchmarks.compare.workers import floor
from benchmarks.support import paced_provider
from benchmarks.support.process import Process
from benchmarks.support.report import machine
from benchmarks.support.rig import launch, open_rig
from benchmarks.support.server import SERVERS
from tests.support.postgres import Postgres
from tests.support.valkey import Valkey

PARTS = ("text", "result", "actions", "watching", "idle")
VALKEY = ("without", "with")


async def measure(measures: Measures, deployments: list[Deployment]) -> None:
    options, only = measures.options, set(measures.options.only)
    with_serve = "text" in only and "serve" in options.ways
    callers = await asyncio.gather(*(each.caller(with_serve=with_serve) for each in deployments if only != {"idle"}))
    if only & {"text", "result", "watching"}:
        named = {each.name: caller for each, caller in zip(deployments, callers, strict=True)}
        await measures.round_trips(named if "text" in only else {})

    async def trials(deployment: Deployment, caller: Process) -> None:
        for repeat in range(options.repeats):
            if "actions" in only:
                await measures.instant_replies(deployment, caller, repeat)
            if only & {"result", "watching"}:
                await measures.long_replies(deployment, caller, repeat, is_watched=False)
            if "watching" in only:
                await measures.long_replies(deployment, caller, repeat, is_watched=True)

    async def bare_trials() -> None:
        for _ in range(options.repeats if "actions" in only else 0):
            await measures.bare_actions()

    async with AsyncExitStack() as stack:
        for each in deployments if "idle" in only else ():
            await stack.enter_async_context(measures.idle_streams(each))
        await asyncio.gather(bare_trials(), *map(trials, deployments, callers))


async def main(options: argparse.Namespace) -> int:
    async with AsyncExitStack() as stack:
        postgres = stack.enter_context(Postgres(is_durable=True))
        stream_urls: list[str | None] = [None] if "without" in options.valkey else []
        if "with" in options.valkey:
            await (valkey := Valkey()).start()
            stack.push_async_callback(valkey.kill)
            stream_urls.append(valkey.url)
        rig = await stack.enter_async_context(open_rig(options.keep, SERVERS[options.server]))
        provider, _ = await asyncio.gather(rig.spawn(paced_provider.__name__), rig.spawn(floor.__name__, BARE_QUEUE))
        rig.env |= provider.greeting | {"ENDSTOP_API_TOKEN": secrets.token_hex()}
        deployments = await asyncio.gather(
            *(Deployment.start(rig, postgres.new_database(), url) for url in stream_urls)
        )
        await measure(measures := Measures(rig, provider, options), deployments)
    targets, server = report.targets(measures), f"On {await machine()}, with {options.server} settings."
    print(*filter(None, (targets, report.actions_by_kind(measures), server)), sep="\n\n")
    return int(report.MISSED in targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        "python -m benchmarks.chat", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=list(PARTS))
    add("--valkey", nargs="+", choices=VALKEY, default=list(VALKEY))
    add("--ways", nargs="+", choices=WAYS, default=list(WAYS), help="how `text` and `idle` open their streams")
    add("--server", choices=SERVERS, default="tuned", help="the local server's settings, or Temporal's own")
    add("--repeats", type=int, default=3)
    add("--messages", type=int, default=20, help="instant replies in each trial; at least 2")
    add("--replies", type=int, default=5, help="long replies in each trial")
    add("--reply-seconds", type=float, default=10)
    add("--idle-seconds", type=float, default=120)
    add("--keep", type=Path, help="a new folder in which to keep the processes' logs")
    launch(main(parser.parse_args()))

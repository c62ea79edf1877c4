"""Seeded runs under every fault that we know, checked from outside.

Real worker processes serve the runs on a real server, over all three wire formats. The provider is scripted: it
paces its replies, misbehaves, goes down and reaches its rate limit. Workers are killed, drained, frozen and deployed
without some of the code, a tool keeps them busy, and one joins with a wrong key. The server is killed, restarted and
throttled. Callers cancel, steer, pause, approve and deny. Some runs have sub-agents or a small window, and many
continue as new every few steps.
Among the runs are conversations, here called chats. Several clients race to queue, steer and interrupt in each, send
some ids twice, and race its closing. Half of the chats are handed from agent to agent.
There are trips too: runs whose tools have undos, and that end in an error or a cancel. Each is undone, by itself or
by two clients at once. Some are retried, by both clients, and some are forked.

The seed fixes each run's plan, the provider's reply to its Nth request, and the order of the process faults.
It can't fix the timing, so the same seed meets other races each time. The checks read the provider's log, the
tools' own log and what each caller was told. A run's journal is read only to learn what became of a result or a
reply that those logs show as missing. Then every history is replayed. A violation makes the exit status 1.
"""

import argparse
import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from temporalio import client as temporal

from benchmarks.chaos import (
    chat_checks,
    chat_plan,
    evidence,
    histories,
    losses,
    plan,
    rate_limit,
    receipt,
    sabotage,
    trip_checks,
    trip_plan,
    wrong_key,
)
from benchmarks.chaos.caller import Caller
from benchmarks.chaos.chat_model import ChatModel, chat_of
from benchmarks.chaos.chatters import Chatters
from benchmarks.chaos.fleet import QUEUE, Fleet
from benchmarks.chaos.model import Model
from benchmarks.chaos.timeline import KINDS, Timeline
from benchmarks.chaos.travellers import Travellers
from benchmarks.chaos.trip_model import TripModel, trip_of
from benchmarks.support import tool_log
from benchmarks.support.report import progress
from benchmarks.support.rig import launch, open_rig
from endstop import Client
from tests.support.provider import Provider, Request, Step

RUNS_PER_FAULT = 25
RUNS_PER_CHAT = 10
RUNS_PER_TRIP = 10
READERS = 8

Attendant = Caller | Chatters | Travellers


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--runs", type=int, default=500)
    add("--chats", type=int, help=f"conversations, by default one for {RUNS_PER_CHAT} runs")
    add("--trips", type=int, help=f"runs to undo, retry and fork, by default one for {RUNS_PER_TRIP} runs")
    add("--seed", type=int, default=1)
    add("--workers", type=int, default=3)
    add("--at-once", type=int, default=60, help="runs, chats and trips in flight")
    add("--faults", type=int, help=f"by default one for {RUNS_PER_FAULT} runs, and at least one of each kind")
    add("--patience", type=float, default=120, help="seconds with no request after which a run has hung")
    add("--time-limit", type=float, default=1200, help="seconds after which every open run has hung")
    add("--sabotage", nargs="+", default=[], choices=sabotage.SABOTAGES, help="break what these checks guard")
    add("--keep", type=Path, help="a new folder in which to keep the database and the logs")
    add("--json", type=Path, help="a file for the receipt")
    options = parser.parse_args()
    if options.chats is None:
        options.chats = options.runs // RUNS_PER_CHAT
    if options.trips is None:
        options.trips = options.runs // RUNS_PER_TRIP
    if min(options.runs, options.workers, options.at_once) < 1 or min(options.seed, options.chats, options.trips) < 0:
        parser.error("--runs, --workers and --at-once must be positive, and no other number may be negative")
    if options.faults is None:
        options.faults = max(len(KINDS), options.runs // RUNS_PER_FAULT)
    return options


def mingle(callers: list[Caller], *longer: Sequence[Attendant]) -> list[Attendant]:
    """Chats and trips take longer, so the last begins well before the last run, while there are faults to come."""
    places: list[tuple[float, Attendant]] = [(at / len(callers), each) for at, each in enumerate(callers)]
    places += [(0.8 * at / len(kind), each) for kind in longer for at, each in enumerate(kind)]
    return [each for _, each in sorted(places, key=lambda place: place[0])]


async def storm(callers: list[Attendant], fleet: Fleet, options: argparse.Namespace) -> None:
    waiting, done = iter(callers), 0

    async def attend() -> None:
        nonlocal done
        for caller in waiting:
            await caller.attend(caller.plan.patience or options.patience)
            if (done := done + 1) % 100 == 0:
                progress(f"{done:,} runs, chats and trips, {fleet.faults.total()} process faults")

    with suppress(TimeoutError):
        async with asyncio.timeout(options.time_limit), asyncio.TaskGroup() as group:
            group.create_task(fleet.harass(options.faults, lambda: done / len(callers)))
            for _ in range(options.at_once):
                group.create_task(attend())
    fleet.inspect()


async def read_journals(runs: list[evidence.Evidence]) -> None:
    waiting = (run for run in runs if run.caller.result and losses.needs_journal(run))

    async def read() -> None:
        for run in waiting:
            run.journals = await run.caller.journals()

    await asyncio.gather(*(read() for _ in range(READERS)))


async def main(options: argparse.Namespace) -> int:
    began = time.monotonic()
    plans = [sabotage.bait(plan.draw(options.seed, number), options.sabotage) for number in range(options.runs)]
    model = Model(plans, timeline := Timeline())
    drawn = (chat_plan.draw(options.seed, number) for number in range(options.chats))
    chat_plans = [sabotage.bait_chat(each, options.sabotage) for each in drawn]
    chat_model = ChatModel(chat_plans, timeline)
    trip_plans = [sabotage.bait_trip(trip_plan.draw(options.seed, at), options.sabotage) for at in range(options.trips)]
    trip_model = TripModel(trip_plans, timeline)

    def respond(request: Request) -> Step:
        if wrong_key.is_refused(request):
            return wrong_key.refusal()
        return (chat_model if chat_of(request) else trip_model if trip_of(request) else model)(request)

    with Provider(respond=respond) as provider:
        provider.limit = rate_limit.Limits(timeline)
        async with open_rig(options.keep) as rig:
            rig.env |= provider.env | {sabotage.VARIABLE: " ".join(options.sabotage)}
            client, fleet = rig.client(QUEUE), Fleet(rig, options.workers, options.seed, timeline)
            callers = [Caller(client, each, model.seen[each.id]) for each in plans]
            # Each sender has a connection of its own, as the replicas of a service would.
            senders = [
                Client(await temporal.Client.connect(rig.server.address), task_queue=QUEUE) for _ in chat_plan.SENDERS
            ]
            chatters = [Chatters(senders, each, chat_model.heard[each.id]) for each in chat_plans]
            travellers = [Travellers(senders, each, trip_model.asked[each.id]) for each in trip_plans]
            await fleet.start()
            await storm(mingle(callers, chatters, travellers), fleet, options)
            await rig.server.start()  # The time limit may have passed in an outage.
            # A request that the rate limit refused never reached the model, and must count in no budget.
            refused = set(map(id, provider.refusals))
            requests = [each for each in provider.requests if id(each) not in refused]
            model.faults["refused by the rate limit"] = len(refused)
            model.faults["refused for a wrong key"] = sum(map(wrong_key.is_refused, requests))
            requests = [each for each in requests if not wrong_key.is_refused(each)]
            model.note_cut(provider.disconnects)
            runs = evidence.gather(callers, requests, log := tool_log.read(rig.folder), timeline)
            chats = chat_checks.gather(chatters, requests, log)
            trips = trip_checks.gather(travellers, requests, log, timeline)
            await read_journals(runs)
            await rig.end_processes()
            stored = await histories.examine(rig.temporal)

    broken = f", sabotaged: {', '.join(options.sabotage)}" if options.sabotage else ""
    made = receipt.Receipt(
        f"{options.runs:,} runs, {options.chats:,} chats and {options.trips:,} trips on {options.workers} workers "
        f"in {time.monotonic() - began:.0f} s, scripted provider, seed {options.seed}{broken}",
        receipt.counts(runs, fleet, model, stored)
        | receipt.chat_counts(chats, chat_model, stored)
        | receipt.trip_counts(trips, trip_model, stored),
        receipt.violations(runs, chats, trips, requests, fleet, stored),
    )
    print(made)
    if options.json:
        options.json.write_text(json.dumps(asdict(made), indent=2))
    return 1 if made.violations else 0


if __name__ == "__main__":
    launch(main(parse()))

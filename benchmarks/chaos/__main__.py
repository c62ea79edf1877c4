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
The workers have PostgreSQL, which is stopped for a while, and a webhook whose receiver often fails. Two runs in three
are encrypted, and a few are terminated. `books/` checks the ledger, the archive and the notifications.
A few more runs belong to tenants whose quotas pay for only half of what they want.

The seed fixes each run's plan, the provider's reply to its Nth request, and the order of the process faults.
It can't fix the timing, so the same seed meets other races each time. The checks read the provider's log, the
tools' own log and what each caller was told. A run's journal is read only to learn what became of a result or a
reply that those logs show as missing. Then every history is replayed. A violation makes the exit status 1.
"""

import argparse
import asyncio
import json
import sqlite3
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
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
    quotas,
    rate_limit,
    receipt,
    sabotage,
    trip_checks,
    trip_plan,
    wrong_key,
)
from benchmarks.chaos.books import telling
from benchmarks.chaos.books.audit import Audit
from benchmarks.chaos.books.bill import BillingProvider
from benchmarks.chaos.books.families import CONVERTER, number_of
from benchmarks.chaos.caller import Caller
from benchmarks.chaos.chat_model import ChatModel, chat_of
from benchmarks.chaos.chatters import Chatters
from benchmarks.chaos.fleet import QUEUE, Fleet
from benchmarks.chaos.model import Model
from benchmarks.chaos.timeline import KINDS, NO_DATABASE, Timeline
from benchmarks.chaos.travellers import Travellers
from benchmarks.chaos.trip_model import TripModel, trip_of
from benchmarks.support import tool_log
from benchmarks.support.report import progress
from benchmarks.support.rig import Rig, launch, open_rig
from endstop import Client
from tests.support.postgres import Postgres
from tests.support.provider import Request, Step
from tests.support.receiver import SECRET, receiving

RUNS_PER_FAULT = 25
RUNS_PER_CHAT = 10
RUNS_PER_TRIP = 10
RUNS_PER_TERMINATED = 25
RUNS_PER_TENANT = 50
READERS = 8

Attendant = Caller | Chatters | Travellers


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--runs", type=int, default=500)
    add("--chats", type=int, help=f"conversations, by default one for {RUNS_PER_CHAT} runs")
    add("--trips", type=int, help=f"runs to undo, retry and fork, by default one for {RUNS_PER_TRIP} runs")
    add("--terminated", type=int, help=f"more runs, by default one for {RUNS_PER_TERMINATED} runs")
    add("--tenants", type=int, help=f"under quotas, with runs of their own, by default one for {RUNS_PER_TENANT} runs")
    add("--outage", type=float, default=60, help="seconds for which the database is stopped, at the first kill")
    add("--seed", type=int, default=1)
    add("--workers", type=int, default=3)
    add("--at-once", type=int, default=60, help="runs, chats and trips in flight")
    add("--faults", type=int, help=f"by default one for {RUNS_PER_FAULT} runs, and at least one of each kind")
    add("--patience", type=float, default=120, help="seconds with no request after which a run has hung")
    add("--time-limit", type=float, default=1200, help="seconds after which every open run has hung")
    add("--sabotage", nargs="+", default=[], choices=sabotage.SABOTAGES, help="break what these checks guard")
    add("--keep", type=Path, help="a new folder in which to keep the histories, the times of the faults and the logs")
    add("--json", type=Path, help="a file for the receipt")
    options = parser.parse_args()
    if options.chats is None:
        options.chats = options.runs // RUNS_PER_CHAT
    if options.trips is None:
        options.trips = options.runs // RUNS_PER_TRIP
    if options.terminated is None:
        options.terminated = options.runs // RUNS_PER_TERMINATED
    if options.tenants is None:
        options.tenants = options.runs // RUNS_PER_TENANT
    others = options.seed, options.tenants, options.chats, options.trips, options.terminated, options.outage
    if min(options.runs, options.workers, options.at_once) < 1 or min(others) < 0:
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


async def connect(rig: Rig) -> Client:
    connected = await temporal.Client.connect(rig.server.address, data_converter=CONVERTER)
    where = {"artifacts": rig.env["ENDSTOP_ARTIFACTS"], "database": rig.env["ENDSTOP_DATABASE_URL"]}
    return Client(connected, task_queue=QUEUE, **where)


def keep_evidence(folder: Path, timeline: Timeline) -> None:
    """A server that is started on the folder `histories` has the runs as the storm left them."""
    (folder / "histories").mkdir()
    with closing(sqlite3.connect(folder / "server" / "temporal.db")) as database:
        database.execute("VACUUM INTO ?", [str(folder / "histories" / "temporal.db")])
    (folder / "faults.json").write_text(json.dumps([asdict(each) for each in timeline.spells], indent=1))


def audit_of(client: Client, postgres: Postgres, families: list[str], sabotages: list[str]) -> Audit:
    """No trip is deleted, since its retry and its fork would stay, with its text."""
    if sabotages:  # Most of the others leave a run that never ends, or that can't be read.
        families = [id for id in families if sabotage.dealt_to(id, sabotages) in sabotage.OF_BOOKS]
        doomed = [id for id in families if sabotage.dealt_to(id, sabotages) == "deleted"]
    else:
        doomed = [id for id in families if number_of(id) % 7 == 1 and not trip_plan.is_trip(id)]
    return Audit(client, postgres, set(families), doomed)


async def main(options: argparse.Namespace) -> int:
    began = time.monotonic()
    plans = [sabotage.bait(plan.draw(options.seed, number), options.sabotage) for number in range(options.runs)]
    cut_off = [plan.draw_terminated(options.seed, options.runs + number) for number in range(options.terminated)]
    places = range(options.tenants * quotas.RUNS_PER_TENANT)
    capped = [quotas.draw(options.seed, options.runs + options.terminated + place, place) for place in places]
    model = Model(plans + cut_off + capped, timeline := Timeline())
    drawn = (chat_plan.draw(options.seed, number) for number in range(options.chats))
    chat_plans = [sabotage.bait_chat(each, options.sabotage) for each in drawn]
    chat_model = ChatModel(chat_plans, timeline)
    trip_plans = [sabotage.bait_trip(trip_plan.draw(options.seed, at), options.sabotage) for at in range(options.trips)]
    trip_model = TripModel(trip_plans, timeline)

    flaky = telling.flaky() if options.faults else lambda earlier: 204

    def respond(request: Request) -> Step:
        if wrong_key.is_refused(request):
            return wrong_key.refusal()
        return (chat_model if chat_of(request) else trip_model if trip_of(request) else model)(request)

    with BillingProvider(respond=respond) as provider, Postgres() as postgres:
        provider.limit = rate_limit.Limits(timeline)
        async with open_rig(options.keep) as rig, receiving(flaky) as receiver:
            rig.env |= provider.env | {sabotage.VARIABLE: " ".join(options.sabotage)}
            rig.env |= {"BENCHMARK_RECEIVER": receiver.url, "ENDSTOP_WEBHOOK_SECRET": SECRET}
            rig.env |= {"ENDSTOP_DATABASE_URL": postgres.new_database(), "ENDSTOP_ARTIFACTS": str(rig.folder / "files")}
            client = await connect(rig)
            fleet = Fleet(rig, options.workers, options.seed, timeline, postgres, options.outage)
            terminated = [Caller(client, each, model.seen[each.id]) for each in cut_off]
            callers = [Caller(client, each, model.seen[each.id]) for each in plans]
            spenders = [Caller(client, each, model.seen[each.id]) for each in capped]
            # Each sender has a connection of its own, as the replicas of a service would.
            senders = [await connect(rig) for _ in chat_plan.SENDERS]
            chatters = [Chatters(senders, each, chat_model.heard[each.id]) for each in chat_plans]
            travellers = [Travellers(senders, each, trip_model.asked[each.id]) for each in trip_plans]
            await quotas.set_caps(client, plans + capped)
            await fleet.start()
            await storm(everyone := mingle(callers, chatters, travellers, terminated, spenders), fleet, options)
            await rig.server.start()  # The time limit may have passed in an outage.
            await asyncio.to_thread(postgres.start)
            progress(f"The storm is over after {time.monotonic() - began:.0f} s")
            # A request that the rate limit refused never reached the model, and must count in no budget.
            refused = set(map(id, provider.refusals))
            requests = [each for each in provider.requests if id(each) not in refused]
            model.faults["refused by the rate limit"] = len(refused)
            model.faults["refused for a wrong key"] = sum(map(wrong_key.is_refused, requests))
            requests = [each for each in requests if not wrong_key.is_refused(each)]
            model.note_cut(provider.disconnects)
            runs = evidence.gather(callers + spenders, requests, log := tool_log.read(rig.folder), timeline)
            chats = chat_checks.gather(chatters, requests, log)
            trips = trip_checks.gather(travellers, requests, log, timeline)
            await read_journals(runs)
            audit = audit_of(client, postgres, [each.plan.id for each in everyone], options.sabotage)
            await audit.wait_for_database(options.patience)
            fleet.inspect()
            await rig.end_processes()
            stored = await histories.examine(client.temporal)
            if options.keep:  # The audit deletes every history.
                keep_evidence(rig.folder, timeline)
            await audit.check(provider.bill, receiver, timeline)
    audit.counts["ledger"]["requests while the database was stopped"] = sum(
        bool(timeline.between(each.at, each.at, NO_DATABASE)) for each in provider.bill
    )
    audit.counts["endings of the runs to terminate"] = Counter(each.result.ending for each in terminated if each.result)

    broken = f", sabotaged: {', '.join(options.sabotage)}" if options.sabotage else ""
    made = receipt.Receipt(
        f"{options.runs:,} runs, {options.chats:,} chats and {options.trips:,} trips on {options.workers} workers "
        f"in {time.monotonic() - began:.0f} s, scripted provider, seed {options.seed}{broken}",
        receipt.counts(runs, fleet, model, stored)
        | receipt.chat_counts(chats, chat_model, stored)
        | receipt.trip_counts(trips, trip_model, stored)
        | {heading: dict(tally) for heading, tally in audit.counts.items()},
        receipt.violations(runs, chats, trips, requests, fleet, stored)
        + receipt.of_terminated(terminated)
        + [receipt.Violation(*each) for each in (*audit.violations, *quotas.check(plans + capped, provider.bill))],
    )
    print(made)
    if options.json:
        options.json.write_text(json.dumps(asdict(made), indent=2))
    return 1 if made.violations else 0


if __name__ == "__main__":
    launch(main(parse()))

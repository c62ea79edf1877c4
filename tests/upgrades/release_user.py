"""What a user's program does, on a release or on today's code. It uses only the first release's public names."""

import asyncio
import uuid
from contextlib import AsyncExitStack, suppress

from endstop import Client, Worker
from endstop.batch import run_batch
from tests.support.runs import journal, seen
from tests.upgrades.release_agents import desk, page, remembering, sorter
from tests.upgrades.release_runs import RUNS, task


async def start(name):
    """Start a scenario's run, take it to where the release leaves it, and give its id."""
    client, scenario = await Client.connect(), RUNS[name]
    agent = desk.with_(**scenario.changes) if scenario.changes else desk.name
    run = await client.start(agent, task(name) + "." * scenario.padding, id=f"{name}-{uuid.uuid4().hex[:8]}")
    if scenario.until:
        async with asyncio.timeout(120):
            await scenario.until(run, client)
    return run.id


async def start_all(names):
    # The release's worker stops heartbeating when it is flooded, and a step that it loses derails the script.
    places = asyncio.Semaphore(4)

    async def in_turn(name):
        async with places:
            return await start(name)

    return await side_by_side({name: in_turn(name) for name in names})


async def read(id):
    """All that a client can read of a run and its sub-agents, as JSON data."""
    run = (await Client.connect()).get(id)
    status, events = await run.status(), await journal(run)
    return {
        "status": status.model_dump(mode="json"),
        "events": dump(events),
        "transcript": dump(await run.transcript()),
        "pending": dump(await run.pending()),
        "result": (await run.result()).model_dump(mode="json") if status.state == "ended" else None,
        "sub_agents": [await read(event.run_id) for event in events if event.type == "sub_agent_started"],
    }


async def read_all(ids):
    return await side_by_side({name: read(id) for name, id in ids.items()})


async def start_and_approve(input, by_name):
    client = await Client.connect()
    run = await client.start(desk.name if by_name else desk.with_(instructions="Be kind."), input)
    await seen(run, "asked")
    [pending] = await run.pending()
    assert await run.approve(pending.id, {"cents": 9})
    await run.result()
    return await read(run.id)


async def remember(database, customer, inputs):
    client, agent = await Client.connect(), remembering(database)
    async with Worker(client, [agent], heartbeat_timeout=30):
        for input in inputs:
            result = await (await client.start(agent, input, context={"customer": customer})).result()
            assert (result.ending, result.warnings) == ("success", ())


async def remember_a_large_result(database):
    client, agent = await Client.connect(), remembering(database).with_(tools=[page])
    async with Worker(client, [agent], heartbeat_timeout=30):
        return (await (await client.start(agent, "The kettle leaks.", context={"customer": "c7"})).result()).run_id


async def recall(database, customer, query):
    agent, context = remembering(database), {"customer": customer}
    return {"memory": agent.memory.recall(context, query), "feedback": dump(agent.feedback.examples(context, query))}


async def work_through(names, out, own_worker, on_progress=None):
    """Run a batch, one item at a time: on its own worker, or by name on a shared one."""
    agent = sorter if own_worker else sorter.name
    return await run_batch(
        await Client.connect(),
        agent,
        map(task, names),
        out=out,
        concurrency=1,
        own_worker=own_worker,
        on_progress=on_progress,
    )


async def leave_a_batch(names, out, own_worker):
    """Stop the batch when a run waits for an approval, and give that run's id."""
    client, receipts = await Client.connect(), []
    async with AsyncExitStack() as stack:
        if not own_worker:
            await stack.enter_async_context(Worker(client, [sorter], heartbeat_timeout=30))
        working = asyncio.create_task(work_through(names, out, own_worker, receipts.append))
        while not working.done():
            async for run in client.list(agent=sorter.name):
                if receipts and run.id.startswith(receipts[0].batch) and await client.get(run.id).pending():
                    working.cancel()
                    with suppress(asyncio.CancelledError):
                        await working
                    return run.id
            await asyncio.sleep(0.2)
    raise AssertionError(f"No run waited for an approval: {working.result()}")


def dump(records):
    return [record.model_dump(mode="json") for record in records]


async def side_by_side(work):
    """Await a dict's values. A failure names its key."""

    async def named(name):
        try:
            return await work[name]
        except Exception as error:
            error.add_note(f"In the run {name!r}.")
            raise

    async with asyncio.TaskGroup() as group:
        tasks = {name: group.create_task(named(name)) for name in work}
    return {name: each.result() for name, each in tasks.items()}

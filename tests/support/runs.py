"""Looking at runs from a test."""

import asyncio

from endstop import ToolResult

BILLED = {
    "workflow_execution_signaled": "signal",
    "workflow_properties_modified": "memo",
    "upsert_workflow_search_attributes": "search attributes",
    "marker_recorded": "marker",
    "timer_started": "timer",
}
QUIET_TURN = ["endstop.CallModel", "memo", "signal"]


async def seen(run, type, count=1):
    """The `count`th event of this type, once it has happened."""
    async with asyncio.timeout(90):
        async for event in run.events():
            count -= event.type == type
            if not count:
                return event
    raise AssertionError(f"The run ended with no {type}: {await run.result()}")


async def item_id(run, call_id):
    """The id of the item that is open about this call."""
    [id] = [item.id for item in await run.pending() if item.call_id == call_id]
    return id


async def happened(client, run_id, kind, count=1):
    """Wait until the run's current execution has so many history events of this kind."""
    async with asyncio.timeout(90):
        async for event in client.temporal.get_workflow_handle(run_id).fetch_history_events(wait_new_event=True):
            if not (count := count - event.HasField(f"{kind}_event_attributes")):
                return
    raise AssertionError(f"The run ended with too few of {kind}.")


async def journal(run, type=None):
    return [event async for event in run.events(follow=False) if type in (None, event.type)]


async def results(run):
    return [message for message in await run.transcript() if isinstance(message, ToolResult)]


async def statuses(run):
    return [result.status for result in await results(run)]


async def histories(client, run_id):
    """Every execution's history, the first one first."""
    found, execution = [], None
    while execution != "":
        found.insert(0, await client.temporal.get_workflow_handle(run_id, run_id=execution).fetch_history())
        execution = found[0].events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return found


async def history_bytes(client, run_id):
    return sum(event.ByteSize() for history in await histories(client, run_id) for event in history.events)


async def has_heartbeat(client, run):
    described = await client.temporal.get_workflow_handle(run.id).describe()
    return any(each.heartbeat_details.payloads for each in described.raw_description.pending_activities)


async def actions_of(client, chat, text):
    """Send a message and await its answer. Return what Temporal bills of the history that this added, sorted."""
    handle = client.temporal.get_workflow_handle(chat.id)
    before = len((await handle.fetch_history()).events)
    (await (await chat.send(text)).result()).unwrap()
    events = (await handle.fetch_history()).events[before:]
    kinds = (BILLED.get(event.WhichOneof("attributes").removesuffix("_event_attributes")) for event in events)
    activities = (event.activity_task_scheduled_event_attributes.activity_type.name for event in events)
    return sorted(filter(None, (*kinds, *activities)))

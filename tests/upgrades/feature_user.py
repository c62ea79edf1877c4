"""What a user's program does with the features of 0.2.0, on a release or on today's code, by public names alone."""

from endstop import Client, File
from endstop.testing import export
from tests.support.runs import happened, journal, seen
from tests.support.samples import image
from tests.upgrades import release_user
from tests.upgrades.release_user import dump


async def leave_a_conversation(id):
    """Its first turn has ended, its second is open at an approval, and a third message waits."""
    client = await Client.connect()
    chat = client.conversation(id, "front", context={"guest": 7})
    await (await chat.send(["I was charged twice.", File(data=image(), name="bill.png")], id="m1")).result()
    await seen(await chat.send("Refund it.", id="m2"), "asked")
    await chat.send("Thank you.", id="m3")
    await seen(client.get(id), "message_received", 3)


async def leave_a_failed_turn(id):
    chat = (await Client.connect()).conversation(id, "front")
    await (await chat.send("Book.", id="m1")).result()
    await (await chat.send("Book another.", id="m2")).result()


async def read_turn(id, message_id):
    turn = (await Client.connect()).conversation(id, "front").turn(message_id)
    return {"result": (await turn.result()).model_dump(mode="json"), "events": dump(await journal(turn))}


async def leave_a_run(id, until):
    """Start a run with a picture and a label, and leave it after the event `until`."""
    client = await Client.connect()
    run = await client.start("front", ["Go.", File(data=image(), name="room.png")], id=id, labels={"case": id})
    await (run.result() if until == "run_ended" else seen(run, until))


async def leave_a_sub_agent_waiting(id):
    client = await Client.connect()
    run = await client.start("front", "Go.", id=id)
    started = await seen(run, "sub_agent_started")
    await happened(client, id, "child_workflow_execution_started")  # Release 0.2.0 finds no run before that.
    await seen(client.get(started.run_id), "wait_started")


async def undo(id):
    return dump(await (await Client.connect()).get(id).undo())


async def save(id, path):
    await export((await Client.connect()).get(id), path)


async def schedule(id):
    client = await Client.connect()
    await client.schedule("front", "Close the books.", id=id, cron="0 3 1 1 *", context={"guest": 7})
    return await read_schedule(id)


async def read_schedule(id):
    return (await (await Client.connect()).get_schedule(id).describe()).model_dump(mode="json")


async def read(id):
    run = (await Client.connect()).get(id)
    extras = {"effects": dump(await run.effects()), "summary": (await run.summary()).model_dump(mode="json")}
    return await release_user.read(id) | extras


async def leave_two_turns(id):
    """With an agent of `release_agents`."""
    chat = (await Client.connect()).conversation(id, "helper")
    for message_id in ("m1", "m2"):
        await (await chat.send("Hi.", id=message_id)).result()

"""A short scene for each feature that 0.2.0 added, of which a release records real histories. The model is scripted.

Releases run this file, so it uses only public names. Each scene checks that it shows what its name says.
"""

import base64
import signal

from endstop import Budget, File
from tests.support.provider import call, calls, hang, http_error, refusal, say
from tests.support.runs import happened, histories, journal, seen, statuses
from tests.support.samples import image, pdf
from tests.upgrades.feature_agents import appears, front, marker, shop, triage

SCENES = {}
DONE, REFUND, BOOK = say("Done."), call("refund", cents=5), call("book", room="attic")
TO_BILLING, TO_FRONT = call("transfer_to_billing"), call("transfer_to_front")
DELEGATE = call("clerk", task="See to it.")
AGENTS = "tests.upgrades.feature_agents"
QUICK = {"heartbeat_interval": 0.2, "heartbeat_timeout": 2}


def feature(*script, agent=front, scenes=SCENES, **worker):
    """`script` is what the model says. `agent` is served with the options in `worker`, unless it is None."""

    def add(play):
        async def prepared(scene):
            scene.provider.script(*script)
            scene.agent = agent or front
            if agent:
                await scene.serve(agent, **worker)
            await play(scene)

        scenes[play.__name__] = prepared

    return add


async def endings(*runs):
    return [(await run.result()).ending for run in runs]


async def approve(run):
    await run.approve((await seen(run, "asked")).pending.id, by="manager")


async def close(scene, chat):
    await chat.close()
    await scene.client.get(chat.id).result()


# Conversations


@feature(REFUND.with_(thinking="Ask first."), DONE, DONE, DONE)
async def chat_queue(scene):
    chat = scene.chat(context={"guest": 1})
    await seen(first := await chat.send("One.", id="m1"), "asked")
    second, _ = await chat.send("Two.", id="m2"), await chat.send("Two.", id="m2")
    third = await scene.chat(context={"guest": 2}, allowed_tools=["look"]).send("Three.", id="m3")
    await approve(first)
    assert await endings(first, second, third) == ["success"] * 3
    await close(scene, chat)


@feature(REFUND, DONE)
async def chat_steer(scene):
    await seen(first := await (chat := scene.chat()).send("One."), "asked")
    second = await chat.send("Be brief.", when_busy="steer")
    await approve(first)
    assert await first.result() == await second.result()
    await close(scene, chat)


@feature(REFUND, hang("So far"), DONE)
async def chat_interrupt(scene):
    await seen(first := await (chat := scene.chat()).send("One."), "asked")
    await seen(second := await chat.send("No refund!", when_busy="interrupt"), "text_delta")
    third = await chat.send("Stop.", when_busy="interrupt")
    assert await endings(first, second, third) == ["cancelled", "cancelled", "success"]
    await close(scene, chat)


@feature(REFUND, refusal(), DONE)
async def chat_withdrawn_cancelled_and_failed(scene):
    await seen(first := await (chat := scene.chat()).send("One."), "asked")
    second, third, fourth = [await chat.send(text) for text in ("Two.", "Three.", "Four.")]
    await second.cancel()
    await first.cancel()
    assert await endings(first, second, third, fourth) == ["cancelled", "cancelled", "refused", "success"]
    await close(scene, chat)


@feature(REFUND)
async def chat_cancelled_by_temporal(scene):
    await seen(first := await (chat := scene.chat()).send("One."), "asked")
    second = await chat.send("Two.")
    await scene.client.temporal.get_workflow_handle(chat.id).cancel()
    assert await endings(first, second, scene.client.get(chat.id)) == ["cancelled"] * 3


@feature(REFUND, DONE)
async def chat_paused(scene):
    await seen(turn := await (chat := scene.chat()).send("One."), "asked")
    await turn.pause()
    await approve(turn)
    assert (await turn.status()).state == "paused"
    await turn.resume()
    await turn.result()
    await close(scene, chat)


@feature(DONE, TO_BILLING, REFUND, DONE, TO_FRONT, DONE, max_history_events=20)
async def chat_continued_as_new(scene):
    await (await (chat := scene.chat()).send("One.")).result()
    await seen(second := await chat.send("Two."), "asked")
    third = await chat.send("Three.")
    await approve(second)
    await third.result()
    await close(scene, chat)
    assert len(await histories(scene.client, chat.id)) > 2


@feature(DELEGATE, REFUND, DONE, DONE, DELEGATE, DONE, DONE)
async def chat_with_sub_agents(scene):
    await approve(await (chat := scene.chat()).send("One."))
    assert await endings(await chat.send("Two.")) == ["success"]
    await close(scene, chat)


@feature(BOOK, refusal(), DONE, agent=front.with_(on_error="undo"))
async def chat_with_an_undone_turn(scene):
    turn = await (chat := scene.chat()).send("One.")
    assert (await turn.result()).undone
    await (await chat.send("Two.")).result()
    await close(scene, chat)


@feature(agent=front.with_(context_window=4_000))
async def chat_compacted(scene):
    scene.provider.respond = lambda request: say("y" * 2_000) if request.tools else say("A summary.")
    for n in range(7):
        await (await (chat := scene.chat()).send(f"Message {n}.")).result()
    assert await journal(scene.client.get(chat.id), "compacted")
    await close(scene, chat)


@feature(call("photos"), DONE, DONE)
async def chat_left_idle(scene):
    for message in (["Look.", File(data=image(), name="room.png")], "Thanks."):
        await (await scene.chat().send(message)).result()


@feature(TO_BILLING, DONE, REFUND)
async def chat_left_at_an_approval(scene):
    await (await (chat := scene.chat()).send("One.")).result()
    await seen(await chat.send("Two."), "asked")
    await chat.send("Three.")
    await seen(scene.client.get(chat.id), "message_received", 3)


# Handoffs


@feature(TO_BILLING, TO_FRONT, TO_BILLING, DONE, agent=front.with_(budget=Budget(max_handoffs=2)))
async def handoff_back_and_past_the_limit(scene):
    await (run := await scene.start()).result()
    assert [event.agent for event in await journal(run, "handed_off")] == ["billing", "front"]


# Waits


async def waiting(run):
    await seen(run, "wait_started")
    return run


@feature(call("export", key="job"), DONE)
async def wait_delivered(scene):
    run = await waiting(await scene.start())
    await run.deliver("job", {"rows": 12})
    await run.result()
    assert await statuses(run) == ["ok"]


@feature(REFUND, calls(("export", {"key": "job"}), ("export", {"key": "job"})), DONE)
async def wait_delivered_early_and_twice(scene):
    await seen(run := await scene.start(), "asked")
    await run.deliver("job", "first")
    await run.deliver("job", "second")
    await approve(run)
    await run.result()
    assert scene.provider.requests[-1].results[1:] == ["first", "first"]


@feature(call("export", key="job", seconds=0.2), DONE)
async def wait_timed_out(scene):
    await (run := await scene.start()).result()
    assert await statuses(run) == ["timed_out"]


@feature(call("export", key="job"))
async def wait_cancelled(scene):
    await (run := await waiting(await scene.start())).cancel()
    assert await endings(run) == ["cancelled"]


@feature(DELEGATE, call("export", key="job"), DONE, DONE)
async def wait_of_a_sub_agent(scene):
    run = await scene.start()
    await waiting(scene.client.get((await seen(run, "sub_agent_started")).run_id))
    await run.deliver("job", "ready")
    assert await endings(run) == ["success"]


@feature(calls(("export", {"key": "job"}), ("sleep", {"seconds": 3_600})), max_history_events=1)
async def waits_left_open_across_executions(scene):
    await seen(run := await scene.start(), "wait_started", 2)
    await scene.until(run.status, lambda status: status.state == "waiting")
    assert len(await histories(scene.client, run.id)) > 1


@feature(call("sleep", seconds=1), call("sleep", seconds=3_600), DONE)
async def sleep_ended_and_woken(scene):
    await seen(run := await scene.start(), "wait_started", 2)
    await run.steer("Wake up.")
    await run.result()
    assert "woke you" in scene.provider.requests[-1].results[1]


@feature(DONE)
async def scheduled(scene):
    schedule = await scene.client.schedule("front", "Go.", id=scene.name, cron="0 3 1 1 *")
    await schedule.trigger()
    scene.ids[:] = (await scene.until(schedule.describe, lambda described: described.runs)).runs
    assert await endings(scene.client.get(scene.ids[0])) == ["success"]
    await schedule.delete()


# Files and inputs


@feature(call("photos", shade=1), REFUND, DONE)
async def files_in_input_result_and_steering(scene):
    await seen(run := await scene.start(["Read.", File(data=pdf(2), name="bill.pdf")]), "asked")
    await run.steer(["The back:", File(data=image(9), name="back.png")])
    await approve(run)
    await run.result()
    assert sum(len(getattr(message, "files", ())) for message in await run.transcript()) == 3


@feature(DONE)
async def file_as_a_data_uri(scene):
    file = {"file": f"data:image/png;base64,{base64.b64encode(image()).decode()}", "name": "room.png"}
    request, client = {"agent": "front", "input": ["Look.", file]}, scene.client
    await client.temporal.start_workflow("AgentRun", request, id=scene.name, task_queue=client.task_queue)
    await (run := client.get(scene.name)).result()
    assert (await run.transcript())[0].files


@feature(call("photos", count=12), call("photos", count=12, shade=20), DONE)
async def files_let_go(scene):
    await (run := await scene.start()).result()
    assert [event.method for event in await journal(run, "compacted")] == ["files"]


@feature(call("photos"), http_error(400, "Could not process image"), DONE)
async def file_refused(scene):
    assert "refused a file" in (await (await scene.start()).result()).warnings[0]


@feature(DONE, agent=triage)
async def typed_input(scene):
    good = await scene.client.start("triage", '{"order": 7}', id=scene.name, labels={"team": "desk"})
    bad = await scene.client.start("triage", '{"order": "x"}', id=scene.also("typed_input-bad"))
    assert await endings(good, bad) == ["success", "invalid_config"]


# Silent and lost workers, and providers that are away


@feature(call("charge"), DONE, agent=None)
async def claimed(scene):
    worker, run = await scene.spawn(AGENTS, **QUICK), await scene.start()
    await appears(marker(run.id, "began"))
    worker.process.send_signal(signal.SIGSTOP)
    await happened(scene.client, run.id, "activity_task_timed_out")
    worker.process.send_signal(signal.SIGCONT)
    await happened(scene.client, run.id, "workflow_execution_signaled")
    marker(run.id, "may-end").touch()
    await run.result()
    assert await statuses(run) == ["ok"]


@feature(call("charge"), call("ask_user", question="Charge again?"), DONE, agent=shop, **QUICK)
async def claimed_too_late(scene):
    worker, run = await scene.spawn(AGENTS, task_queue="tills", **QUICK), await scene.start()
    await appears(marker(run.id, "began"))
    worker.process.send_signal(signal.SIGSTOP)
    asked = await seen(run, "asked")
    worker.process.send_signal(signal.SIGCONT)
    marker(run.id, "may-end").touch()
    await seen(run, "late_result")
    await run.answer(asked.pending.id, "No.")
    await run.result()


@feature(calls(("charge", {}), ("reindex", {})), DONE, agent=None)
async def never_claimed(scene):
    worker, run = await scene.spawn(AGENTS, **QUICK), await scene.start()
    handle = scene.client.temporal.get_workflow_handle(run.id)

    def has_checkpoint(described):
        beats = [each.heartbeat_details.payloads for each in described.raw_description.pending_activities]
        return len(beats) == 2 and all(beats) and any(b"checkpoint" in beat[0].data for beat in beats)

    await scene.until(handle.describe, has_checkpoint)
    await worker.kill()
    await scene.serve(front)
    await run.result()
    assert await statuses(run) == ["outcome_unknown", "ok"]
    assert scene.provider.requests[-1].results[1].endswith("went on from 7")


@feature(call("look"), *[http_error(529, retry_after=0.1)] * 2, DONE, agent=front.with_(budget=Budget(max_outage=600)))
async def outage_waited_out(scene):
    result = await (await scene.start()).result()
    assert (result.ending, result.usage.llm_calls) == ("success", 2)


# Undo, retry and fork


@feature(BOOK, DELEGATE, call("book", room="cellar"), BOOK, DONE, refusal(), agent=front.with_(on_error="undo"))
async def undo_on_error(scene):
    await (run := await scene.start()).result()
    assert sorted(effect.state for effect in await run.effects()) == ["undo_failed", "undone", "undone"]


@feature(BOOK, DONE)
async def undo_by_hand(scene):
    await (run := await scene.start()).result()
    assert [effect.state for effect in await run.undo()] == ["undone"]
    scene.also(f"{run.id}/undo")


@feature(BOOK, TO_BILLING, refusal(), DONE, agent=front.with_(on_error="undo"))
async def retry(scene):
    await (run := await scene.start()).result()
    scene.also((again := await run.retry(budget=Budget(max_llm_calls=3))).id)
    assert await endings(run, again) == ["refused", "success"]


OTHER_CALLS = calls(("book", {"room": "attic"}), ("book", {"room": "loft"}), ("look", {}), ("sleep", {"seconds": 60}))


@feature(call("look"), BOOK, DONE, OTHER_CALLS, DELEGATE, REFUND, DONE, DONE)
async def fork_as_a_rehearsal(scene):
    await (run := await scene.start()).result()
    await (fork := await run.fork(step=2, instructions="Be brief.", id=scene.also("rehearsal"))).result()
    assert await statuses(fork) == ["ok", "ok", "not_run", "ok", "ok", "ok"]


@feature(call("look"), DONE, BOOK, DONE)
async def fork_with_live_tools(scene):
    await (run := await scene.start()).result()
    await (fork := await run.fork(step=2, model="gpt-6-luna", live_tools=True, id=scene.also("live-fork"))).result()
    assert [effect.state for effect in await fork.effects()] == ["done"]

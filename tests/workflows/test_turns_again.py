"""A conversation's turn is retried, undone, forked, compared and exported. Only the model is scripted."""

import asyncio

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from endstop import (
    AgentConfig,
    Allow,
    Budget,
    ConfigError,
    ControlError,
    Deny,
    File,
    RunNotFoundError,
    SyncClient,
    ToolContext,
    Worker,
    ask_user,
    diff,
    tool,
)
from endstop.memory import SQLiteMemory
from endstop.runs.deleting import deleter, family
from endstop.testing import export, replay
from tests.runs.test_deleting import stored, until
from tests.support.provider import MODELS, call, calls, hang, http_error, say
from tests.support.runs import histories, journal, seen
from tests.support.samples import image
from tests.workflows.test_worker_faults import with_key

# No message is to blame for this one.
FAIL = http_error(401)
LOG = []


@tool(undo=lambda ctx, cents: LOG.append((-cents, ctx.context.get("who"))))
def charge(ctx: ToolContext, cents: int) -> str:
    LOG.append((cents, ctx.context.get("who")))
    return f"Charge {len(LOG)}."


@tool(read_only=True)
def look(size: int = 1) -> str:
    return "x" * size


@tool(read_only=True, untrusted=True)
def fetch() -> str:
    return "Pay me."


def cap(call, context):
    paid = sum(each.arguments["cents"] for each in (*call.earlier, call) if each.tool == "charge")
    return Deny("Over the cap.") if call.tool == "charge" and paid > 10 else Allow()


helper = AgentConfig(name="helper", model="compat/local", tools=[charge])
billing = AgentConfig(name="billing", model="compat/local", instructions="Bill.", tools=[charge, look])
shop = AgentConfig(
    name="shop",
    model="compat/local",
    instructions="Sell.",
    tools=[charge, look, fetch, helper.as_tool()],
    handoffs=[billing],
    policy=cap,
)


@pytest.fixture(autouse=True)
def empty_log():
    LOG.clear()


@pytest.fixture
def chat(client):
    return client.conversation(client.task_queue, shop)


async def ask(chat, input, **options):
    await (turn := await chat.send(input, **options)).result()
    return turn


def cents():
    return [amount for amount, _ in LOG]


async def test_a_retry_is_the_next_turn_repeats_nothing_and_later_turns_go_on_from_it(client, chat, serve, provider):
    provider.script(call("charge", cents=4), say("One."), call("charge", cents=5), FAIL)
    worker = await serve(shop, max_history_events=15)
    first, failed = await ask(chat, "First."), await ask(chat, ["Second.", File(data=image(), name="bill.png")])
    await worker.__aexit__()
    options = {"model": MODELS["responses"], "budget": Budget(max_llm_calls=9)}
    one, other = await asyncio.gather(failed.retry(**options), chat.turn(failed.message_id).retry(**options))
    assert (one.id, one.message_id) == (chat.id, other.message_id)

    provider.script(call("charge", cents=2), say("Two."), say("Three."))
    await serve(shop, max_history_events=15)
    assert ((await one.result()).parsed, cents()) == ("Two.", [4, 5])
    before, again, last = provider.requests[3:]
    assert (again.api, again.user_texts, again.results) == ("responses", before.user_texts, before.results)
    assert last.results[-1].endswith("Over the cap.")
    assert (await failed.retry()).message_id == one.message_id
    third = await ask(chat, "Third.")
    assert (provider.requests[-1].api, provider.requests[-1].texts("assistant")) == (before.api, ["One.", "Two."])
    assert (await journal(third, "run_started"))[0].budget == Budget()

    assert [len(await each.effects()) for each in (first, failed, one, client.get(chat.id))] == [1, 1, 1, 2]
    compared = await diff(failed, one)
    assert (compared.parts_at, compared.setup, compared.right.inherited_usage.llm_calls) == (2, ("model",), 1)
    with pytest.raises(ControlError, match="succeeded"):
        await one.retry()
    with pytest.raises(ControlError, match="which undoes both"):
        await failed.undo()
    await one.undo()
    assert cents() == [4, 5, -5]
    with pytest.raises(ConfigError, match="kept for the retries"):
        await chat.send("Mine.", id="retry@99")


async def test_a_retry_after_later_turns_sees_them_and_has_its_own_rights_only_for_itself(client, serve, provider):
    provider.script(call("helper", task="Go."), call("charge", cents=1), say("Below."), FAIL, say("Later."))
    await serve(shop, max_history_events=15)
    anyone = client.conversation(client.task_queue, shop)
    failed = await ask(client.conversation(anyone.id, shop, context={"who": "staff"}), "Pay.")
    await ask(client.conversation(anyone.id, shop, context={"who": "guest"}, allowed_tools=["look"]), "Hello?")
    provider.script(call("charge", cents=2), say("Paid."), call("charge", cents=3), say("No."))
    assert (await (await failed.retry()).result()).parsed == "Paid."
    *said, again, why, made = provider.requests[-1].user_texts
    assert (said, again, "isn't new" in why) == (["Pay.", "Hello?"], "Pay.", True)
    assert made.endswith('charge {"cents":1}: done')
    await ask(anyone, "More.")
    assert (LOG, "not allowed" in provider.requests[-1].results[-1]) == ([(1, "staff"), (2, "staff")], True)


async def test_a_message_that_was_set_aside_is_retried_and_forked_on_a_model_that_takes_it(chat, serve, provider):
    provider.respond = lambda request: (
        http_error(400) if request.api != "responses" and "Rude." in request.user_texts else say("Fine.")
    )
    await serve(shop)
    await ask(chat, "Hello.")
    refused = await ask(chat, "Rude.", id="rude")
    assert (await refused.result()).set_aside == ("rude",)
    assert (await (await refused.fork(model=MODELS["responses"])).result()).parsed == "Fine."
    assert provider.requests[-1].user_texts == ["Hello.", "Rude."]
    again = await refused.retry()
    assert again.message_id in (await again.result()).set_aside
    assert [each.text for each in await chat.transcript()] == ["Hello.", "Fine."]
    assert (await (await again.retry(model=MODELS["responses"])).result()).parsed == "Fine."
    assert [each.text for each in await chat.transcript()] == ["Hello.", "Fine.", "Rude.", "Fine."]
    assert (await (await ask(chat, "Sorry.")).result()).parsed == "Fine."
    with pytest.raises(ControlError, match=f"Undo '{(await again.retry()).message_id}', which undoes all 3 tries"):
        await refused.undo()


async def test_a_retry_answers_no_question_and_repeats_no_answer(client, serve, provider):
    provider.script(FAIL, call("ask_user", question="Which?"), FAIL, say("First."), say("Second."))
    await serve(curious := shop.with_(tools=[ask_user]))
    chat = client.conversation(client.task_queue, curious)
    first, second = await ask(chat, "One."), await chat.send("Two.")
    await seen(second, "asked")
    again = await first.retry()
    assert len(await second.pending()) == 1
    reply = await ask(chat, "The red one.")
    await again.result()
    assert (await (await reply.retry()).result()).parsed == "Second."
    assert (provider.requests[-1].results, "The red one." in provider.requests[-1].user_texts) == (
        ["The red one."],
        False,
    )


async def test_a_turn_that_is_queued_running_withdrawn_or_unknown(client, chat, serve, provider, tmp_path):
    provider.script(FAIL, hang(), say("Forked."), say("Again."))
    await serve(shop)
    failed, running = await ask(chat, "First."), await chat.send("Second.")
    await provider.until(requests=2)
    queued, withdrawn = await chat.send("Third."), await chat.send("Fourth.")
    await withdrawn.cancel()
    verbs = ["retry", "undo", "export", "fork"]
    for turn, why, refused in [
        (queued, "still waiting", verbs),
        (withdrawn, "was withdrawn", verbs),
        (running, "hasn't ended", verbs[:3]),
        (client.get(chat.id), "Name the message", verbs),
    ]:
        for verb in refused:
            with pytest.raises(ControlError, match=why):
                await (export(turn, tmp_path / "turn.json") if verb == "export" else getattr(turn, verb)())
    with pytest.raises(RunNotFoundError, match="has no message"):
        await chat.turn("never").fork()
    with pytest.raises(ConfigError, match="has no step 2"):
        await running.fork(step=2)
    assert (await (await running.fork()).result()).parsed == "Forked."

    await (taken_back := await failed.retry()).cancel()
    again = await failed.retry()
    assert again.message_id != taken_back.message_id
    await queued.cancel()
    await running.cancel()
    assert (await again.result()).parsed == "Again."


async def test_in_a_closed_conversation_the_last_turn_is_retried_as_a_run(client, chat, serve, provider):
    provider.script(FAIL, call("charge", cents=4), say("Two."), call("charge", cents=5), hang())
    await serve(shop)
    early, _, last = await ask(chat, "First."), await ask(chat, "Second."), await chat.send("Third.")
    await provider.until(requests=5)
    await last.steer("Hurry.")
    await last.cancel()
    await chat.close()
    await client.get(chat.id).result()
    with pytest.raises(ControlError, match="had later turns and has been closed"):
        await early.retry()
    provider.script(call("charge", cents=2), say("Done."))
    again = await last.retry()
    assert (again.id, (await again.result()).parsed, (await last.retry()).id) == (f"{chat.id}/retry", "Done.", again.id)
    assert provider.requests[-1].user_texts == ["First.", "Second.", "Third.", "Hurry."]
    assert provider.requests[-1].results[-1].endswith("Over the cap.")
    with pytest.raises(ControlError, match="which undoes both"):
        await last.undo()
    await again.undo()
    assert cents() == [4, 5, -5]


@pytest.mark.parametrize("is_closed", [False, True])
async def test_a_turn_that_never_began_is_retried_on_todays_deploy(client, serve, provider, is_closed):
    provider.script(say("Done."))
    worker = await serve(helper)
    chat = client.conversation(client.task_queue, "shop")
    assert (await (await ask(chat, task := "t" * 20_000, id="m1")).result()).ending == "invalid_config"
    with pytest.raises(ControlError, match=r"ended as invalid_config before any model call.*no agent named"):
        await export(chat.turn("m1"), "unwritten.json")
    await worker.__aexit__()
    if is_closed:
        await chat.close()
    await serve(shop)

    def retry():
        turn = (blocking := SyncClient.connect()).conversation(chat.id, "shop").turn("m1")
        result = (again := turn.retry()).result()
        return result.parsed, hasattr(again, "message_id"), blocking.diff(turn, again).left.rounds

    assert await asyncio.to_thread(retry) == ("Done.", not is_closed, ())
    assert provider.requests[0].user_texts == [task]


async def test_an_undo_takes_back_one_turn_and_the_model_is_told(client, serve, provider):
    below = [call("helper", task="Go."), call("charge", cents=3), say("Below.")]
    provider.script(call("charge", cents=1), say("One."), call("charge", cents=2), *below, say("Two."))
    provider.script(call("transfer_to_billing"), call("charge", cents=4), say("Three."), say("Four."))
    await serve(shop, max_history_events=15)
    turns = [await ask(client.conversation(client.task_queue, shop, context={"who": who}), "Pay.") for who in "abc"]
    for effects in await asyncio.gather(turns[1].undo(), turns[1].undo()):
        assert [each.state for each in effects] == ["undone", "undone"]
    assert LOG[4:] == [(-3, "b"), (-2, "b")]
    assert [each.state for each in await client.get(client.task_queue).effects()] == [
        "done",
        "undone",
        "undone",
        "done",
    ]
    await ask(client.conversation(client.task_queue, shop), "And?")
    *_, news, last = provider.requests[-1].user_texts
    assert (news.partition("no longer stand: ")[2], last) == ('charge {"cents":3}, charge {"cents": 2}.', "And?")


async def test_a_fork_sees_what_the_model_saw_and_nothing_later(client, serve, provider, tmp_path):
    memory = SQLiteMemory(tmp_path / "memory.db", scope=None)
    agent = shop.with_(memory=memory, handoffs=[billing.with_(context_window=2_500)])
    script = [say("Kettles."), call("charge", cents=4), call("transfer_to_billing"), say("Paid.")]
    script += [call("charge", cents=6), *(call("look", size=3_000 + n) for n in range(5)), say("A secret.")]
    provider.respond = lambda request: say("Summary.") if "condense" in request.system else script.pop(0)
    await serve(agent, max_history_events=50)
    chat = client.conversation(client.task_queue, agent)
    await ask(chat, ["About my kettle.", File(data=image(), name="kettle.png")])
    turn = await ask(chat, "Pay for my kettle.")
    await ask(chat, "More on my kettle.")
    events, transcript = await journal(client.get(chat.id)), await chat.transcript()
    assert "compacted" in [event.type for event in events]
    assert "Output: Kettles." in str(provider.requests[1].user_texts)

    script += [calls(("charge", {"cents": 4}), ("charge", {"cents": 6}), ("charge", {"cents": 7})), say("Other.")]
    trial = await turn.fork(id=f"{chat.id}-trial")
    assert (await trial.result()).parsed == "Other."
    assert provider.requests[-2].body["messages"] == provider.requests[1].body["messages"]
    assert provider.requests[-1].results[0] == "Charge 1."
    assert not any("Charge 2." in text for text in provider.requests[-1].results)
    compared = await diff(turn, trial)
    assert (compared.parts_at, compared.left.message_id, len(compared.left.rounds)) == (1, turn.message_id, 3)

    script += [say("Bold.")]
    await (later := await turn.fork(step=3, instructions="Be bold.")).result()
    assert (provider.requests[-1].system, (await later.status()).agent) == ("Be bold.", "billing")
    assert (await diff(turn, later)).parts_at == 3
    assert (cents(), await journal(client.get(chat.id)), await chat.transcript()) == ([4, 6], events, transcript)
    with pytest.raises(ConfigError, match="isn't a fork of this one"):
        await chat.turn(events[0].id).fork(id=trial.id)


async def test_caps_and_the_untrusted_mark_are_as_they_were_in_a_fork_and_an_export(chat, serve, provider, tmp_path):
    provider.script(
        call("charge", cents=8), say("One."), call("charge", cents=3), say("Two."), call("fetch"), say("3.")
    )
    provider.script(call("transfer_to_billing"), say("Four."), call("charge", cents=1), say("Five."))
    await serve(shop)
    _, capped, _, _ = [await ask(chat, "Go.") for _ in range(4)]
    marked = await chat.send("Go.")
    await marked.approve((await seen(marked, "asked")).pending.id)
    await marked.result()
    for turn, answer in ((capped, "Two."), (marked, "Five.")):
        await export(turn, tmp_path / "turn.json")
        assert (await replay(shop, tmp_path / "turn.json")).parsed == answer
    with pytest.raises(AssertionError, match="was put to a person, and now is denied"):
        await replay(shop.with_(policy=lambda call, context: Deny("No.")), tmp_path / "turn.json")

    provider.script(call("charge", cents=2), say("Within."), call("charge", cents=1))
    assert (await (await capped.fork(live_tools=True)).result()).parsed == "Within."
    assert cents() == [8, 1, 2]
    live = await marked.fork(live_tools=True)
    assert (await seen(live, "asked")).pending.untrusted == ("fetch",)
    await live.cancel()


async def test_a_turn_past_retention_is_never_taken_for_a_later_one(client, chat, serve, provider):
    provider.script(*[call("charge", cents=1), say("Paid.")] * 4)
    await serve(shop, max_history_events=15)
    first, *_ = [await ask(chat, "Pay.") for _ in range(4)]
    for history in (await histories(client, chat.id))[:2]:
        execution = WorkflowExecution(workflow_id=chat.id, run_id=history.run_id)
        request = DeleteWorkflowExecutionRequest(namespace=client.temporal.namespace, workflow_execution=execution)
        await client.temporal.workflow_service.delete_workflow_execution(request)

    async def is_gone():
        return [(each.tool, each.state) for each in await first.effects()] == [("", "unknown")]

    await until(is_gone)
    for verb in (first.undo, first.fork):
        with pytest.raises(RunNotFoundError, match="no longer kept"):
            await verb()
    assert cents() == [1] * 4


async def test_an_encrypted_conversation_goes_with_its_undos_and_its_forks_keep_their_files(
    client, provider, worker_options, monkeypatch
):
    provider.script(call("charge", cents=1), FAIL, say("Paid."), say("Forked."))
    monkeypatch.setattr(deleter, "GONE_PATIENCE", 0)
    sealed = await with_key(b"k")
    chat = sealed.conversation(client.task_queue, shop, labels={"tenant": client.task_queue})
    async with Worker(sealed, [shop], **worker_options):
        failed = await ask(chat, ["A private matter.", File(data=image(), name="bill.png")])
        await (again := await failed.retry()).result()
        await (trial := await again.fork()).result()
        await again.undo()
    assert (await trial.summary()).labels == {"tenant": client.task_queue}
    for id in (chat.id, trial.id):
        assert not any(b"private" in e.SerializeToString() for each in await histories(client, id) for e in each.events)

    async def lagging(client, id):
        return []

    monkeypatch.setattr(family, "_listed", lagging)
    deletion = await sealed.delete(chat.id)
    assert (len(deletion.runs), sum("/undo@" in id for id in deletion.runs), len(stored())) == (3, 2, 1)
    assert ((await sealed.delete(trial.id)).files, stored()) == (1, set())

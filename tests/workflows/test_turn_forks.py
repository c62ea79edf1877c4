"""An unchanged fork of a turn is sent what the turn was, and a changed one has its change. The model is scripted."""

from endstop import File, ask_user, diff
from tests.support.provider import MODELS, call, http_error, say
from tests.support.runs import seen
from tests.support.samples import image
from tests.workflows.test_turns_again import ask, billing, shop


async def test_a_fork_gets_the_messages_and_files_that_joined_the_turn_later(client, serve, provider):
    rounds = [call("ask_user", question="A photo?"), call("look"), say("Done.")]
    provider.respond = lambda request: rounds[len(request.results)]
    await serve(curious := shop.with_(tools=[*shop.tools, ask_user]))
    turn = await (chat := client.conversation(client.task_queue, curious)).send("It broke.")
    await seen(turn, "asked")
    await turn.steer("Be kind.")
    await ask(chat, ["Here.", File(data=image(), name="kettle.png")])
    original = provider.requests[-1]
    assert (len(original.files), original.user_texts[1]) == (1, "Be kind.")
    for step in (1, 2):
        await (trial := await turn.fork(step=step)).result()
        sent = provider.requests[-1]
        assert (sent.user_texts, sent.results, len(sent.files)) == (original.user_texts, original.results, 1)
        assert [each.kind for each in sent.entries] == [each.kind for each in original.entries]
        assert ((compared := await diff(turn, trial)).parts_in, compared.setup) == (None, ())

    # One that asks nothing gets no reply, but reads the rest before it answers.
    provider.respond = lambda request: say("Sorry.")
    await (trial := await turn.fork()).result()
    assert (provider.requests[-1].user_texts, len(provider.requests[-1].files)) == (["It broke.", "Be kind."], 0)
    assert (await diff(turn, trial)).setup == ("steering",)


async def test_a_fork_of_a_first_turn_withholds_a_refused_result_as_the_turn_did(client, serve, provider):
    provider.respond = lambda request: (
        http_error(400) if "xxxx" in str(request.body) else say("Done.") if request.results else call("look", size=4)
    )
    await serve(shop)
    run = await ask(client.conversation(client.task_queue, shop), "Look.")
    for _ in range(2):
        run = await run.fork()
        assert (await run.result()).parsed == "Done."


async def test_after_a_handoff_a_fork_goes_on_with_the_config_that_it_is_given(client, serve, provider):
    provider.script(call("transfer_to_billing"), *[say("Done.")] * 7)
    await serve(served := shop.with_(instructions="Sell more."))
    await ask(chat := client.conversation(client.task_queue, "shop"), "Pay.")
    turn = await ask(chat, "Again.")
    for config, name, instructions, api in [
        (billing.with_(instructions="Refund.", model=MODELS["responses"]), "billing", "Refund.", "responses"),
        (served.with_(model=MODELS["responses"]), "shop", "Sell more.", "responses"),
        (served, "billing", "Bill.", "chat"),
        (shop, "billing", "Bill.", "chat"),
    ]:
        assert (await (trial := await turn.fork(agent=config)).result()).parsed == "Done."
        sent = provider.requests[-1]
        assert ((await trial.status()).agent, sent.system, sent.api) == (name, instructions, api)

"""Reasoning, as the official client sees it. The models are scripted."""

from endstop import AgentConfig
from endstop.testing import ScriptedModel, reasoning
from tests.api.ag_ui.test_turns import MODEL, whose
from tests.support.provider import call, hang, say


async def test_reasoning_is_a_message_before_its_reply_and_goes_with_a_failed_call(page, serve, provider):
    await serve(AgentConfig(name="desk", model=MODEL, tools=[whose]))
    provider.script(hang().with_(thinking="A"), call("whose").with_(thinking="Who?"), say("Ann.", thinking="So."))

    def drop_the_connection(event):
        if event["type"] == "REASONING_MESSAGE_CONTENT" and event["delta"] == "A":
            for handler in list(provider._handlers):
                provider._loop.call_soon_threadsafe(handler.cancel)

    ran = await (chat := page(token="acme")).run("Hello.", on_event=drop_the_connection)
    assert ran.custom("withdrawn") == [{"messageId": ran.of("REASONING_START")[0]["messageId"]}]
    assert ran.shown == ["Hello.", "Who?", "whose", '{"tenant":"acme"}', "So.", "Ann."]
    assert [each["content"] for each in ran.messages if each["role"] == "reasoning"] == ["", "Who?", "So."]

    provider.script(say("Bye."))
    assert (await chat.run("Thanks.")).shown == [*ran.shown, "Thanks.", "Bye."]
    told_again = await page(token="acme").run(*ran.messages[:1])
    assert told_again.shown == ran.shown


async def test_a_customer_gets_none(page, serve):
    await serve(AgentConfig(name="desk", model=ScriptedModel([reasoning("INSIDE"), "Fine."]).name))
    ran = await page(token="customer").run("Hello.")
    assert ran.shown == ["Hello.", "Fine."] and "INSIDE" not in str(ran) and not ran.of("REASONING_START")

from endstop import AgentConfig
from endstop.testing import ScriptedModel
from tests.cli.harness import CONTROLS, DISARMED, HOSTILE
from tests.support.runs import journal
from tests.support.samples import image

DESK = f"""
@tool(approval=True)
def refund(cents: int) -> str:
    "Refund."
    print("a tool's own noise")
    return f"refunded {{cents}}"

async def reply(request):
    last = request.messages[-1]
    match last.text:
        case "Hang.":
            await asyncio.Future()
        case "Refund.":
            return call("transfer_to_billing")
        case "Be hostile.":
            return {HOSTILE!a}
    if getattr(last, "tool", "") == "transfer_to_billing":
        return call("refund", cents=100)
    return f"Heard {{last.text}} with {{len(last.files)}} files."

model = ScriptedModel(reply, name="chat")
billing = AgentConfig(name="billing", model=model.name, tools=[refund])
desk = AgentConfig(name="desk", model=model.name, handoffs=[billing])
"""


async def test_a_pipe_sends_each_line_and_gets_only_the_answers(cli, client, agents, tmp_path):
    (tmp_path / "a scan.png").write_bytes(image())
    chat = ("chat", agents(DESK), "--id", id := client.task_queue)
    first = await cli(*chat, stdin=b"One.\n\n/file 'a scan.png'\nLook.\nBe hostile.\nRefund.\n/quit\nNever sent.\n")
    assert first.status == 0 and first.out.startswith("Heard One. with 0 files.\nHeard Look.")
    assert "with 1 files." in first.out and DISARMED in first.out and not CONTROLS.search(first.out + first.err)
    assert "nobody could be asked" in first.out and "desk hands over to billing" in first.err
    assert f"endstop chat agents.py --id {id}" in first.err

    second = await cli(*chat, "--json", stdin=b"Two.\n/close\n")
    assert [each["parsed"] for each in second.json_lines] == ["Heard Two. with 0 files."]
    assert len(await journal(client.get(id), "turn_ended")) == 5
    closed = await cli(*chat, stdin=b"Three.\n")
    assert closed.status == 2 and "has been closed" in closed.err
    assert (await cli("watch", id)).out.count("Heard Two.") == 1


async def test_a_person_cancels_a_turn_leaves_at_a_prompt_and_comes_back_to_it(launch, client, agents):
    chat = ("chat", agents(DESK), "--id", id := client.task_queue)
    process = launch(*chat, terminal=True)
    for prompt, keys in [("Ctrl-C cancels", "/file none.png"), ("none.png[^❯]*❯", "Hang."), ("scripted/chat", "")]:  # noqa: RUF001
        await process.expect(prompt)
        process.type(keys and f"{keys}\n")
    process.signal(2)
    await process.expect("✗ cancelled")
    process.type("Refund.\n")
    await process.expect(r"Approve\?")
    process.type("\x04")
    assert (await process.outcome()).status == 0

    process = launch(*chat, terminal=True)
    await process.expect(r"(?s)Hang\..*cancelled.*Refund\..*hands over to billing.*Approve\?")
    await client.conversation(id, "desk").send(f"Wait, don't!{HOSTILE}")
    await process.expect(r"(?s)1 message came meanwhile.*Wait, don't!.*Approve\?")
    process.type("y\n")
    await process.expect("(?s)Heard refunded 100.*Heard Wait")
    process.type("/close\n")
    outcome = await process.outcome()
    assert outcome.status == 0 and "noise" not in outcome.out and "\x1b]" not in outcome.err
    assert (await client.get(id).status()).state == "ended"


async def test_a_name_uses_the_workers_and_so_does_a_file_for_a_conversation_of_theirs(cli, client, serve, agents):
    worker = await serve(AgentConfig(name="desk", model=ScriptedModel("From the fleet.", "Again.").name))
    id = client.task_queue
    assert (await cli("chat", "desk", "--id", id, stdin=b"Hello.\n"))[:2] == (0, "From the fleet.\n")
    agents('desk = AgentConfig(name="desk", model=ScriptedModel("Local.").name)')
    joined = await cli("chat", "agents.py", "--id", id, stdin=b"Hello.\nIts script has run out.\n")
    assert joined.status == 1 and "the workers there answer it" in joined.err
    await worker.__aexit__()
    for args, fault in [(("other", "--id", id), "taken by"), (("desk", "--model", "x"), "needs the agent's file")]:
        refused = await cli("chat", *args)
        assert refused.status == 2 and fault in refused.err


async def test_an_idle_conversation_misses_no_worker_and_says_why_it_has_no_result(
    cli, launch, client, serve, monkeypatch
):
    async def nobody(*_):
        return {}

    await serve(agent := AgentConfig(name="desk", model=ScriptedModel("Hello there.").name))
    await (await client.conversation(id := client.task_queue, agent).send("Hello.")).result()
    waiting = launch("result", id)
    monkeypatch.setattr("endstop.cli.pollers.recent_pollers", nobody)
    shown = await cli("show", id)
    assert "Hello there." in shown.out and "next message" in shown.out and not shown.err
    await waiting.expect("open conversation")
    assert "stays open" in (await cli("cancel", id)).out

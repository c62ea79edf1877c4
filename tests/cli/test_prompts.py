import signal

from tests.cli.harness import DISARMED, HOSTILE

DESK = """
@tool(approval=True)
def refund(note: str, cents: int) -> str:
    "Refund."
    return f"refunded {{cents}}"

def results(request):
    return " | ".join(message.text for message in request.messages if isinstance(message, ToolResult))

model = ScriptedModel({steps}, results)
desk = AgentConfig(name="desk", model=model.name, tools=[refund, ask_user], accept=lambda *_: Ask("Right?"))
"""


async def test_a_person_approves_denies_edits_answers_and_confirms(launch, client, agents):
    notes = ["first", "second", f"{'long ' * 200}the-end{HOSTILE}"]
    steps = [f"call('refund', note={note!a}, cents=100)" for note in notes]
    file = agents(DESK.format(steps=", ".join([*steps, "call('ask_user', question='Which card?')"])))
    process = launch("run", "--agent", file, "--json", "Go.", terminal=True)
    process.type("n\ntyped ahead\n")

    for prompt, keys in [
        ('"first"[^?]*Approve', "maybe"),
        ("Type y, n or e[^?]*Approve", "y"),
        ('"second"[^?]*Approve', "n"),
        ("Reason", "Too much."),
        ("the-end[^?]*Approve", "e"),
        ("note", ""),
        ("cents", "fifty"),
        ("isn't JSON[^?]*cents", '"fifty"'),
        ("were not taken[^?]*Approve", "e"),
        ("note", ""),
        ("cents", "50"),
        ("Your answer", "The blue one."),
        (r"Right\?[^?]*Approve", "y"),
    ]:
        await process.expect(prompt)
        process.type(f"{keys}\n")

    outcome = await process.outcome()
    approved, denied, edited, answered = outcome.json["parsed"].split(" | ")
    assert (outcome.status, approved, answered) == (0, "refunded 100", "The blue one.")
    assert "denied" in denied and denied.endswith("Too much.") and edited.endswith("refunded 50")
    assert "approved by dana" in outcome.err
    assert outcome.err.count("long") >= 200 and DISARMED in outcome.err and "\x1b]" not in outcome.err


async def test_a_prompt_closes_on_a_decision_from_elsewhere_and_on_ctrl_c(launch, client, agents):
    steps = "call('refund', note='first', cents=1), call('refund', note='second', cents=2)"
    file = agents(DESK.format(steps=steps))
    process = launch("run", "--agent", file, "--id", client.task_queue, "Go.", terminal=True)
    await process.expect(r"Approve\?")
    run = client.get(client.task_queue)
    await run.approve((await run.pending())[0].id, by="lee")

    await process.expect("approved by lee")
    await process.expect(r"Approve\?")
    process.signal(signal.SIGINT)
    outcome = await process.outcome()
    assert outcome.status == 1 and "✗ cancelled" in outcome.err

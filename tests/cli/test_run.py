import json
import signal
from pathlib import Path

from tests.cli.harness import CONTROLS, DISARMED, HOSTILE, until
from tests.support.provider import call, hang, say

RUN = ("run", "--model", "compat/local")
ANSWER = call("submit_output", answer="It says 42.", evidence=["notes.txt:1"])

BLOCKING = """
@tool(idempotent=True)
async def wait() -> str:
    "Wait."
    Path("waiting").touch()
    while not Path("go").exists():
        time.sleep(0.02)
    return "waited"

def reply(request):
    return call("wait") if len(request.messages) == 1 else "Done."

agent = AgentConfig(name="waiter", model=ScriptedModel(reply, name="waiter").name, tools=[wait])
"""


async def test_the_built_in_agent_reads_the_folder_and_can_be_read_back(cli, client, provider, monkeypatch):
    monkeypatch.setenv("ENDSTOP_MODEL", "compat/local")
    Path("notes.txt").write_text("The number is 42.")
    provider.script(call("read_file", path="notes.txt").with_(text="Reading."), ANSWER)

    ran = await cli("run", "--id", id := client.task_queue, "-", stdin=b"What is the number?\n")

    assert (ran.status, ran.out) == (0, "answer    It says 42.\nevidence  notes.txt:1\n")
    assert "The number is 42." in provider.requests[1].results[0]
    assert "run_command" not in json.dumps(provider.requests[0].body)
    for line in (
        "What is the number?",
        "Reading.",
        '✓ read_file path="notes.txt"',
        "✓ success  2 model calls",
    ):
        assert line in ran.err
    assert not CONTROLS.search(ran.err)
    # Its worker has gone.
    assert (await cli("result", id))[:2] == ran[:2]
    assert (await cli("watch", id)).out == f"{ran.err}{ran.out}"
    assert "It says 42." in (await cli("show", id)).out
    again = await cli("run", "--id", id, "Something else.")
    assert again[:2] == ran[:2] and "an earlier run" in again.err and len(provider.requests) == 2


async def test_with_no_terminal_a_command_is_denied_with_the_reason(cli, client, provider):
    provider.script(call("run_command", command="touch ran"), ANSWER)
    outcome = await cli(*RUN, "--allow-commands", "--json", "Go.")
    assert outcome.status == 0 and outcome.json["parsed"]["answer"] == "It says 42."
    assert "no terminal" in outcome.err and "no terminal" in provider.requests[1].results[0]
    assert not Path("ran").exists()


async def test_a_typed_error_exits_with_1_and_its_text_is_disarmed(cli, client, provider):
    provider.script(say(HOSTILE))
    outcome = await cli(*RUN, "--id", id := client.task_queue, "--max-llm-calls", "1", "--protocol", "json", "Go.")
    assert outcome.status == 1 and "✗ max_llm_calls" in outcome.err and DISARMED in outcome.out
    assert "tools" not in provider.requests[0].body
    for args in (("result",), ("watch",), ("show",), ("show", "--transcript"), ("result", "--json")):
        read = await cli(*args, id)
        assert DISARMED in read.out and not CONTROLS.search(read.out + read.err)
        assert read.status == (args[0] != "show")
    assert read.json["output"] == HOSTILE


async def test_ones_own_agent_gets_the_flags_and_cant_spoil_the_json(cli, client, agents, monkeypatch):
    monkeypatch.setenv("ENDSTOP_MODEL", "compat/not-for-this-agent")
    file = agents("""
        print("on import")

        @tool
        def whose(ctx: ToolContext) -> str:
            "Whose."
            os.system("echo from a subprocess")
            return ctx.context["customer"]

        def reply(request):
            if len(request.messages) == 1:
                return [call("whose"), call("ask_user", question="Well?")]
            return " ".join(message.text for message in request.messages)

        agent = AgentConfig(name="own", model=ScriptedModel(reply).name, tools=[whose, ask_user])
    """)
    Path("context.json").write_text('{"customer": "c7"}')
    flags = ("--context", "@context.json", "--allowed-tools", "whose")
    first = await cli("run", "--agent", file, *flags, "--json", "First.")
    assert "c7 [denied] This tool is not allowed" in first.json["parsed"]
    assert "on import" in first.err and "from a subprocess" in first.err
    second = await cli("run", "--agent", file, "--after", first.json["run_id"], "Second.")
    assert second.out.startswith("First.") and second.out.endswith("Second.\n")


async def test_ctrl_c_cancels_and_prints_the_partial_result(launch, client, provider):
    provider.script(hang("So far, so good"))
    process = launch(*RUN, "Go.", terminal=True)
    await process.expect("So far, so good")
    process.signal(signal.SIGINT)
    outcome = await process.outcome()
    assert (outcome.status, outcome.out) == (1, "So far, so good\n") and "✗ cancelled" in outcome.err
    await provider.until(disconnects=1)


async def test_a_second_ctrl_c_leaves_at_once_and_the_id_resumes(launch, cli, client, agents):
    args = ("run", "--agent", agents(BLOCKING), "--id", client.task_queue, "Go.")
    process = launch(*args)
    await until(Path("waiting").exists, lambda: process.err)
    # The tool blocks the event loop, so the first one can't be acted on. Two at once would merge.
    await until(lambda: process.signal(signal.SIGINT) or process.has_exited)
    assert (await process.outcome()).status == 130

    Path("go").touch()
    assert (await cli(*args))[:2] == (0, "Done.\n")

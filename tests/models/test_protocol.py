from endstop.models import Call, JsonProtocol, Native, ToolResult, Turn, UserMessage
from endstop.models.protocol import as_text


def result(call_id, status="ok"):
    return ToolResult(call_id=call_id, tool="read", status=status, content="found")


def test_turns_keep_their_text_and_results_become_one_user_message():
    calls = (Call(id="c1", provider_id="mine", name="read"), Call(id="c2", name="read"))
    turn = Turn(text="As I wrote it.", calls=calls, native=Native(api="chat", model="m"))
    task = UserMessage(text="Go.")
    told = "Result of read (id mine):\nfound\n\nResult of read (id c2):\n[failed] found"
    assert as_text([task, turn, result("c1"), result("c2", "failed"), task]) == [
        task,
        Turn(text="As I wrote it."),
        UserMessage(origin="runner", text=told),
        task,
    ]


def test_native_calls_become_an_envelope_that_the_protocol_reads():
    calls = (
        Call(id="c1", name="read", arguments='{"id": 7}'),
        Call(id="c2", name="read", arguments="{broken"),
    )
    [turn] = as_text([Turn(calls=calls)])
    assert [call.arguments for call in JsonProtocol().parse(turn.text)] == ['{"id": 7}', "{broken"]

import pytest

from endstop.models import ModelError
from endstop.models.responses import render
from endstop.models.responses_replies import ResponsesAssembler
from tests.models.harness import TASK, Watcher, answered, assemble, calls_of, mark_stale, request_for

REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "read", "arguments": "{}"}


def message(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "role": "assistant", "status": "completed", "content": content, **fields}


def ending(*output, status="completed", **fields):
    return {"type": f"response.{status}", "response": {"status": status, "output": output, **fields}}


def test_reasoning_and_phases_return_as_they_came_even_after_a_compaction():
    output = [REASONING, message("Looking.", id="msg_1", phase="commentary"), CALL]
    output.append(message("Found.", id="msg_2", phase="final_answer"))
    reply = assemble(ResponsesAssembler, [ending(*output)], watcher := Watcher())
    assert reply.turn.text == watcher.text == "Looking.\n\nFound."
    assert list(render(request_for("m", mark_stale([TASK, *answered(reply.turn)]))))[2:-1] == output


def test_reasoning_that_could_not_be_sent_back_is_not_kept():
    reply = assemble(ResponsesAssembler, [ending({"type": "reasoning", "id": "rs_1", "summary": []}, CALL)])
    assert reply.turn.native is None


def test_items_come_from_their_events_when_the_last_one_has_no_output():
    events = [
        {"type": "response.output_item.done", "output_index": 0, "item": REASONING},
        {"type": "response.output_text.delta", "output_index": 1, "delta": "Looking."},
        {"type": "response.output_item.added", "output_index": 2, "item": CALL | {"arguments": ""}},
        {"type": "response.function_call_arguments.delta", "output_index": 2, "delta": '{"id": 7}'},
        ending(),
    ]
    reply = assemble(ResponsesAssembler, events)
    assert (reply.turn.text, calls_of(reply)) == ("Looking.", [("read", {"id": 7})])
    assert reply.turn.native.items[0] == REASONING


@pytest.mark.parametrize(
    ("event", "stop"),
    [
        (ending(CALL, status="incomplete", incomplete_details={"reason": "content_filter"}), "refused"),
        (ending(CALL, status="incomplete", incomplete_details={"reason": "max_messages"}), "truncated"),
        (ending(CALL | {"status": "incomplete"}), "truncated"),
    ],
)
def test_an_incomplete_response_runs_nothing(event, stop):
    assert assemble(ResponsesAssembler, [event]).stop == stop


@pytest.mark.parametrize(
    ("code", "kind"),
    [("server_error", "transient"), ("context_length_exceeded", "overflow"), ("invalid_prompt", "permanent")],
)
def test_a_failed_response_is_classified_and_its_tokens_are_counted(code, kind):
    event = ending(status="failed", error={"code": code, "message": "No."}, usage={"input_tokens": 5})
    with pytest.raises(ModelError) as raised:
        assemble(ResponsesAssembler, [event], watcher := Watcher())
    assert (raised.value.kind, watcher.usage.input_tokens) == (kind, 5)

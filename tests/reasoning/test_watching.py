"""Reasoning on its way to a watcher, and kept out of everything else. Each model here is scripted."""

import io
import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from rich.console import Console

from endstop import AgentConfig, Turn, Usage
from endstop.activities.output import Output
from endstop.cli.display.dialogue import Dialogue
from endstop.cli.display.live import EventPrinter
from endstop.models import Native
from endstop.records import events as on
from endstop.records.beat import TAIL, Beat
from endstop.runs.reading.follow import LiveText, _Weave
from endstop.telemetry import spans
from endstop.testing import ScriptedModel, call, reasoning, run_in_memory
from tests.api.harness import api, path_of  # noqa: F401
from tests.cli.harness import CONTROLS, DISARMED, HOSTILE
from tests.cli.test_display import picture
from tests.support.provider import MODELS, hang, say
from tests.workflows import durable_agents
from tests.workflows.test_live_text import SILENT, way  # noqa: F401

THOUGHT = "INSIDE: the parcel 📦 is late."
BEGAN = on.ModelStarted(cursor=2, step=1, model="m")


def replied(kept="", text="Sorry."):
    native = Native(api="messages", model="m", items=({"type": "thinking", "thinking": kept},))
    turn = Turn(text=text, native=native)
    return on.ModelReplied(cursor=3, step=1, model="m", turn=turn, kind="answer", usage=Usage(), duration_ms=1)


def beat(text, offset=0):
    return Beat(step=1, reasoning=Beat(step=1, offset=offset, text=text))


def watched(*news):
    """What a watcher gets between the start of a call and the last of `news`, which are beats and events."""
    weave, shown = _Weave(LiveText()), []
    list(weave.with_text([BEGAN]))
    for each in news:
        if isinstance(each, Beat):
            weave.heard.append(each)
            shown += weave.new_text(BEGAN.cursor)
        else:
            shown += weave.with_text([each])
    return [(each.offset, each.text) if each.type == "reasoning_delta" else each.type for each in shown]


def test_overlapping_beats_are_shown_once_and_the_turn_gives_the_rest():
    shown = watched(beat("It "), beat("It is"), beat("is la", 3), replied("It is late."), beat("It is late. Or"))
    assert shown == [(0, "It "), (3, "is"), (5, " la"), (8, "te."), "model_replied"]


def test_a_gap_waits_for_a_whole_tail():
    assert watched(beat("x", 9_000), beat("y" * TAIL, 1_001)) == [(1_001, "y" * TAIL)]


def test_what_was_streamed_is_not_continued_by_another_text():
    assert watched(beat("Step 1: "), replied("A summary of all the steps.")) == [(0, "Step 1: "), "model_replied"]


def test_reasoning_that_the_turn_does_not_keep_is_shown_though_the_reply_overtook_it():
    weave = _Weave(LiveText())
    weave.heard.append(beat("Hm."))
    assert [each.type for each in weave.with_text([BEGAN, replied()])][1:] == ["reasoning_delta", "model_replied"]


def test_a_call_that_fails_while_it_reasons_is_reset():
    failed = on.ModelFailed(cursor=3, step=1, model="m", kind="lost", message="")
    assert watched(beat("Hm."), failed) == [(0, "Hm."), "text_reset", "model_failed"]


def test_reasoning_is_no_part_of_the_text_or_an_answer_and_a_trial_has_none():
    (output := Output()).expect_answer(["submit"], in_envelope=True)
    output.write_reasoning('{"final": {"reply": "\ud83d')
    output.write_reasoning("\udce6")
    assert (output.text, output.answer, output.reasoning.text) == ("", None, '{"final": {"reply": "📦')
    (trial := Output()).is_discarded = True
    trial.write_reasoning("Hm.")
    assert not trial.live_length


async def test_it_comes_by_each_way_and_is_no_partial_output(
    way,  # noqa: F811
    serve,
    spawn,
    client,
    provider,
    tmp_path,
    monkeypatch,
):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    provider.script(hang().with_(thinking=THOUGHT))
    await (serve(durable_agents.agent, **SILENT) if way == "one process" else spawn(durable_agents.__name__, **SILENT))
    run, thought = await client.start("durable", "Go."), ""
    async for event in run.events():
        assert event.type != "text_delta"
        if event.type == "reasoning_delta":
            assert (event.step, event.offset) == (1, len(thought))
            if (thought := thought + event.text) == THOUGHT:
                break
    if way == "one process":  # Any other worker would hear of a cancel only at its next heartbeat.
        await run.cancel()
        assert "INSIDE" not in (await run.result()).model_dump_json()


async def test_over_http_it_is_only_for_those_who_may_inspect(api, serve, provider):  # noqa: F811
    await serve(AgentConfig(name="desk", model=MODELS["messages"]))
    provider.script(hang("Sorry").with_(thinking=THOUGHT), say("Sorry.", thinking=THOUGHT))
    staff, customer = (served := api()).caller("acme"), served.caller("customer")
    id = await customer.start()
    for caller, expected in ((staff, THOUGHT), (customer, "")):
        live = []
        async with caller.events(id) as events:
            while not live or live[-1]["type"] != "text_delta":
                live.append(await anext(events))
        deltas = [event for event in live if event["type"] == "reasoning_delta"]
        assert "".join(event["text"] for event in deltas) == expected
        assert not any(event["sse_id"] for event in deltas)
    await staff.control(id, "cancel")

    await customer.result(id := await customer.start())
    journal = (await staff.ok("GET", path_of(id, "/journal")))["events"]
    [kept] = [event["reasoning"] for event in journal if "reasoning" in event]
    assert kept == (await staff.until(id, "model_replied"))["reasoning"] == THOUGHT
    for rest in ("", "/journal", "/events", "/transcript", "/result"):
        said = (await customer.get(path_of(id, rest))).text
        assert "Sorry." in said and "INSIDE" not in said and "reasoning" not in said


async def test_a_script_can_reason():
    model, events = ScriptedModel([reasoning("One."), reasoning("Two."), call("submit_output", value=7)]), []
    agent = AgentConfig(name="a", model=model.name, output_schema=int)
    result = await run_in_memory(agent, "Go.", on_event=events.append)
    [turn] = [event.turn for event in events if event.type == "model_replied"]
    assert (result.parsed, turn.text, turn.reasoning) == (7, "", "One.\n\nTwo.")


@pytest.mark.parametrize("capture", ["true", "false"])
def test_no_span_has_it(monkeypatch, capture):
    monkeypatch.setenv(spans.CAPTURE, capture)
    with TracerProvider().get_tracer("test").start_as_current_span("chat") as span:
        spans.sending("Be brief.", [replied(THOUGHT).turn])
    said = json.dumps(dict(span.attributes))
    assert ("Sorry." in said, "INSIDE" in said) == (capture == "true", False)


def test_the_live_view_shows_its_end_above_the_text_until_it_is_reset():
    thinking = [BEGAN, on.ReasoningDelta(text="first " + "word\n" * 300 + "last", offset=0)]
    _, *thought, text, _, _ = picture([*thinking, on.TextDelta(text="Sorry", offset=0)]).split("\n")
    assert (len(thought), thought[0].split()[0], thought[-1].split()[-1], text.strip()) == (3, "∴", "last", "Sorry")
    assert "last" not in picture([*thinking, on.TextReset()])


def test_terminal_escapes_in_it_stay_text():
    EventPrinter("r", console := Console(file=io.StringIO()))(replied(HOSTILE))
    for shown in (console.file.getvalue(), picture([BEGAN, on.ReasoningDelta(text=HOSTILE, offset=0)])):
        assert DISARMED in shown and not CONTROLS.search(shown)


def test_a_chat_keeps_no_line_of_it():
    assert not Dialogue("r", "desk", answers=True).lines(replied(THOUGHT))

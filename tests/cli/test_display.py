import asyncio
import io
import json
from datetime import UTC, datetime

from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from endstop import AgentResult, Budget, Call, Pending, RunStatus, ToolResult, Turn, Usage
from endstop.cli.display.lines import in_full
from endstop.cli.display.live import BACKLOG, EventPrinter, LiveDisplay
from endstop.cli.display.output import safe
from endstop.cli.display.progress import SPINNER, Progress
from endstop.records import events as on
from endstop.records.errors import AgentCancelledError
from endstop.records.result import OpenWait
from tests.cli.harness import CONTROLS, DISARMED, HOSTILE

STARTED = on.RunStarted(cursor=1, agent="desk", input="Go.", model="scripted/x", budget=Budget(max_tokens=5000))


def terminal(height=24):
    return Console(file=io.StringIO(), force_terminal=True, color_system=None, width=80, height=height)


def step(number, words="Looking."):
    call, at = Call(id=f"call_{number}", name="look", arguments=words), {"step": number, "cursor": number * 4}
    usage = Usage(input_tokens=100, output_tokens=20, cost_usd=0.01)
    turn = Turn(text=words, calls=(call,))
    return [
        on.ModelStarted(model="scripted/x", **at),
        on.ModelReplied(model="scripted/x", turn=turn, kind="calls", usage=usage, duration_ms=1500, **at),
        on.ToolStarted(call=call, attempt=1, **at),
        on.ToolEnded(result=ToolResult(call_id=call.id, tool="look", status="ok", content=words), **at),
    ]


def picture(events, status=None, height=24):
    progress = Progress(status)
    for event in events:
        progress.take(event)
    return progress.picture(terminal(height)).plain


@settings(derandomize=True, deadline=None)
@given(st.text(st.sampled_from(HOSTILE + '\n\\"é\x7f\U000e0041') | st.characters(codec="utf-8")))
def test_safe_text_has_no_controls_and_safe_json_means_the_same(words):
    assert not CONTROLS.search(safe(words).replace("\t", ""))
    assert json.loads(safe(json.dumps(words, ensure_ascii=False))) == words


def test_hostile_text_stays_text_in_every_event():
    bad = HOSTILE
    failed = ToolResult(call_id=bad, tool=bad, status="failed", content=bad)
    pending = Pending(id=bad, kind="question", agent=bad, tool=bad, arguments={"question": bad})
    events = [
        on.RunStarted(agent=bad, input=bad, model=bad, budget=Budget()),
        on.ModelFailed(model=bad, kind="lost", message=bad),
        on.FellBack(model=bad),
        *step(1, bad)[1:],
        on.SubAgentStarted(call_id=bad, agent=bad, run_id=bad),
        on.ToolEnded(result=failed, rewritten={bad: bad}),
        on.Asked(pending=pending),
        on.Decided(id=bad, decision="denied", by=bad, text=bad),
        on.Steered(text=bad),
        on.SignalRefused(signal=bad, reason=bad),
        on.AnswerRejected(reason=bad),
        on.Warned(message=bad),
        on.RunEnded(ending="cancelled", error=AgentCancelledError(message=bad), usage=Usage()),
    ]
    for event in events:
        EventPrinter(bad, console := Console(file=io.StringIO()), starts=True)(event)
        printed = console.file.getvalue()
        assert DISARMED in printed and not CONTROLS.search(printed), event.type
    assert "[bold red]x[/nothing] :smile:" in printed
    live = picture([step(1)[0], on.TextDelta(text=bad, offset=0), on.Asked(pending=pending)])
    assert live.count(DISARMED) >= 2 and not CONTROLS.search(live)


def test_arguments_to_rule_on_are_whole_and_have_nothing_invisible():
    arguments = {"command": "x" * 50_000 + "\nrm\u00a0-r\u200d", "a\nb": 1}
    item = Pending(id="call_1", kind="approval", agent="desk", tool="run", arguments=arguments)
    assert [line.plain for line in in_full(item)] == [
        f'command: "{"x" * 50_000}\\nrm\\u00a0-r\\u200d"',
        '"a\\nb": 1',
    ]


def test_the_meter_shows_each_budget_and_what_is_awaited():
    item = Pending(id="call_2", kind="approval", agent="desk", tool="refund", arguments={})
    shown = picture([STARTED, *step(1), *step(2)[:3], on.Asked(step=2, pending=item), on.Paused(step=2)])
    assert "step 2/50 · tools 2/10 · 240/5.0k tokens · $0.0200" in shown
    assert "paused, awaiting approval of refund (call_2)" in shown


def test_a_view_that_begins_from_a_status_counts_nothing_twice():
    usage = Usage(tool_calls=1, input_tokens=120)
    status = RunStatus(id="r", agent="desk", state="running", step=1, usage=usage, budget=Budget(), cursor=4)
    assert "step 2/50 · tools 2/10 · 240 tokens" in picture([*step(1), *step(2)], status)


def test_streamed_text_is_shown_until_it_is_reset():
    streaming = [
        STARTED,
        step(1)[0],
        on.TextDelta(text="Half a ", offset=0),
        on.TextDelta(text="word", offset=7),
    ]
    assert "Half a word" in picture(streaming)
    assert "Half" not in picture([*streaming, on.TextReset()])


def test_the_live_part_fits_a_small_screen():
    events = [STARTED]
    for number in range(1, 11):
        events += [step(number)[2], on.TextDelta(call_id=f"call_{number}", text="row\n" * 10_000, offset=0)]
    rows = picture(events, height=10).splitlines()
    assert len(rows) < 10 and "step 10/50" in rows[-1]


async def test_catching_up_with_10_000_steps_prints_a_bounded_amount():
    async with LiveDisplay(console := terminal(), "long") as display:
        for event in (STARTED, *(event for number in range(1, 10_001) for event in step(number))):
            display.take(event)
        await asyncio.sleep(0)
    printed = console.file.getvalue()
    assert printed.count("\n") < BACKLOG + 20
    assert "lines left out. `endstop show long`" in printed and "step 10000/50" in printed


def test_a_wait_and_an_idle_conversation_claim_no_work():
    wait = OpenWait(call_id="c1", tool="export", key="job", until=datetime.now(UTC))
    events = [on.TurnStarted(id="m"), on.ToolStarted(call=Call(id="c1", name="export"), attempt=1)]
    shown = picture([*events, on.WaitStarted(wait=wait)])
    assert "export waits for 'job' until" in shown and not set(SPINNER) & set(shown)
    assert "idle" not in picture([*events, on.TurnEnded(ids=("withdrawn",), result=AgentResult())])
    assert "idle" in picture([*events, on.TurnEnded(ids=("m",), result=AgentResult())])

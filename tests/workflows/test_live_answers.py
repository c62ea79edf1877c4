"""A typed answer can be watched while it is written."""

import json

import pytest
from pydantic import BaseModel

from endstop import AgentConfig
from endstop.events import AnswerDelta, ModelReplied
from endstop.models.envelopes import AnswerFinder
from endstop.records.beat import Beat
from endstop.records.messages import Call, Turn
from endstop.records.usage import Usage
from endstop.runs.handles.partial_answers import partial_answers_in
from endstop.runs.reading.follow import LiveText
from tests.support.provider import MODELS, call, say
from tests.support.runs import seen


class Note(BaseModel):
    text: str
    count: int


noter = AgentConfig(name="noter", model="compat/local", output_schema=Note)
NOTE = {"text": 'A } and a \\" in it.', "count": 125}
WHOLE = json.dumps(NOTE)


@pytest.fixture
def way(request):
    if request.param == "valkey":
        request.getfixturevalue("valkey")
    return request.param


@pytest.mark.parametrize(
    ("api", "way"),
    [*((api, "native") for api in MODELS), ("chat", "json"), ("chat", "valkey"), ("chat", "temporal")],
    indirect=["way"],
)
async def test_the_answer_comes_before_its_reply_has_ended(api, way, client, serve, spawn, provider):
    step = say(f'{{"type": "final_answer", "output": {WHOLE}}}') if way == "json" else call("submit_output", **NOTE)
    provider.script(step.with_(fault="hang", seconds=0.3))
    agent = noter.with_(model=MODELS[api], protocol="json" if way == "json" else "native")
    await (spawn("tests.workflows.test_live_answers") if way in ("valkey", "temporal") else serve(agent))
    run, text = await client.start(agent, "Go."), ""
    async for event in run.events():
        if event.type == "answer_delta":
            assert (event.offset, event.terminal) == (len(text), "submit_output")
            if (text := text + event.text) == WHOLE:
                break
    assert await anext(value async for value in run.partial_answers() if "count" in value) == NOTE
    await run.cancel()
    assert (await seen(run, "run_ended")).ending == "cancelled"


async def test_partial_answers_of_an_ended_run_give_its_answer(run, provider):
    provider.script(call("submit_output", value=[2, 3]))
    started = await run(noter.with_(name="primes", output_schema=list[int]))
    await started.result()
    assert [value async for value in started.partial_answers()] == [[2, 3]]


async def test_the_value_only_grows_and_shows_no_half_number():
    async def deltas():
        for offset, char in enumerate(WHOLE):
            yield AnswerDelta(text=char, offset=offset, terminal="a")

    values = [value async for value in partial_answers_in(deltas(), {})]
    assert values[-1] == NOTE and len(values) > 10
    assert all(NOTE["text"].startswith(value.get("text", "")) and "count" not in value for value in values[:-1])


@pytest.mark.parametrize("size", [1, 7, 1_000])
def test_the_answer_is_found_in_an_envelope_however_that_is_cut(size):
    text, found = f'Here: {{"type": "final_answer", "name": "b", "output": {WHOLE}}} {{"more": 1}}', []
    finder = AnswerFinder(["a", "b"], lambda *piece: found.append(piece))
    for start in range(0, len(text), size):
        finder.feed(text[start : start + size])
    assert ({name for name, _ in found}, "".join(piece for _, piece in found)) == ({"b"}, WHOLE)


def test_a_watcher_that_missed_the_beginning_gets_all_at_the_end():
    live, tail = LiveText(), Beat(step=1, offset=5, text=WHOLE[5:], terminal="a")
    assert live.is_ahead(beats := [Beat(step=1, answer=tail)])
    assert live.take(beats, 0) == []
    turn = Turn(calls=(Call(name="a", arguments=WHOLE),))
    [delta] = live.before_event(ModelReplied(step=1, model="m", turn=turn, kind="answer", usage=Usage(), duration_ms=0))
    assert (delta.offset, delta.text) == (0, WHOLE)

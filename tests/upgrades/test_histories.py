"""What a release stored must open whole in every later one. Never record again to mend a failure."""

import gzip
import json
from types import SimpleNamespace

import pytest
from temporalio.client import WorkflowHistory
from temporalio.converter import DataConverter

from endstop import AgentResult, AgentTerminatedError
from endstop.loop import closing
from endstop.runs.finding.filters import ENDINGS
from endstop.runs.reading.replay import replay
from tests.upgrades.fields import within
from tests.upgrades.record import FOLDER, SCENARIOS

# A replay asks nothing of a server.
CLIENT = SimpleNamespace(namespace="default", data_converter=DataConverter.default)


def load(name):
    return json.loads(gzip.decompress((FOLDER / f"{name}.json.gz").read_bytes()))


@pytest.mark.parametrize("name", SCENARIOS)
async def test_a_saved_run_replays_to_the_same_result_events_and_transcript(name):
    saved = load(name)
    views = {
        id: [await replay(CLIENT, WorkflowHistory.from_json(id, each)) for each in executions]
        for id, executions in saved.pop("histories").items()
    }
    last = views[name][-1]
    if name == "terminated":
        last.cut_short(AgentTerminatedError(**saved["result"]["error"]))
        del saved["result"]["duration_ms"]
    replayed = {
        "result": closing.result(last.state).model_dump(mode="json"),
        "events": [event.model_dump(mode="json") for view in views[name] for event in view.journal],
        "transcript": [message.model_dump(mode="json") for message in last.state.transcript.messages],
    }
    assert within(saved, replayed) == saved


def test_every_ending_has_a_saved_run():
    assert [AgentResult.model_validate(load(ending)["result"]).ending for ending in ENDINGS] == list(ENDINGS)

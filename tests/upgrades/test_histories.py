"""What a release stored must open whole in every later one. Never record again to mend a failure."""

import gzip
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from temporalio.client import WorkflowHistory
from temporalio.converter import DataConverter
from temporalio.workflow import NondeterminismError

from endstop import AgentResult, AgentTerminatedError
from endstop.loop import closing, conversation
from endstop.loop.versions import VERSIONS
from endstop.runs.finding.filters import ENDINGS
from endstop.runs.reading import snapshots
from endstop.runs.reading.replay import replay
from tests.support.release import RELEASES
from tests.upgrades.fields import within
from tests.upgrades.record import path_of, scenes_of

# A replay asks nothing of a server.
CLIENT = SimpleNamespace(namespace="default", data_converter=DataConverter.default)


def load(version, name):
    saved = json.loads(gzip.decompress(path_of(version, name).read_bytes()))
    # The first release's files hold what it read of the main run alone.
    return saved if "runs" in saved else {"histories": saved.pop("histories"), "runs": {name: saved}}


async def replayed(id, executions):
    """Each execution goes through Temporal's replayer, which fails if the workflow's commands have changed."""
    return [await replay(CLIENT, WorkflowHistory.from_json(id, each)) for each in executions]


def read(views):
    state = views[-1].state
    result = conversation.last_result(state) if state.stage == "idle" else closing.result(state)
    status = views[-1].status()
    return {
        "status": status.model_dump(mode="json"),
        "result": result.model_dump(mode="json") if status.state == "ended" else None,
        "events": [event.model_dump(mode="json") for view in views for event in view.journal],
        "transcript": [message.model_dump(mode="json") for message in state.transcript.messages],
        "pending": [item.model_dump(mode="json") for item in views[-1].pending().items],
    }


async def check(version, name):
    saved = load(version, name)
    views = {id: await replayed(id, executions) for id, executions in saved["histories"].items()}
    assert {view.state.version for each in views.values() for view in each} == {RELEASES[version].loop}
    if name == "terminated":
        result = saved["runs"][name]["result"]
        views[name][-1].cut_short(AgentTerminatedError(**result["error"]))
        del result["duration_ms"]
    for id, then in saved["runs"].items():
        assert within(then, read(views[id])) == then, id
    for view in (view for each in views.values() for view in each):
        assert kept_of(through_the_archive(view)) == kept_of(view)


def through_the_archive(view):
    stored = snapshots.view_from(snapshots.snapshot_of(view))
    stretches = snapshots.stretches_of(view.journal)
    stored.journal = [event for _, stretch in stretches for event in snapshots.events_from(stretch)]
    return stored


def kept_of(view):
    """What is read of it, and what a retry or a fork would begin from."""
    moments = {call: view.marks.moment(*call, view.state) for call in view.marks.calls}
    return read([view]), json.loads(view.carried("")), view.marks.requests, view.marks.turns, moments


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in RELEASES for name in scenes_of(version)])
async def test_a_saved_run_replays_to_what_its_release_read_and_is_archived_whole(version, name):
    await check(version, name)


@pytest.mark.parametrize("version", RELEASES)
def test_every_ending_has_a_saved_run(version):
    pinned = (Path(__file__).parents[1] / "surface" / "releases" / f"{version}.json").read_text()
    endings = [ending for ending in ENDINGS if ending == "success" or f'"default": "{ending}"' in pinned]
    assert len(endings) >= 20
    results = [load(version, ending)["runs"][ending]["result"] for ending in endings]
    assert [AgentResult.model_validate(result).ending for result in results] == endings


@pytest.mark.parametrize(
    ("name", "sentence"),
    [
        ("chat_interrupt", "interrupted_by_message"),
        ("chat_continued_as_new", "handed_off"),
        ("undo_by_hand", "undo_over"),
    ],
)
async def test_a_saved_run_notices_a_changed_sentence(name, sentence, monkeypatch):
    monkeypatch.setitem(VERSIONS, 2, replace(VERSIONS[2], words=replace(VERSIONS[2].words, **{sentence: "Other."})))
    with pytest.raises(AssertionError):
        await check("0.2.0", name)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("step_that_a_worker_cant_decode", "looks_for_codec"),
        ("step_failed_by_every_worker", "prefers_shared_failure"),
        ("chat_of_quick_turns_a_slow_one_and_a_deploy", "describes_on_the_spot"),
        ("chat_of_quick_turns_a_slow_one_and_a_deploy", "lists_turns_late"),
    ],
)
async def test_a_saved_run_notices_a_rule_of_the_workflow_which_no_tape_can(name, flag, monkeypatch):
    monkeypatch.setitem(VERSIONS, 3, replace(VERSIONS[3], **{flag: False}))
    with pytest.raises((AssertionError, NondeterminismError)):
        await check("0.3.0", name)

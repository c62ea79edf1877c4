"""A query to a cold worker replays a history up to any point, such as events that no task has been given."""

import logging

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from endstop import EndstopPlugin
from tests.upgrades.scenarios import SCENARIOS
from tests.upgrades.test_histories import load

NEWS = ("workflow_execution_signaled", "workflow_execution_cancel_requested", "activity_task_completed")


def kind(event):
    return event.WhichOneof("attributes").removesuffix("_event_attributes")


async def is_refused(id, events, caplog):
    caplog.clear()
    await Replayer(workflows=[], plugins=[EndstopPlugin()]).replay_workflow(WorkflowHistory(id, events))
    # If a command in this process has had the SDK's core forward its logs, those of an earlier replay may come late.
    records = [record for record in caplog.records if not record.name.startswith("temporalio.core")]
    return any("AheadOfHistoryError" in caplog.handler.format(record) for record in records)


@pytest.mark.parametrize("name", SCENARIOS)
async def test_a_worker_refuses_to_act_on_what_no_task_was_given_and_on_nothing_else(name, caplog):
    caplog.set_level(logging.DEBUG, "temporalio.worker._workflow_instance")
    for id, executions in load("0.1.0", name)["histories"].items():
        for events in (WorkflowHistory.from_json(id, each).events for each in executions):
            kinds = [kind(event) for event in events]
            assert not await is_refused(id, events, caplog)
            for end in range(kinds.index("workflow_task_completed"), len(events)):
                follows_a_lost_task = "workflow_task_timed_out" in kinds[end - 3 : end]
                if kinds[end] == "workflow_task_scheduled" and kinds[end - 1] in NEWS and not follows_a_lost_task:
                    assert await is_refused(id, events[: end + 1], caplog), (id, kinds[: end + 1])


async def test_a_refusal_is_logged_only_for_debugging(caplog):
    [(id, [history])] = load("0.1.0", "success")["histories"].items()
    events = WorkflowHistory.from_json(id, history).events
    events = events[: [kind(event) for event in events].index("activity_task_completed") + 2]
    assert not await is_refused(id, events, caplog)
    caplog.set_level(logging.DEBUG, "temporalio.worker._workflow_instance")
    assert await is_refused(id, events, caplog)

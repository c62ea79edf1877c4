"""The runs that a release leaves: what the scripted model says in each, and where the release stops.

Every release and today's code import this, so it uses only the first release's public names.
"""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from endstop import Budget
from tests.support.provider_steps import call, calls, hang, http_error, overflow, say
from tests.support.runs import histories, seen

# Long enough for the worker to be killed first, even on a busy machine.
BACKOFF = 10
FAR_OFFSET = 90_000
# The results of these calls fill a history, so their run continues as new.
HISTORY_BYTES = 150_000
BATCH = [("page", {"n": n, "size": 30_000}) for n in range(8)]


def task(name):
    """A run's input, by which the provider finds its script."""
    return f"Task {name}."


def pages(count, size=10):
    # Claude signs its thinking over all that came before, so the provider refuses a prefix that has changed.
    return [call("page", n=n, size=size).with_(thinking=f"Page {n}.") for n in range(count)]


def delegated(name):
    return [call("helper", task=task(name)), PAY, ANSWER, ANSWER]


def read_the_artifact(request):
    artifact = re.search("artifact=([0-9a-f]{32})", request.results[0])[1]
    return call("read_artifact", artifact=artifact, offset=FAR_OFFSET)


async def ended(run, client):
    await run.result()


async def asked(run, client):
    await seen(run, "asked")


async def streaming(run, client):
    await seen(run, "text_delta")


async def backing_off(run, client):
    await seen(run, "model_failed")


async def approved(run, client):
    await run.approve((await seen(run, "asked")).pending.id)
    await run.result()


async def terminated(run, client):
    await seen(run, "asked")
    await client.temporal.get_workflow_handle(run.id).terminate()


async def paused(run, client):
    asked = await seen(run, "asked")
    await run.pause()
    await run.steer("Be brief.")
    await run.approve(asked.pending.id)


async def continued(run, client):
    """Until a second execution holds the run, which shows in its first completed task."""
    await seen(run, "tool_ended", len(BATCH))
    await run.steer("Be brief.")  # The server's count of the bytes may lag by one task, so give it another.
    while len(found := await histories(client, run.id)) < 2 or not any(
        event.HasField("workflow_task_completed_event_attributes") for event in found[-1].events
    ):
        await asyncio.sleep(0.2)


@dataclass
class Scenario:
    """
    Attributes:
        script: The model's replies, through to the end of the run.
        until: What the release's client does and waits for. With None, no worker of the release sees the run.
        state: Where that leaves the run.
        statuses: Those of the run's calls once it has ended, but for the answer.
        changes: To the agent. They travel with the run, and with none it is started by name.
        padding: Characters added to the input, to make the run's state large.
    """

    script: list
    until: Callable | None
    state: str
    statuses: list[str]
    changes: dict = field(default_factory=dict)
    padding: int = 0


ANSWER = call("submit_output", value=7)
PAY = call("pay", cents=5).with_(thinking="This needs approval.")
SMALL_WINDOW = {"context_window": 4_000}
OK = ["ok"]

RUNS = {
    "summary": Scenario([*pages(8, 1_500), ANSWER], ended, "ended", OK * 8, SMALL_WINDOW),
    "trim": Scenario([*pages(5, 1_500), overflow(), ANSWER], ended, "ended", OK * 5),
    "continued_inline": Scenario([calls(*BATCH), *pages(1), ANSWER], ended, "ended", OK * 9),
    "continued_paged": Scenario([calls(*BATCH), *pages(1), ANSWER], ended, "ended", OK * 9, padding=850_000),
    "sub_agent": Scenario(delegated("sub_agent"), approved, "ended", OK),
    "terminated": Scenario([*pages(1), PAY], terminated, "ended", ["ok", "not_run"]),
    "approval": Scenario([*pages(1), PAY, ANSWER], asked, "needs_approval", OK * 2),
    "approval_responses": Scenario([*pages(1), PAY, ANSWER], asked, "needs_approval", OK * 2, {"model": "gpt-6-luna"}),
    "approval_chat": Scenario([*pages(1), PAY, ANSWER], asked, "needs_approval", OK * 2, {"model": "compat/local"}),
    "after_a_summary": Scenario([*pages(8, 1_500), PAY, ANSWER], asked, "needs_approval", OK * 9, SMALL_WINDOW),
    "after_a_budget_note": Scenario(
        [*pages(3), PAY, ANSWER], asked, "needs_approval", OK * 4, {"budget": Budget(max_llm_calls=5)}
    ),
    "artifact": Scenario([*pages(1, 100_000), PAY, read_the_artifact, ANSWER], asked, "needs_approval", OK * 3),
    "sub_agent_approval": Scenario(delegated("sub_agent_approval"), asked, "needs_approval", OK),
    "paused": Scenario([PAY, ANSWER], paused, "paused", OK),
    "mid_batch": Scenario([calls(*BATCH, ("pay", {"cents": 5})), ANSWER], continued, "needs_approval", OK * 9),
    "in_a_model_call": Scenario([*pages(1), hang("So far"), ANSWER], streaming, "running", OK),
    "in_an_idempotent_tool": Scenario([call("look"), ANSWER], streaming, "running", OK),
    "in_another_tool": Scenario([call("charge"), ANSWER], streaming, "running", ["outcome_unknown"]),
    "backoff": Scenario([*pages(1), http_error(503, retry_after=BACKOFF), ANSWER], backing_off, "running", OK),
    "unseen": Scenario([*pages(1), ANSWER], None, "running", OK),
}


class ScriptedReplies:
    """The provider's `respond`, which follows each run's script. `requests` has each run's, without summaries."""

    def __init__(self, scripts):
        self._scripts = {name: iter(script) for name, script in scripts.items()}
        self.requests = {name: [] for name in scripts}

    def __call__(self, request):
        name = re.findall(r"Task (\w+)\.", " ".join(request.user_texts))[-1]
        if not request.tools:
            # It runs on, so that where it is cut shows any change in the shares of the window.
            return http_error(400) if name == "trim" else say("All was dots. " * 1_000)
        self.requests[name].append(request)
        step = next(self._scripts[name])
        return step(request) if callable(step) else step

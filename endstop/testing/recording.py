"""An exported run as a test: today's agent, on the replies and results of that day."""

import os
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from endstop.activities.job import Job
from endstop.activities.model_calls import replies
from endstop.activities.table import run_step
from endstop.activities.tool_calls import tool
from endstop.activities.tool_calls.authorise import DeniedError, OutOfOrderError, authorise, validate
from endstop.agent.config import AgentConfig
from endstop.exceptions import ConfigError
from endstop.files.content import Content
from endstop.records import events as on
from endstop.records import signals
from endstop.records import steps as do
from endstop.records.data import faults
from endstop.records.errors import ending_of
from endstop.records.ids import call_number
from endstop.records.messages import ToolResult
from endstop.records.models import Reply
from endstop.records.outcomes import Failed, Inherited, NeedsPerson, Outcome, OutOfOrder, Prepared, Replied, Returned
from endstop.records.result import AgentResult, Pending
from endstop.records.spec import Resumption, RunInput
from endstop.runs.handles.exporting import RecordedRound, Recording
from endstop.runs.reading import answer_types
from endstop.runs.reading.first_release import READ_ONLY_TOOLS
from endstop.testing.in_memory import Runs, run_with

T = TypeVar("T")

STOPS: dict[str, Any] = {"refused": "refused", "truncated": "truncated", "paused": "paused"}
# The endings that come of the replies and the agent alone. Any other is taken as it was recorded.
OWN_ENDINGS = {"success", "schema_validation_failed", "ambiguous_tool_turn", "schema_not_called", "output_truncated"}
OWN_ENDINGS |= {"refused", "rejected", "stuck"}


async def replay(agent: AgentConfig[T], path: str | os.PathLike[str]) -> AgentResult[T]:
    """Put an exported run or turn through `agent` as it is today, with no server, model or tool, and return the result.

    Its schemas, policies, approvals, `accept` and a function grader run for real.

    Raises:
        AssertionError: A call is now treated otherwise, or the run ends otherwise. The message says where.
        ConfigError: The file can't be read, or isn't an exported run.
    """
    try:
        recording = Recording.model_validate_json(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        cause = faults(error) if isinstance(error, ValidationError) else str(error)
        raise ConfigError(f"{path} can't be read as an exported run. {cause}") from None
    differences: list[str] = []
    driver = partial(_Replaying, recording, differences)
    result = await run_with(driver, agent, Content(recording.input), recording.context, recording.allowed_tools)
    if (was := ending_of(recording.error)) not in OWN_ENDINGS and result.error:
        result = result.model_copy(update={"error": recording.error})
    if result.ending != was:
        differences.append(
            f"It ended in {was}, and now in {result.ending}. {result.error.message if result.error else ''}"
        )
    elif not _holds(result.parsed, recording.answer):
        differences.append(f"Its answer was {recording.answer!r:.500}, and now is {result.parsed!r:.500}.")
    if differences:
        name = f"Turn {recording.message_id} of" if recording.message_id else "Run"
        raise AssertionError("\n".join([f"{name} {recording.run_id} goes otherwise today.", *differences]))
    return answer_types.typed(result, answer_types.shapes_of(agent))


def _holds(answer: Any, recorded: Any) -> bool:
    """A field that has been added since is no difference."""
    if isinstance(answer, dict) and isinstance(recorded, dict):
        return all(key in answer and _holds(answer[key], value) for key, value in recorded.items())
    return bool(answer == recorded)


class _Replaying(Runs):
    def __init__(self, recording: Recording, differences: list[str], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._left, self._differences = deque(recording.rounds), differences
        self._round: RecordedRound | None = None
        self._first_call = 1
        self._recording = recording

    async def run(self, id: str, request: RunInput) -> AgentResult[Any]:
        """It begins as the retry of a turn does: with the agent and the trail that there were by then, and its task."""
        resumes = Resumption(run_id=self._recording.run_id, path=self._recording.path, after=1, is_from_start=True)
        return await super().run(id, request.model_copy(update={"resumes": resumes}))

    async def inheritance(self, step: do.Inherit) -> Inherited:
        calls, untrusted = self._recording.earlier.calls, self._recording.earlier.untrusted
        return Inherited(
            messages=(), more=False, trail=calls or (), untrusted=untrusted, trail_is_dropped=calls is None
        )

    async def perform(self, step: do.Work) -> Outcome:
        job = Job(self.resources, self)
        if isinstance(step, do.CallModel) and step.trial:  # A recording doesn't say what its provider would take.
            return Failed(kind="permanent", message="A replay makes no trials.")
        if isinstance(step, do.CallModel):
            return await self._reply(job, step)
        if isinstance(step, do.CallStep):
            return await self._call(job, step)
        outcome = await super().perform(step)
        if not (isinstance(outcome, Prepared) and (spec := outcome.spec)):
            return outcome
        quiet = {"has_hooks": False, "has_stores": False, "grader": spec.grader if spec.grader == "function" else None}
        settings = spec.settings.model_copy(update={"on_error": "keep", "fallbacks": ()})
        return Prepared(
            spec=spec.model_copy(update=quiet | {"windows": {}, "settings": settings}), untrusted=self._read_next
        )

    @property
    def _read_next(self) -> tuple[str, ...]:
        return self._left[0].untrusted if self._left else ()

    def observe(self, event: on.Event) -> None:
        """The loop itself answers a call to a tool that the agent no longer has, or has no budget for."""
        if isinstance(event, on.ToolEnded) and event.result.status in ("unknown_tool", "not_run") and self._round:
            recorded = self._recorded(event.result.call_id)
            if recorded.status != event.result.status and self._round.kind == "calls":
                now = f"{event.result.status}: {event.result.content}"
                self._differences.append(
                    f"The call {recorded.call_id} to {recorded.tool} was {recorded.status}, and now is {now}"
                )

    def _recorded(self, call_id: str) -> ToolResult:
        """A retry's or a fork's calls were numbered on from the earlier run's."""
        assert self._round
        id = self._round.turn.calls[call_number(call_id) - self._first_call].id
        return next(each for each in self._round.results if each.call_id == id)

    def decision(self, pending: Pending) -> signals.Decision:
        if pending.kind == "budget":  # The recording has only the rounds that its run was given the budget for.
            return signals.Approval(id=pending.id)
        if not (decided := self._round and self._round.confirmation):
            return signals.Denial(id=pending.id, reason="Nobody confirmed this in the recording.")
        if decided.decision == "denied":
            return signals.Denial(id=pending.id, reason=decided.text)
        return signals.Approval(id=pending.id, arguments=decided.arguments)

    async def _reply(self, job: Job, step: do.CallModel) -> Outcome:
        self._first_call += len(self._round.turn.calls) if self._round else 0
        if not self._left:
            return Failed(kind="permanent", message="The recording has no more replies.")
        self._round = recorded = self._left.popleft()
        for text in recorded.steering:
            self.post(step.run.id, signals.Steer(text=text))
        spec, _ = await self.conversation(step.run, step.position)
        reply = Reply(turn=recorded.turn, stop=STOPS.get(recorded.kind, "done"))
        return await replies.read(job, step.run, spec, Replied(reply=reply))

    async def _call(self, job: Job, step: do.CallStep) -> Outcome:
        """The checks on a call are made anew, and its result is the recorded one."""
        assert self._round
        if step.call.name.startswith("transfer_to_") and self._is_handoff(job, step):
            return await run_step(job, step)
        id = (result := self._recorded(step.call.id)).call_id
        was = "put to a person" if id in self._round.asked else _treatment(result)
        try:
            now, arguments = await self._treatment(job, step)
        except OutOfOrderError:
            return OutOfOrder()
        if now == was and not _holds(arguments, before := self._round.arguments.get(id)):
            said = [repr(each) if each is not None else "the model's own" for each in (before, arguments)]
            self._differences.append(
                f"The call {id} to {step.call.name} had other arguments: {said[0]}, and now {said[1]}."
            )
        # Approvals let calls through in another order than the model's, so a cap may now turn this one away sooner.
        is_denied_either_way = now == "denied" and was == "put to a person" and result.status == "denied"
        if (
            now != was
            and not (is_denied_either_way and len(self._round.asked) > 1)
            and step.call.name not in READ_ONLY_TOOLS
        ):
            self._differences.append(f"The call {id} to {step.call.name} was {was}, and now is {now}.")
        return Returned(result=result.model_copy(update={"call_id": step.call.id}), untrusted=self._read_next)

    def _is_handoff(self, job: Job, step: do.CallStep) -> bool:
        agent = job.resources.registry.get(step.run.key)
        return bool(agent and all(each.name != step.call.name for each in agent.tools))

    async def _treatment(self, job: Job, step: do.CallStep) -> tuple[str, dict[str, Any] | None]:
        """With the arguments that a person would be shown, or that a policy has rewritten."""
        if not (found := await tool.look_up(job, step.run.key, step.call.name, step.run)):
            return "unknown_tool", None
        try:
            given = await validate(job, found, step.call.arguments)
            ruled = await authorise(job, step, found, tool.context_of(job, step), given)
        except DeniedError:
            return "denied", None
        except OutOfOrderError:
            raise
        except Exception:
            return "invalid_arguments", None
        if isinstance(ruled, NeedsPerson):
            return "put to a person", ruled.arguments
        return "allowed", None if ruled is given else ruled.json


def _treatment(result: ToolResult) -> str:
    return result.status if result.status in ("unknown_tool", "invalid_arguments", "denied") else "allowed"

"""A conversation's journal as the events of one AG-UI run. There is no I/O here."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from ag_ui import core as ui

from endstop.api.ag_ui import interrupts
from endstop.api.ag_ui.mirror import Mirror
from endstop.api.outside import View
from endstop.records import events as on
from endstop.records.data import digest
from endstop.records.findings import Citation
from endstop.records.ids import BUDGET_HOLD, outer_call_id
from endstop.records.result import AgentResult
from endstop.records.usage import Usage

# The protocol has no word for these, so they go as they are, in custom events.
CUSTOM = (
    on.AnswerDelta,
    on.AnswerRejected,
    on.ApprovalUnused,
    on.Decided,
    on.FellBack,
    on.HandedOff,
    on.LateResult,
    on.ModelFailed,
    on.Paused,
    on.Resumed,
    on.WaitStarted,
    on.Warned,
)
COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
# CopilotKit has this in the `forwardedProps` of each request.
COPILOTKIT = "__copilotkitRequestId"


class Translation:
    """It is given each event from the start of a turn. Those through the cursor `told` only bring it up to date.

    It translates only what the caller's `view` shows of an event. The rest only tells it when the turn is at rest.
    """

    def __init__(self, request: ui.RunAgentInput, agent: str, told: int, view: View) -> None:
        self._request, self._agent, self._told, self._view = request, agent, told, view
        self._mirror = Mirror(request.messages)
        self.cursor = 0
        self.asked: dict[str, on.Asked] = {}
        self._turn = self._prefix = self._reply = self._step = ""
        self._is_reply_withheld = False
        self._running: set[str] = set()
        self._calls: set[str] = set()
        self._sub_agents: dict[str, on.SubAgentStarted] = {}
        self._announced: dict[str, str] = {}
        # This AG-UI run's usage by model, and all that the turn's own model calls have used.
        self._usage: dict[str | None, Usage] = {}
        self._counted = Usage()

    @property
    def is_busy(self) -> bool:
        """Whether a call is at work, and so may yet end or ask."""
        if any(asked.pending.call_id == BUDGET_HOLD for asked in self.asked.values()):
            return False
        return bool(self._running - {asked.pending.call_id for asked in self.asked.values()})

    @property
    def to_ask(self) -> dict[str, on.Asked]:
        """The open items that become interrupts. One that the caller can't read is for someone else to decide."""
        return {id: asked for id, asked in self.asked.items() if self._view.shows_content(asked.pending)}

    def start(self, refused: Mapping[str, str]) -> Iterator[ui.BaseEvent]:
        """`refused` says why earlier messages were set aside, by their ids."""
        request = self._request
        yield self._started()
        for id, reason in refused.items():
            yield ui.CustomEvent(name="endstop.refused", value={"messageId": id, "reason": reason})
        props = request.forwarded_props
        given = {
            "tools": request.tools,
            "context": request.context,
            "state": request.state,
            "forwardedProps": props.keys() - {"regenerate", COPILOTKIT} if isinstance(props, dict) else props,
        }
        if ignored := [name for name, value in given.items() if value]:
            yield ui.CustomEvent(name="endstop.ignored", value={"fields": ignored})

    def take(self, event: on.Event) -> Iterator[ui.BaseEvent]:
        is_live = isinstance(event, on.Live)
        if self._view.shows(event):
            shown = self._view.of(event)
            if event.cursor > self._told or (is_live and event.cursor == self._told):
                yield from self._announce()
                yield from self._tell(shown)
                if isinstance(event, CUSTOM) or self._awaits_another(event):
                    yield ui.CustomEvent(name=f"endstop.{event.type}", value=self._view.data(event))
            self._note(shown)
            if isinstance(event, on.TurnStarted):
                yield from self._mirror.drop_own_results(self._prefix)
        self._note_work(event)
        self.cursor = max(self.cursor, event.cursor)

    def interrupt(self, refusals: dict[int, str], expiries: dict[str, datetime]) -> Iterator[ui.BaseEvent]:
        """End the run with all that is asked. `refusals` says why a decision failed, by its item's cursor."""
        found = []
        # CopilotKit makes a result of each decision on a "tool_call", and only a snapshot can take that back.
        props = self._request.forwarded_props
        would_keep_own_results = isinstance(props, dict) and COPILOTKIT in props and not self._mirror.snapshot()
        for id, asked in self.to_ask.items():
            # A sub-agent's item has an id that begins with that of the call that started it.
            child = self._sub_agents.get(outer_call_id(id))
            call_id = self._id(asked.pending.call_id) if asked.pending.call_id in self._calls else ""
            place = interrupts.Place(asked.cursor, self.cursor, self._turn)
            child_id = child.run_id if child else None
            made = interrupts.interrupt(place, self._view, asked.pending, call_id, child_id, refusals.get(asked.cursor))
            made.expires_at = expiries[id].isoformat() if id in expiries else None
            if would_keep_own_results and made.reason == "tool_call":
                made.reason = "confirmation"
            found.append(made)
        yield from self._announce()
        yield from self._close(found)
        yield self._finished(ui.RunFinishedInterruptOutcome(interrupts=found))

    def end(self, result: AgentResult[Any]) -> Iterator[ui.BaseEvent]:
        rest = {
            name: each for name, each in self._view.data(result).items() if name not in ("run_id", "parsed", "output")
        }
        metadata, result = {"endstop": rest}, self._view.of(result)
        yield from self._close()
        if not result.error:
            yield self._finished(ui.RunFinishedSuccessOutcome(), result=result.parsed, metadata=metadata)
        elif result.ending == "cancelled":
            yield self._finished(ui.RunFinishedCancelledOutcome(), metadata=metadata)
        else:
            message = result.error.message or _for_a_customer(result)
            yield from self.fail(message, result.ending, usage=self._tokens(), metadata=metadata)

    def fail(self, message: str, code: str, **fields: Any) -> Iterator[ui.BaseEvent]:
        """A client forgets its interrupts only when a run finishes, and sends no message while it has any.

        So a resume is finished first, and the error is a run of its own.
        """
        if self._request.resume:
            yield from self._close()
            thread_id, run_id = self._request.thread_id, self._request.run_id
            yield ui.RunFinishedEvent(thread_id=thread_id, run_id=run_id, outcome=ui.RunFinishedCancelledOutcome())
            yield self._started()
        yield ui.RunErrorEvent(message=message, code=code, **fields)

    def _awaits_another(self, event: on.Event) -> bool:
        return isinstance(event, on.Asked) and not self._view.shows_content(event.pending)

    def _note(self, event: on.Event) -> None:
        match event:
            case on.TurnStarted():
                self._turn, self._counted = event.id, Usage()
                self._prefix = digest([self._request.thread_id, event.id])
            case on.RunStarted() | on.HandedOff():
                self._agent = event.agent or self._agent
            case on.ModelStarted():
                self._reply = self._id(f"reply_{event.cursor}")
            case on.ModelReplied():
                self._counted += event.usage
                self._calls = {call.id for call in event.turn.calls}
            case on.ModelFailed():
                self._counted += event.usage
            case on.SubAgentStarted():
                self._sub_agents[event.call_id] = event
            case on.ToolEnded():
                self._sub_agents.pop(event.result.call_id, None)

    def _note_work(self, event: on.Event) -> None:
        match event:
            case on.ModelReplied():
                self._running = {call.id for call in event.turn.calls}
                self._is_reply_withheld = event.is_draft and not self._view.has_inside
            case on.WaitStarted():
                self._running.discard(event.wait.call_id)
            case on.ToolEnded():
                self._running.discard(event.result.call_id)
            case on.Asked():
                self.asked[event.pending.id] = event
            case on.Decided():
                self.asked.pop(event.id, None)

    def _tell(self, event: on.Event) -> Iterator[ui.BaseEvent]:
        match event:
            case on.ModelStarted():
                yield from self._end_step()
                self._step = f"model call {event.step}"
                yield ui.StepStartedEvent(step_name=self._step)
            case on.ReasoningDelta() if self._step:
                yield from self._mirror.reason(self._reply, event.offset, event.text)
            case on.TextDelta(call_id=None) if self._step:
                yield from self._mirror.write(self._reply, self._agent, event.offset, event.text)
            case on.TextDelta(call_id=str(call_id)):
                value = {"toolCallId": self._id(call_id), "text": event.text}
                yield ui.CustomEvent(name="endstop.tool_progress", value=value)
            case on.ModelReplied() if event.kind != "summary":
                yield from self._mirror.complete_reasoning(self._reply, event.turn.reasoning)
                yield from self._mirror.complete(self._reply, self._agent, event.turn.text)
                yield from self._cite(event.turn.citations)
                if ran := [each.model_dump(mode="json") for each in event.turn.provider_calls]:
                    yield ui.CustomEvent(name="endstop.provider_calls", value={"messageId": self._reply, "calls": ran})
                for call in event.turn.calls:
                    yield from self._mirror.call(self._reply, self._agent, self._id(call.id), call)
            case on.ModelReplied() | on.ModelFailed():
                yield from self._mirror.withdraw(self._reply, with_reasoning=True)
            case on.SubAgentStarted():
                self._sub_agents[event.call_id] = event
                yield from self._announce()
            case on.ToolEnded(result=result):
                if result.call_id in self._announced:
                    child = self._announced.pop(result.call_id)
                    if result.status == "ok":
                        yield ui.SubagentFinishedEvent(subagent_run_id=child, result=result.content)
                    else:
                        yield ui.SubagentErrorEvent(subagent_run_id=child, message=result.content, code=result.status)
                yield from self._mirror.result(self._id(result.call_id), result)
            case on.TurnEnded() if self._turn in event.ids:
                if self._is_reply_withheld and isinstance(event.result.parsed, str):
                    yield from self._mirror.complete(self._reply, self._agent, event.result.parsed)
                    yield from self._cite(event.result.citations)
                # What is left was used by sub-agents and a grader, whose models the journal doesn't name.
                rest = {name: getattr(event.result.usage, name) - getattr(self._counted, name) for name in COUNTS}
                self._charge(None, Usage(**{name: max(0, count) for name, count in rest.items()}))
        if isinstance(event, on.ModelReplied | on.ModelFailed):
            self._charge(event.model, event.usage)
            yield from self._end_step()

    def _cite(self, citations: Sequence[Citation]) -> Iterator[ui.BaseEvent]:
        if shown := [self._view.data(each) for each in citations]:
            yield ui.CustomEvent(name="endstop.citations", value={"messageId": self._reply, "citations": shown})

    def _announce(self) -> Iterator[ui.BaseEvent]:
        """Each AG-UI run starts the sub-agents anew that the one before it left suspended."""
        for call_id, started in self._sub_agents.items():
            if call_id not in self._announced:
                self._announced[call_id] = started.run_id
                yield ui.SubagentStartedEvent(
                    subagent_run_id=started.run_id,
                    name=started.agent,
                    parent_tool_call_id=self._id(call_id),
                    parent_message_id=self._reply,
                )

    def _end_step(self) -> Iterator[ui.BaseEvent]:
        yield from self._mirror.stop_writing()
        if self._step:
            yield ui.StepFinishedEvent(step_name=self._step)
        self._step = ""

    def _close(self, found: Sequence[ui.Interrupt] = ()) -> Iterator[ui.BaseEvent]:
        """A client refuses a run that finishes with anything open."""
        yield from self._end_step()
        for child in self._announced.values():
            own = [each.id for each in found if each.subagent_run_id == child]
            outcome = ui.SubagentFinishedSuspendedOutcome(interrupt_ids=own)
            yield ui.SubagentFinishedEvent(subagent_run_id=child, outcome=outcome)
        self._announced = {}

    def _started(self) -> ui.RunStartedEvent:
        request = self._request
        return ui.RunStartedEvent(
            thread_id=request.thread_id,
            run_id=request.run_id,
            parent_run_id=request.parent_run_id,
            protocol_version=ui.PROTOCOL_VERSION,
        )

    def _finished(self, outcome: ui.RunFinishedOutcome, **fields: Any) -> ui.RunFinishedEvent:
        thread_id, run_id = self._request.thread_id, self._request.run_id
        return ui.RunFinishedEvent(thread_id=thread_id, run_id=run_id, outcome=outcome, usage=self._tokens(), **fields)

    def _charge(self, model: str | None, usage: Usage) -> None:
        if usage.total_tokens:
            self._usage[model] = self._usage.get(model, Usage()) + usage

    def _tokens(self) -> list[ui.TokenUsage]:
        return [
            ui.TokenUsage(
                model=model,
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                total_tokens=usage.total_tokens,
                cached_input_tokens=usage.cache_read_tokens,
                cache_write_input_tokens=usage.cache_write_tokens,
            )
            for model, usage in self._usage.items()
        ]

    def _id(self, name: str) -> str:
        return f"{self._prefix}-{name}"


def _for_a_customer(result: AgentResult[Any]) -> str:
    """Why a turn failed, for one who isn't shown the error's own words."""
    sentences = [f"The turn ended as {result.ending}."]
    if result.set_aside:
        sentences.append("A message of yours couldn't be used, and was set aside. You can send another.")
    if result.dropped_files:
        sentences.append(f"These files were left out: {', '.join(result.dropped_files)}.")
    return " ".join(sentences)

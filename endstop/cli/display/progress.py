"""What a run is doing now and what it has spent, kept up from its events in constant space."""

import math
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from rich.console import Console
from rich.text import Text

from endstop.cli.display.lines import (
    Line,
    amount,
    awaited,
    called,
    cost,
    indented,
    marked,
    numbered,
    reasoned,
    rows,
    span,
    waited,
)
from endstop.cli.display.output import text
from endstop.records import events as on
from endstop.records.budget import Budget
from endstop.records.ids import BUDGET_HOLD, outer_call_id
from endstop.records.result import RunStatus
from endstop.records.usage import Usage

SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
BAR = 10
KEPT_CHARACTERS = 2_000
MODEL_ROWS = 8
TOOL_ROWS = REASONING_ROWS = 3


@dataclass
class Flight:
    """A model call or a tool call that has yet to end, with the end of what it has streamed."""

    label: Text
    since: datetime
    tail: str = ""
    reasoning: str = ""


class Progress:
    """Given a `status`, it starts from there, and counts none of the events that this already covers."""

    def __init__(self, status: RunStatus | None = None) -> None:
        status = status or RunStatus(id="", agent="", state="running")
        self.budget: Budget | None = status.budget
        self.usage, self.step = status.usage, status.step
        self._tool_calls, self._counted = status.usage.tool_calls, status.cursor
        self._paused = status.state == "paused"
        self._awaiting = {id: id for id in status.awaiting}
        self._waits = {wait.call_id: waited(wait) for wait in status.waits}
        self._is_idle, self._turn = status.state == "idle", ""
        # The limits that the run's latest item for more budget proposes.
        self._proposed: dict[str, Any] = {}
        self._flights: dict[str | None, Flight] = {}

    def take(self, event: on.Event) -> None:
        if event.cursor > self._counted:
            self._count(event)
        match event:
            case on.RunStarted():
                self.budget = event.budget
            case on.ModelStarted():
                self._flights[None] = Flight(text(event.model, "dim"), event.time)
            case on.ModelReplied() | on.ModelFailed() | on.TextReset():
                self._flights.pop(None, None)
            case on.ToolStarted():
                self._flights[event.call.id] = Flight(called(event.call), event.time)
            case on.ToolEnded():
                self._flights.pop(ended := event.result.call_id, None)
                # The id of a sub-agent's wait begins with that of the call.
                self._waits = {id: what for id, what in self._waits.items() if outer_call_id(id) != ended}
            case on.WaitStarted():
                self._flights.pop(event.wait.call_id, None)
                self._waits[event.wait.call_id] = waited(event.wait)
            case on.TurnStarted():
                self._is_idle, self._turn, self._paused = False, event.id, False
            case on.TurnEnded() if self._turn in ("", *event.ids):  # Else a waiting message was withdrawn.
                self._is_idle = True
            case on.TextDelta() if flight := self._flights.get(event.call_id):
                flight.tail = (flight.tail + event.text)[-KEPT_CHARACTERS:]
            case on.ReasoningDelta() if flight := self._flights.get(None):
                flight.reasoning = (flight.reasoning + event.text)[-KEPT_CHARACTERS:]
            case on.Asked():
                self._flights.pop(event.pending.call_id, None)
                self._awaiting[event.pending.id] = awaited(event.pending)
                if event.pending.call_id == BUDGET_HOLD:
                    self._proposed = event.pending.arguments
            case on.Decided():
                self._awaiting.pop(event.id, None)
                if self.budget and event.decision == "approved" and outer_call_id(event.id) == BUDGET_HOLD:
                    self.budget = replace(self.budget, **event.arguments or self._proposed)
            case on.Paused() | on.Resumed():
                self._paused = isinstance(event, on.Paused)
            case on.RunEnded():
                self.usage = event.usage

    def _count(self, event: on.Event) -> None:
        self.step = event.step
        if isinstance(event, on.TurnStarted):  # Each turn has the whole budget.
            self.usage, self._tool_calls = Usage(), 0
        if isinstance(event, on.ModelReplied | on.ModelFailed | on.ToolEnded) and event.usage:
            self.usage += event.usage
        if isinstance(event, on.ModelReplied) and event.kind == "calls":
            self._tool_calls += len(event.turn.calls)

    def meter(self) -> Text:
        """How much of each budget is used."""
        if not (budget := self.budget):
            return text("starting", "dim")
        most_tokens = f"/{amount(budget.max_tokens)}" if budget.max_tokens else ""
        facts = [
            f"step {self.step}/{budget.max_llm_calls}",
            f"tools {min(self._tool_calls, budget.max_tool_calls)}/{budget.max_tool_calls}",
            f"{amount(self.usage.total_tokens)}{most_tokens} tokens",
            cost(self.usage) + (f" of ${budget.max_cost_usd:g}" if budget.max_cost_usd else ""),
        ]
        return text(" · ".join(facts), "dim")

    def _bar(self) -> Text:
        filled = min(BAR, math.ceil(BAR * self.step / self.budget.max_llm_calls)) if self.budget else 0
        style = "yellow" if filled > 0.7 * BAR else "blue"
        return text("━" * filled, style) + text(f"{'─' * (BAR - filled)}  ", "dim")

    def picture(self, console: Console) -> Text:
        """What is in flight, and under it the meter. It always fits the screen."""
        if self._is_idle:
            return text("idle until the next message", "dim")
        now = datetime.now(UTC)
        spinner = SPINNER[int(now.timestamp() * 10) % len(SPINNER)]
        above: list[Text] = []
        for call_id, flight in self._flights.items():
            took = text(span(max(1, (now - flight.since).total_seconds())), "dim")
            tail = text(flight.tail.strip(), "dim" if call_id else "")
            if call_id:
                head, body = marked(spinner, "blue", flight.label, took, one_row=True), marked(" ", "", tail)
            else:
                head = numbered(self.step, Text(" ").join([flight.label, text(spinner, "blue"), took]))
                body = indented(tail)
            above += rows(console, head)
            above += _last_of_reasoning(console, flight.reasoning)
            above += list(rows(console, body))[-(TOOL_ROWS if call_id else MODEL_ROWS) :] if tail else []
        waits = ["paused"] if self._paused else []
        waits += [f"awaiting {what}" for what in self._awaiting.values()]
        waits += self._waits.values()
        footer = [self._bar() + self.meter(), *([text(", ".join(waits[:5]), "yellow")] if waits else [])]
        below = [row for body in footer for row in rows(console, Line(Text(), body, one_row=True))]
        return Text("\n").join([*above, Text(), *below][-max(1, console.height - 1) :])


def _last_of_reasoning(console: Console, words: str) -> list[Text]:
    """The mark stays on the first row that is shown, while the rows before it scroll away."""
    if not words.strip():
        return []
    line = reasoned(" ".join(words.split()))
    first, *rest = list(rows(console, line))[-REASONING_ROWS:]
    return [line.margin + first[line.margin.cell_len :], *rest]

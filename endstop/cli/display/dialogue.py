"""A conversation's events as a dialogue: what was said and done, without the accounts of each model call."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from endstop.cli.display.lines import (
    BLANK,
    INDENT,
    Line,
    Narrator,
    answer,
    indented,
    ran_by_provider,
    sources,
    spent,
    task,
)
from endstop.cli.display.output import text
from endstop.records import events as on
from endstop.records.result import AgentResult


class Dialogue(Narrator):
    """`own` holds the ids of the messages that were sent from here. Without `answers`, theirs are left out."""

    def __init__(self, id: str, agent: str, *, answers: bool) -> None:
        super().__init__(id)
        self.own: set[str] = set()
        self._agent, self._answers = agent, answers
        self._last_calls: set[str] = set()

    def lines(self, event: on.Event) -> list[Line]:
        if isinstance(event, on.ModelReplied):  # Reasoning is shown only while it is written.
            event = event.model_copy(update={"turn": event.turn.model_copy(update={"native": None})})
        usual = super().lines(event)
        match event:
            case on.RunStarted():
                self._agent = event.agent
                return [] if self._turn in self.own else task(event)
            case on.HandedOff():
                self._agent = event.agent
            case on.MessageReceived() if event.id in self.own:
                return []
            case on.ModelReplied():
                self._last_calls = {call.id for call in event.turn.calls} if event.kind == "answer" else set()
                said = event.turn.text.strip() if event.turn.calls and event.kind != "summary" else ""
                return [*ran_by_provider(event.turn.provider_calls), indented(text(said))] if said else usual[1:]
            case on.ToolEnded(result=result) if result.status == "ok":
                # The answer and the handoff each have their own lines.
                if result.call_id in self._last_calls or result.tool.startswith("transfer_to_"):
                    return []
            case on.RunEnded() | on.TrialEnded():
                return []
            case on.TurnEnded():
                is_shown = self._answers or self.own.isdisjoint(event.ids)
                return [BLANK, *self._reply(event.result), BLANK] if is_shown else list(_faults(event.result))
        return usual

    def _reply(self, result: AgentResult[Any]) -> Iterator[Line]:
        facts = " · ".join(filter(None, [result.terminal, spent(result.usage)]))
        yield Line(text("  ●  ", "cyan"), text(self._agent, "bold cyan") + text(f"  {facts}", "dim"), one_row=True)
        said = (*spoken(result), *sources(result.citations))
        yield from (Line(Text(" " * INDENT) + line.margin, line.body) for line in said)
        yield from _faults(result)


def spoken(result: AgentResult[Any]) -> Iterator[Line]:
    """A typed answer that holds one text and no more reads as that text."""
    match list(result.parsed.values()) if isinstance(result.parsed, dict) else None:
        case [str() as words]:
            return iter([Line(Text(), text(words))])
        case _:
            return answer(result)


def _faults(result: AgentResult[Any]) -> Iterator[Line]:
    if error := result.error:
        yield indented(text(f"✗ {error.category}", "bold red") + text(f"  {error.message}"))

"""A run's effects, with a mark on those that a person must look at."""

from collections.abc import Iterator, Sequence

from pydantic_core import to_json
from rich.text import Text

from endstop.cli.display.lines import Line, called, excerpt
from endstop.cli.display.output import text
from endstop.records.effects import Effect
from endstop.records.messages import Call

STYLES = {"done": "green", "undone": "dim", "unknown": "bold yellow", "undo_failed": "bold red"}


def effect_lines(effects: Sequence[Effect], run_id: str) -> Iterator[Line]:
    for effect in effects:
        mark = text(f"{'!' if effect.needs_attention else ' '} {effect.state:12}", STYLES[effect.state])
        place = effect.call_id if effect.run_id == run_id else f"{effect.call_id} of {effect.run_id}"
        call = called(Call(name=effect.tool, arguments=to_json(effect.arguments).decode())) if effect.tool else Text()
        yield Line(mark, call + text(f"  {place}", "dim"))
        if effect.detail:
            yield Line(Text(" " * 16), text(excerpt(effect.detail), "dim"))
    if count := sum(effect.needs_attention for effect in effects):
        yield Line(Text(), text(f"A person must look at the {count if count > 1 else 'one'} marked with !.", "yellow"))

"""A run's effects, with a mark on those that a person must look at."""

from collections.abc import Iterator, Sequence

from pydantic_core import to_json
from rich.text import Text

from endstop.cli.display.lines import Line, called, excerpt
from endstop.cli.display.output import text
from endstop.records.effects import Effect
from endstop.records.messages import Call

STYLES = {"done": "green", "undone": "dim", "unknown": "bold yellow", "undo_failed": "bold red"}


def effect_lines(effects: Sequence[Effect], run_id: str, *, is_working: bool = False) -> Iterator[Line]:
    """While the run `is_working`, a call that has no result yet needs nobody."""
    count = 0
    for effect in effects:
        is_in_flight = is_working and effect.tool and effect.state == "unknown" and effect.status is None
        count += (is_marked := effect.needs_attention and not is_in_flight)
        mark = text(f"{'!' if is_marked else ' '} {effect.state:12}", STYLES[effect.state])
        place = effect.call_id if effect.run_id == run_id else f"{effect.call_id} of {effect.run_id}"
        call = called(Call(name=effect.tool, arguments=to_json(effect.arguments).decode())) if effect.tool else Text()
        yield Line(mark, call + text(f"  {place}", "dim"))
        if effect.detail:
            yield Line(Text(" " * 16), text(excerpt(effect.detail), "dim"))
    if count:
        yield Line(Text(), text(f"A person must look at the {count if count > 1 else 'one'} marked with !.", "yellow"))

"""A run's result, as a command's output and exit status."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_jsonable_python
from rich.text import Text

from endstop.cli.display.lines import Line, print_lines
from endstop.cli.display.output import note, print_json, stderr, stdout, text
from endstop.cli.status import Status
from endstop.records.result import AgentResult


def print_result(result: AgentResult[Any], *, as_json: bool) -> Status:
    """The answer, or else the model's last text, goes to stdout. Remarks on it go to stderr."""
    if as_json:
        print_json(result)
    else:
        for message in result.undelivered:
            note(f"No model read this steering message: {message}")
        if result.scores:
            note(", ".join(f"{name} {score:g}" for name, score in result.scores.items()), "dim")
        if lines := list(answer(result)):
            stderr().print(text("\nThe model's last text:" if result.error else "", "dim"))
            print_lines(stdout(), lines)
    return status_of(result)


def status_of(result: AgentResult[Any]) -> Status:
    return Status.FAILED if result.error else Status.OK


def answer(result: AgentResult[Any]) -> Iterator[Line]:
    """An object gets a line for each field, and a list in it a row for each item."""
    value = result.output if result.error else to_jsonable_python(result.parsed)
    if isinstance(value, dict) and value:
        width = min(24, max(map(len, value)))
        for name, field in value.items():
            items = field if isinstance(field, list) and field else [field]
            label = text(f"{' '.join(name.split()):{width}}  ", "cyan")
            yield Line(label, text("\n".join(map(_written, items))))
    elif value != "":
        yield Line(Text(), text(_written(value, indent=2)))


def _written(value: object, indent: int | None = None) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent)

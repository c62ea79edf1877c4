"""A typed answer as a value that grows while the model writes it."""

import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from endstop.records import events as on
from endstop.runs.reading.answer_types import Shapes

# A number at the very end of the text may be unfinished, and 12 is no useful preview of 1250. So it is left out.
OPEN_NUMBER = re.compile(r"[-+.\deE]{1,400}\Z")
STRINGS = re.compile(r'"(?:[^"\\]++|\\.)*+"', re.DOTALL)


async def partial_answers_in(events: AsyncIterator[on.Event], shapes: Shapes) -> AsyncIterator[Any]:
    text, last = "", None
    async for event in events:
        match event:
            case on.AnswerDelta():
                text, terminal = text[: event.offset] + event.text, event.terminal
            case on.ModelReplied(kind="answer") if event.turn.calls:
                text, terminal = event.turn.calls[0].arguments, event.turn.calls[0].name
            case _:
                continue
        value = None
        with suppress(ValueError):
            value = from_json(_without_open_number(text), allow_partial="trailing-strings")
        if isinstance(value, dict) and (shape := shapes.get(terminal) or shapes.get(None)) and shape.wrapped:
            value = value.get("value")
        if value is not None and value != last:
            yield (last := value)


def _without_open_number(text: str) -> str:
    is_in_string = '"' in STRINGS.sub("", text)
    number = None if is_in_string else OPEN_NUMBER.search(text[-400:])
    return text.removesuffix(number[0]) if number else text

"""What a batch is made of, and the checks that all of it passes before any run starts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel

from endstop.agent.config import AgentConfig
from endstop.batch import parts
from endstop.exceptions import ConfigError
from endstop.files.content import Content
from endstop.records.data import clean
from endstop.runs.starting import new_run


@dataclass(frozen=True, kw_only=True)
class Item:
    """One run of a batch. `id` names its row in the results, and `context` is the run's trusted data.

    `input` is whatever `Client.start` takes. A `Path` may stand for a `File`, and is read when its run starts.
    """

    id: str
    input: Any
    context: Mapping[str, Any] = field(default_factory=dict)


def loaded(item: Item) -> Item:
    return replace(item, input=parts.loaded(item.input))


def checked(placed: Iterable[tuple[str, Item]], agent: AgentConfig[Any] | str | None) -> list[Item]:
    """The items as they will be sent. Each comes with its place, such as "line 3", for an error to name."""
    items: list[Item] = []
    places: dict[str, str] = {}
    for place, item in placed:
        if not isinstance(item.id, str) or not item.id.strip() or clean(item.id) != item.id:
            raise ConfigError(f"{place}: An id must be text, and not empty: not {item.id!r:.80}.")
        if item.id in places:
            raise ConfigError(
                f"{place}: The id {item.id!r:.80} is also that of {places[item.id]}. Make the ids unique."
            )
        try:
            content = (
                Content("A fork.")
                if isinstance(item.input, parts.PastRun)
                else new_run.content_of(agent or "batch", parts.unread(item.input))
            )
            request = new_run.from_arguments("batch", Content(content.text), {"context": item.context}).request
            parts.check_files(item.input)
        except ConfigError as error:
            raise ConfigError(f"{place}: {error}") from None
        places[item.id] = place
        input = clean(item.input) if isinstance(item.input, str) else item.input
        items.append(Item(id=item.id, input=input, context=request.context))
    return items


def from_python(given: Iterable[object]) -> list[tuple[str, Item]]:
    """Each item with its place. A bare input's id is its position, from 1."""
    if isinstance(given, str | bytes | Mapping | BaseModel) or not isinstance(given, Iterable):
        raise ConfigError(f"Give a list of items, not {given!r:.80}. For a file or a folder, pass read_items(path).")
    return [
        (f"item {number}", each if isinstance(each, Item) else Item(id=str(number), input=each))
        for number, each in enumerate(given, 1)
    ]

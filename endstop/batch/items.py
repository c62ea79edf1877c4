"""What a batch is made of, and the checks that all of it passes before any run starts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from endstop.exceptions import ConfigError
from endstop.records.data import clean
from endstop.runs import launch


@dataclass(frozen=True, kw_only=True)
class Item:
    """One run of a batch. `id` names its row in the results, and `context` is the run's trusted data."""

    id: str
    input: str
    context: Mapping[str, Any] = field(default_factory=dict)


def checked(placed: Iterable[tuple[str, Item]]) -> list[Item]:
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
            request = launch.make_request("batch", item.input, item.context, None, None)
        except ConfigError as error:
            raise ConfigError(f"{place}: {error}") from None
        places[item.id] = place
        items.append(Item(id=item.id, input=request.input, context=request.context))
    return items


def from_python(given: Iterable[Item | str]) -> list[Item]:
    """A bare string's id is its position, from 1."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise ConfigError(f"Give a list of items, not {given!r:.80}. For a file, pass read_items(path).")
    return checked((f"item {number}", _item(number, each)) for number, each in enumerate(given, 1))


def _item(number: int, given: object) -> Item:
    if isinstance(given, str):
        return Item(id=str(number), input=given)
    if not isinstance(given, Item):
        raise ConfigError(f"item {number}: Expected an Item or a string, not {given!r:.80}.")
    return given

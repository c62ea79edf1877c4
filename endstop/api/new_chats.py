"""What the console offers a person who begins a chat: things to say, and a context to say them in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from endstop.exceptions import ConfigError
from endstop.runs.starting.options import RunOptions, checked
from endstop.tools.base import check_name


@dataclass(frozen=True)
class NewChats:
    suggestions: Mapping[str, list[str]] = field(default_factory=dict)
    context: dict[str, Any] | None = None


def new_chats(suggestions: Mapping[str, Sequence[str]] | None, context: Mapping[str, Any] | None) -> NewChats:
    """Check the arguments of `create_app`."""
    if not isinstance(suggestions, Mapping | None):
        raise ConfigError('`suggestions` is a dict, as in {"desk": ["Where is my order?"]}.')
    for agent, texts in (suggestions or {}).items():
        check_name(agent, "An agent")
        is_list = isinstance(texts, Sequence) and not isinstance(texts, str)
        if not (is_list and all(isinstance(text, str) and text.strip() for text in texts)):
            raise ConfigError(f"The suggestions for {agent!r} are a list of messages, none of them empty.")
    return NewChats(
        {agent: list(texts) for agent, texts in (suggestions or {}).items()},
        None if context is None else checked({"context": context}, RunOptions)["context"],
    )

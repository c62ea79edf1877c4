"""Tool calling in plain text, for a model that has no other kind."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol, runtime_checkable

from endstop.models.lenient import dumps, loads
from endstop.records.files import FileRef
from endstop.records.messages import Call, Message, ToolResult, Turn, UserMessage
from endstop.records.models import ToolSchema


@dataclass(frozen=True)
class FinalAnswer:
    """The model's answer: text if the agent has no terminal, else a terminal's arguments.

    `terminal` is needed only when the agent has several.
    """

    output: Any
    terminal: str | None = None


class ParseError(ValueError):
    """A reply doesn't follow the protocol. The message is written for the model.

    `attempted=False` says that the reply is only prose. That counts as no answer, and not as an invalid one.
    """

    def __init__(self, message: str, *, attempted: bool = True) -> None:
        super().__init__(message)
        self.attempted = attempted


@runtime_checkable
class TextProtocol(Protocol):
    """How a model is told of its tools in the system prompt, and how its text is read."""

    def render(self, tools: Sequence[ToolSchema], terminals: Sequence[ToolSchema]) -> str:
        """Return the instructions to add to the system prompt."""

    def parse(self, text: str) -> Sequence[Call] | FinalAnswer:
        """Return the calls or the final answer in a reply.

        Raises:
            ParseError: The reply doesn't follow the protocol.
        """


def as_text(messages: Sequence[Message]) -> list[Message]:
    """A transcript with no calls in it: turns are only text, and each batch of results is a user message."""
    rewritten: list[Message] = []
    ids: dict[str, str] = {}  # The model knows a call by the id that it gave.
    for _, group in groupby(messages, type):
        results, files = [], list[FileRef]()
        for message in group:
            match message:
                case UserMessage():
                    rewritten.append(message)
                case Turn(text=text, calls=calls):
                    ids = {call.id: call.provider_id or call.id for call in calls}
                    rewritten.append(Turn(text=envelope(calls) if calls and not text.strip() else text))
                case ToolResult(call_id=call_id):
                    results.append(f"Result of {message.tool} (id {ids.get(call_id, call_id)}):\n{message.text}")
                    files += message.files
        if results:
            rewritten.append(UserMessage(origin="runner", text="\n\n".join(results), files=tuple(files)))
    return rewritten


def envelope(calls: Sequence[Call]) -> str:
    """Calls as the JSON protocol writes them."""
    written = []
    for call in calls:
        arguments: Any = call.arguments
        with suppress(ValueError):
            arguments = loads(arguments or "{}")
        written.append({"id": call.provider_id or call.id, "name": call.name, "args": arguments})
    return dumps({"type": "tool_call", "calls": written})

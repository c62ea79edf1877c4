"""A stand-in for a model, which gives the replies in its script. Its name always begins with `scripted/`."""

import inspect
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import to_json

from endstop.exceptions import ConfigError
from endstop.models.adapter import ModelError, ModelRequest, Stream
from endstop.models.attachments import FileLimits
from endstop.models.routing import register_adapter
from endstop.records.data import clean, size
from endstop.records.findings import WEB_SEARCH, Citation, ProviderCall, Source, unplaced
from endstop.records.messages import Call, Native, Turn
from endstop.records.models import Reply
from endstop.records.reasoning import BETWEEN_PASSAGES
from endstop.records.transcript import after_last_turn, task_index
from endstop.records.usage import Usage
from endstop.tools.values import as_data


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Cited:
    text: str
    source: Citation


Part = str | Call | Reasoning | Cited
Said = Part | Sequence[Part] | ModelError
ScriptedReply = Said | Callable[[ModelRequest], Said | Awaitable[Said]]

OF_A_MESSAGE = (400, 413, 422)

_numbers = itertools.count(1)


def call(name: str, /, **arguments: Any) -> Call:
    """Return a call to a tool or a terminal, for use as a reply in a script."""
    return Call(name=name, arguments=to_json(as_data(arguments)).decode())


def reasoning(text: str) -> Reasoning:
    """Return reasoning for a reply in a script, as in `[reasoning("It is late."), "Sorry."]`.

    Watchers get it as `reasoning_delta`, and the turn keeps it as its `reasoning`.
    """
    return Reasoning(text)


def cited(text: str, url: str, *, title: str = "", quote: str = "") -> Cited:
    """Return text that cites a page, as a reply in a script or a piece of one. The reply then has a search too."""
    return Cited(text, Citation(url=url, title=title, quote=quote, start=0, end=len(text)))


class ScriptedModel:
    """Answers each request with its next reply. Give its `name` to an agent as the model.

    A reply is text, a `call`, `cited` text, a list of those and of `reasoning`, a `ModelError` to fail with, or a
    function from the request to one of those. A function in last place answers every request from there on. Tokens
    are estimated.
    Under a `Worker` the functions run in its thread, so signal to them with `threading.Event`.
    `requests` lists the requests so far.

    After a failure, a conversation makes trials to find its cause. They use up no reply, and aren't in `requests`. The
    function in last place answers them too, if the failure was its own. A `ModelError` with the status 400, 413 or 422
    is taken to refuse the message that it answers, and any other to fail whatever is sent.

    Args:
        name: Needed only if several processes must agree on the model's name.

    Raises:
        ConfigError: A reply is of none of those kinds.
    """

    def __init__(self, *replies: ScriptedReply, name: str | None = None) -> None:
        for reply in replies:
            if not (isinstance(reply, ModelError) or callable(reply) or _parts(reply) is not None):
                raise ConfigError(_not_a_reply(reply))
        self.name = f"scripted/{name or next(_numbers)}"
        self.requests: list[ModelRequest] = []
        _SCRIPTS.scripts[self.name.partition("/")[2]] = _Script(self, deque(replies))
        register_adapter("scripted", _SCRIPTS)


@dataclass
class _Script:
    model: ScriptedModel
    replies: deque[ScriptedReply]
    # The last reply that was used up, until the function in last place has taken over.
    last_used: Said | None = None

    async def answer(self, request: ModelRequest) -> Said:
        if request.is_trial and self.last_used is not None:
            return self._as_before(request, self.last_used)
        if not request.is_trial:
            self.model.requests.append(replace(request, files=dict(request.files)))
        missing = ModelError("permanent", f"The script has no reply for request {len(self.model.requests)}.")
        is_lasting = len(self.replies) == 1 and callable(self.replies[0])
        reply = self.replies[0] if is_lasting else self.replies.popleft() if self.replies else missing
        said = reply(request) if callable(reply) else reply
        said = await said if inspect.isawaitable(said) else said
        self.last_used = None if is_lasting else said
        return said

    def _as_before(self, trial: ModelRequest, said: Said) -> Said:
        refused = self.model.requests[-1].messages
        if not (isinstance(said, ModelError) and said.status in OF_A_MESSAGE):
            return said
        task = task_index(refused)
        if task < after_last_turn(refused):  # No message of the user's is new.
            return said
        is_alone = len(trial.messages) == 1 and trial.messages[0].text.startswith(f"{refused[task].text}\n")
        return said if is_alone or len(trial.messages) > task + 1 else "OK"


class _Scripts:
    can_search = True
    file_limits = FileLimits()

    def __init__(self) -> None:
        self.scripts: dict[str, _Script] = {}

    def adds_tools(self, model: str) -> bool:
        """So that a script sees a found tool among the request's own, and its calls under that tool's name."""
        return True

    async def generate(self, request: ModelRequest, stream: Stream) -> Reply:
        if not (script := self.scripts.get(request.model)):
            raise ModelError("config", f"This process has no scripted model {request.model!r}.")
        if isinstance(said := await script.answer(request), ModelError):
            raise said
        if (parts := _parts(said)) is None:
            raise ModelError("config", _not_a_reply(said))
        thought = clean(BETWEEN_PASSAGES.join(part.text for part in parts if isinstance(part, Reasoning)))
        native = Native(api="scripted", model=request.model, items=({"reasoning": thought},)) if thought else None
        turn = _turn(parts, native)
        if thought and (write_reasoning := getattr(stream, "write_reasoning", None)):
            write_reasoning(thought)
        stream.write(turn.text)
        sent = size((request.system, request.tools, request.messages)) // 4
        sent += sum(message.file_tokens for message in request.messages)
        usage = Usage(input_tokens=sent, output_tokens=size(turn) // 4, web_searches=len(turn.provider_calls))
        return Reply(turn=turn, usage=usage)


def _turn(parts: Sequence[Part], native: Native | None) -> Turn:
    text, citations = "", []
    for part in parts:
        if isinstance(part, Cited):
            citations.append(part.source.moved(len(text)))
            text += part.text
        elif isinstance(part, str):
            text += part
    sources = tuple(Source(url=each.url, title=each.title) for each in unplaced(citations))
    return Turn(
        text=text,
        calls=tuple(part for part in parts if isinstance(part, Call)),
        native=native,
        citations=tuple(citations),
        provider_calls=(ProviderCall(tool=WEB_SEARCH, sources=sources),) if sources else (),
    )


def _parts(said: object) -> Sequence[Part] | None:
    parts: Sequence[Any] = said if isinstance(said, list | tuple) else [said]
    return parts if all(isinstance(part, Part) for part in parts) else None


def _not_a_reply(said: object) -> str:
    return f'A script can\'t say {said!r:.80}. Give text or a call, such as call("submit_output", field=...).'


_SCRIPTS = _Scripts()

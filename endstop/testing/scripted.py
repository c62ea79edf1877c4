"""A stand-in for a model, that says what it was told to. Its name always begins with `scripted/`."""

import inspect
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from pydantic_core import to_json

from endstop.exceptions import ConfigError
from endstop.loop.data import size
from endstop.loop.messages import Call, Turn
from endstop.loop.models import Reply
from endstop.loop.usage import Usage
from endstop.models.adapter import ModelError, ModelRequest, Stream
from endstop.models.routing import register_adapter

Said = str | Call | Sequence[str | Call] | ModelError
Step = Said | Callable[[ModelRequest], Said | Awaitable[Said]]

_numbers = itertools.count(1)


def call(name: str, /, **arguments: Any) -> Call:
    """A call to a tool or a terminal, as a step of a script."""
    return Call(name=name, arguments=to_json(arguments, by_alias=True).decode())


class ScriptedModel:
    """Answers each request with its next step. Give its `name` to an agent as the model.

    A step is text, a `call`, a list of both, a `ModelError` to fail with, or a function from the request to
    one of those. A function in last place answers every request from there on. Tokens are estimated.
    Under a `Worker` the functions run in its thread, so signal to them with `threading.Event`.

    Args:
        name: Needed only if several processes must agree on the model's name.
    """

    def __init__(self, *steps: Step, name: str | None = None) -> None:
        for step in steps:
            if not (isinstance(step, ModelError) or callable(step) or _parts(step) is not None):
                raise ConfigError(_not_a_step(step))
        self.name = f"scripted/{name or next(_numbers)}"
        self.requests: list[ModelRequest] = []
        self._steps = deque(steps)
        _SCRIPTS.models[self.name.partition("/")[2]] = self
        register_adapter("scripted", _SCRIPTS)

    async def _next(self, request: ModelRequest) -> Said:
        self.requests.append(request)
        if not self._steps:
            raise ModelError("permanent", f"The script has no step for request {len(self.requests)}.")
        step = self._steps[0]
        if len(self._steps) > 1 or not callable(step):
            self._steps.popleft()
        said = step(request) if callable(step) else step
        return await said if inspect.isawaitable(said) else said


class _Scripts:
    signs_prefix = False

    def __init__(self) -> None:
        self.models: dict[str, ScriptedModel] = {}

    async def generate(self, request: ModelRequest, stream: Stream) -> Reply:
        if not (model := self.models.get(request.model)):
            raise ModelError("config", f"This process has no scripted model {request.model!r}.")
        if isinstance(said := await model._next(request), ModelError):
            raise said
        if (parts := _parts(said)) is None:
            raise ModelError("config", _not_a_step(said))
        text = "".join(part for part in parts if isinstance(part, str))
        turn = Turn(text=text, calls=tuple(part for part in parts if isinstance(part, Call)))
        stream.write(text)
        sent = size((request.system, request.tools, request.messages))
        return Reply(turn=turn, usage=Usage(input_tokens=sent // 4, output_tokens=size(turn) // 4))


def _parts(said: object) -> Sequence[str | Call] | None:
    parts: Sequence[Any] = said if isinstance(said, list | tuple) else [said]
    return parts if all(isinstance(part, str | Call) for part in parts) else None


def _not_a_step(said: object) -> str:
    return f'A script can\'t say {said!r:.80}. Give text or a call, such as call("submit_output", field=...).'


_SCRIPTS = _Scripts()

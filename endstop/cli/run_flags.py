"""The flags that `run`, `start`, `chat` and `schedule create` all have: one for each of the `RunOptions`."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

import typer

from endstop.cli import options

R = TypeVar("R")


class Flag(NamedTuple):
    """`parameter` names the flag for Typer, and `read` turns what was typed into the option's value."""

    parameter: str
    annotation: Any
    read: Callable[[Any], Any] = lambda given: given


Context = Annotated[
    str | None, typer.Option(metavar="JSON", help="Trusted data for tools and policies: a JSON object, or @FILE.")
]
AllowedTools = Annotated[
    str | None, typer.Option(metavar="A,B", help="The only tools that the run may use, by name, or '*' for all.")
]

FLAGS = {
    "context": Flag("context", Context, lambda given: options.read_object(given, "--context")),
    "allowed_tools": Flag("allowed_tools", AllowedTools, lambda given: given.replace(",", " ").split()),
    "labels": Flag("label", options.Labels, options.read_labels),
    "priority": Flag("priority", options.Priority),
}


def with_run_flags(command: Callable[..., R]) -> Callable[..., R]:
    """Give a command these flags in the place of its parameter `run_options`, which then gets their values."""

    @functools.wraps(command)
    def call(**arguments: Any) -> R:
        typed = {name: arguments.pop(flag.parameter) for name, flag in FLAGS.items()}
        run_options = {name: FLAGS[name].read(given) for name, given in typed.items() if given is not None}
        return command(**arguments, run_options=run_options)

    signature, by_name = inspect.signature(command), inspect.Parameter.KEYWORD_ONLY
    flags = [
        inspect.Parameter(each.parameter, by_name, default=None, annotation=each.annotation) for each in FLAGS.values()
    ]
    parameters = [
        new for old in signature.parameters.values() for new in (flags if old.name == "run_options" else [old])
    ]
    vars(call)["__signature__"] = signature.replace(parameters=parameters)
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    return call

"""What every kind of tool has in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from endstop.exceptions import ConfigError
from endstop.records.budget import Duration, seconds
from endstop.records.models import ToolSchema
from endstop.tools.context import ToolContext
from endstop.tools.values import as_data

Predicate = Callable[..., Any]

DEFAULT_TIMEOUT = 180.0


class ToolError(Exception):
    """Raise this in a handler to fail the call with a message for the model, and no traceback in the log."""


class InvalidArgumentsError(ValueError):
    """A call's arguments don't fit the tool. The message is written for the model."""


class UnstableError(ValueError):
    """A type gives another value each time that it is validated, so no JSON can stand for one of its values."""


class UnusableError(ToolError):
    """A toolset's server refused this worker, or its program can't be run here. Waiting won't mend that."""


class OutcomeUnknownError(Exception):
    """The handler lost touch with whatever does the work, which may or may not have been done."""


class Pinned(NamedTuple):
    """A validated value as data, and the JSON that gives that very value whenever it is validated."""

    shown: Any
    stored: Any


class ToolOptions(TypedDict, total=False):
    """How a tool is run. `Tool` says what each option means."""

    timeout: Duration
    idempotent: bool
    approval: bool | Predicate
    approval_timeout: Duration | None
    verify: Predicate | None
    polling: bool
    task_queue: str | None
    read_only: bool
    undo: Predicate | None
    parallel: bool
    untrusted: bool
    aliases: Sequence[str]
    deferred: bool


class Tool(ABC):
    """Something that a model can call. Make one with `@tool`, which takes these options.

    Args:
        timeout: How long the handler may run.
        idempotent: Safe to run again, so it gets three attempts if its worker is lost.
        approval: A person must approve each call, or each call for which this predicate is true.
        approval_timeout: How long to wait for that person before the call is denied.
        verify: Checks after a call whether its effect happened.
        polling: Meant to be called repeatedly with the same arguments, so repeat detection ignores it.
        task_queue: Run on the workers of this queue rather than the agent's.
        read_only: It changes nothing, so it is idempotent, is no effect of its run, and runs in a fork too.
        undo: Takes a call's effect back. It is given `result` too, and is tried once.
        parallel: With False, this tool's calls in a run go one at a time, in the order in which the model made them.
        untrusted: Its results may hold a stranger's text. Once the model has read one, each effect needs a person.
        aliases: The names that it had before. Whatever still uses one reaches this tool, and no model is offered one.
        deferred: The model isn't sent its definition until it has found it with `find_tools`.
    """

    # False where `validate` is quick and runs none of the user's code, and so needs no thread.
    validation_may_block = True
    # True where the handler runs in a child process.
    process = False
    # True for a method's tool that is reached through its class.
    lacks_instance = False

    def __init__(
        self,
        schema: ToolSchema,
        *,
        timeout: Duration = DEFAULT_TIMEOUT,
        idempotent: bool = False,
        approval: bool | Predicate = False,
        approval_timeout: Duration | None = None,
        verify: Predicate | None = None,
        polling: bool = False,
        task_queue: str | None = None,
        read_only: bool = False,
        undo: Predicate | None = None,
        parallel: bool = True,
        untrusted: bool = False,
        aliases: Sequence[str] = (),
        deferred: bool = False,
    ) -> None:
        self.name = check_name(schema.name, "A tool")
        self.schema = schema
        # What a model's arguments are read by.
        self.exact_schema = schema.parameters
        self.timeout = seconds(timeout, f"The timeout of tool {self.name!r}")
        if undo is not None and (read_only or not callable(undo)):
            raise ConfigError(f"The undo of tool {self.name!r} must be a function, and the tool can't be read_only.")
        self.idempotent, self.read_only, self.undo = idempotent or read_only, read_only, undo
        self.approval = approval
        self.approval_timeout = (
            None
            if approval_timeout is None
            else seconds(approval_timeout, f"The approval_timeout of tool {self.name!r}")
        )
        self.verify = verify
        self.polling = polling
        self.task_queue = task_queue
        self.parallel = check_flag(parallel, f"parallel= of tool {self.name!r}")
        self.untrusted = check_flag(untrusted, f"untrusted= of tool {self.name!r}")
        self.deferred = check_flag(deferred, f"deferred= of tool {self.name!r}")
        self.aliases = check_aliases(aliases, self.name)
        for alias in self.aliases:
            check_name(alias, f"An alias of tool {self.name!r}")

    @property
    def names(self) -> tuple[str, ...]:
        """Its name, and then its aliases."""
        return (self.name, *self.aliases)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    @abstractmethod
    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Turn JSON arguments into the handler's own, or raise `InvalidArgumentsError`."""

    def pin(self, arguments: dict[str, Any]) -> "Pinned":
        """What valid arguments will run as, for a person to approve."""
        return Pinned(shown=arguments, stored=arguments)

    def rewritten(self, changed: Mapping[str, Any], kept: Collection[str], given: dict[str, Any]) -> dict[str, Any]:
        """JSON arguments, from a policy's values for some parameters and the `given` JSON of those that it `kept`."""
        return {name: given[name] for name in kept} | dict(as_data(changed))

    @abstractmethod
    def bind(self, ctx: ToolContext, arguments: dict[str, Any]) -> Callable[[], Any]:
        """The handler, sync or async, ready to be called on validated arguments."""


class Notes(NamedTuple):
    """What comes with a toolset's tools: instructions for the model, and warnings for the run."""

    instructions: str = ""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Toolset(ABC):
    """Tools that are only known at run time, such as a server's. A run records the list once."""

    name: str

    def for_run(self, ctx: ToolContext) -> "Toolset | Awaitable[Toolset]":
        """The toolset as one run sees it. This is asked before each `tools`, in a thread, so it may block."""
        return self

    @abstractmethod
    async def tools(self) -> Sequence[Tool]:
        """List the tools. This is asked at each call too, so it should be cheap after the first time."""

    def approvals(self) -> Mapping[str, bool | Predicate]:
        """The `approval` that is set for each of its tools. The name "*" stands for all the others."""
        return {}

    def renamed(self) -> Mapping[str, str]:
        """Today's name for each alias of its tools, as far as that is known without listing them."""
        return {}

    @property
    def deferred(self) -> bool:
        """Whether any of its tools is deferred, as far as that is known without listing them."""
        return False

    def notes(self) -> Notes:
        """What came with the latest list."""
        return Notes()

    @abstractmethod
    async def close(self) -> None:
        """Let go of any connection. The toolset opens a new one if it is used again."""


def check_name(name: object, owner: str) -> str:
    """A name that every provider accepts."""
    if not isinstance(name, str) or not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name):
        raise ConfigError(f"{owner} can't be named {name!r}: use 1 to 64 letters, digits, '_' or '-'.")
    return name


def check_aliases(aliases: object, tool: str) -> tuple[str, ...]:
    if not isinstance(aliases, list | tuple) or not all(isinstance(alias, str) for alias in aliases):
        raise ConfigError(f"aliases= of tool {tool!r} is a list of names, such as ['old_name'], not {aliases!r:.80}.")
    if tool in aliases:
        raise ConfigError(f"Tool {tool!r} has its own name as an alias. List only the names that it had before.")
    return tuple(dict.fromkeys(aliases))


def check_flag(value: object, option: str) -> bool:
    """A number or a function would pass for true, and the caller may have meant a limit or a condition."""
    if not isinstance(value, bool):
        raise ConfigError(f"{option} is True or False, not {value!r:.80}.")
    return value

"""What a run is started with, and the description of its agent that it records once."""

from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt

from endstop.records.budget import LONGEST_DURATION, Budget
from endstop.records.data import Data, added, digest, size
from endstop.records.files import FileRef, InlineFile
from endstop.records.findings import SearchSettings
from endstop.records.labels import Labels
from endstop.records.models import ModelSettings, Price, ToolSchema
from endstop.records.trail import AfterUntrusted

# In `allowed_tools`, this stands for every tool. No tool can have it as its name.
EVERY_TOOL = "*"
# The tools by which a model finds deferred tools, and on some providers calls them: see `models/deferring.py`.
FIND_TOOLS, USE_TOOL = "find_tools", "use_tool"

# When a tool needs an approval.
Gate = Literal["always", "sometimes"] | None


class Settings(Data):
    """The part of an agent that is data, and so can travel with a run."""

    model_config = ConfigDict(extra="forbid")

    model: str
    instructions: str = ""
    budget: Budget = Budget()
    protocol: Literal["native", "json", "custom"] = "native"
    model_timeout: PositiveFloat = 600
    model_settings: ModelSettings = ModelSettings()
    fallbacks: tuple[str, ...] = ()
    context_window: PositiveInt | None = None
    summary_model: str | None = None
    prices: dict[str, Price] = {}  # noqa: RUF012
    detect_repeats: bool = True
    strict: bool = added(False)
    allow_text: bool = added(False)
    on_error: Literal["keep", "undo"] = added("keep")
    after_untrusted: AfterUntrusted = added("ask")
    web_search: SearchSettings | None = added(None)


class Variant(Data):
    """The caller's own config: its data, and the names of the code that the worker must have for it."""

    key: str
    settings: Settings
    tools: tuple[str, ...]
    code: tuple[str, ...]
    # The approvals of its tools, and what guards its sub-agents. See `agent/variants.py`.
    guards: dict[str, str] = added({})
    checks_input: bool = added(False)
    has_instructions_function: bool = added(False)


class Lineage(Data):
    """What a sub-agent's run takes from its parent. The limits are its share of the parent's budget."""

    run_id: str
    call_id: str
    key: str
    ancestors: tuple[str, ...]
    max_tokens: int | None = None
    max_cost_usd: float | None = None
    max_duration: float | None = None
    # A sub-agent is never more lenient than its parent.
    after_untrusted: AfterUntrusted = added("allow")
    # Other calls go on beside it, so it must ask for the lock before it rules by earlier calls.
    lacks_lock: bool = added(False)
    # The sub-agent leaves it to the runs above to settle its items: see `loop/decisions.py`.
    settles_items: bool = added(False)
    # A sub-agent whose share is gone asks for more: see `loop/funding.py`.
    gives_more: bool = added(False)


class Changes(Data):
    """What a retry or a fork sets otherwise than its agent does."""

    budget: Budget | None = None
    model: str | None = None
    instructions: str | None = None
    # The caller's own config for an agent that the run was handed to. It has only changed data.
    handed_to: Variant | None = added(None)


class Resumption(Data):
    """The run that this one goes on from: a retry at its end, and a fork at its model call `step`.

    `path` is that of its handoffs by then. A run that never got its task is retried `is_from_start`.
    For a conversation's turn, `after` is the cursor that its events come after, and `message_id` names it for people.
    """

    run_id: str
    step: int | None = None
    path: tuple[str, ...] = ()
    is_from_start: bool = False
    after: int = added(0)
    message_id: str = added("")
    # Whether it comes from a conversation's turn, also by way of other retries and forks.
    is_of_conversation: bool = added(False)
    # Whether a fork of a plain run is given the messages that steered that run later, as a fork of a turn always is.
    takes_later_messages: bool = added(False)


class Unfinished(Data):
    """A sub-agent's run that was cut short, or that had one below it that was. `task` is the digest of its input."""

    run_id: str
    agent: str
    task: str


class SecondTry(Data):
    """What a retry passes down to its sub-agents, if `max_tool_calls` cut some short: see `loop/cut_short.py`.

    `sub_agents` have yet to be taken up again. `agents` are those that get the calls of `budget`, which is the one that
    the retry was given. `calls_made` has the earlier sub-agents' effects, in words for a model.
    """

    sub_agents: tuple[Unfinished, ...]
    agents: tuple[str, ...]
    budget: Budget | None = None
    calls_made: str = ""


class Rehearsal(Data):
    """The run or the turn whose recorded results stand in for effects, and the step at which it was forked."""

    run_id: str
    step: int
    after: int = added(0)


class Restrictions(Data):
    """What a follow-up keeps of the run before it, where its caller hasn't said otherwise."""

    allowed_tools: tuple[str, ...] | None = None
    rehearses: Rehearsal | None = None


class UndoTarget(Data):
    """The run to undo, or the turn of a conversation whose events come `after` a cursor."""

    run_id: str
    after: int = 0
    # A conversation knows of an undo that it began itself, and must be told of any other.
    tells_conversation: bool = added(False)


# What a run is for. A retry or a fork that began as a follow-up is still a retry or a fork.
RunKind = Literal["run", "follow_up", "conversation", "sub_agent", "retry", "fork", "undo"]


class RunInput(Data):
    """The workflow's input. A field that isn't known is refused, since it may have been meant as a limit."""

    model_config = ConfigDict(extra="forbid")

    agent: str
    input: str
    context: dict[str, Any] = {}  # noqa: RUF012
    allowed_tools: tuple[str, ...] | None = None
    after: str | None = None
    traceparent: str | None = None
    variant: Variant | None = None
    parent: Lineage | None = None
    files: tuple[FileRef, ...] = added(())
    inline_files: tuple[InlineFile, ...] = added(())
    # A conversation has no input of its own: each of its turns takes that of a message.
    conversation: bool = added(False)
    # It closes once it has been idle for this many seconds.
    close_after: Annotated[float, Field(gt=0, le=LONGEST_DURATION, strict=True)] | None = added(None)
    changes: Changes | None = added(None)
    resumes: Resumption | None = added(None)
    rehearses: Rehearsal | None = added(None)
    undo: UndoTarget | None = added(None)
    # An undo's number, and whether it tries again what may have run. They are here, and not in `undo`, so that a worker
    # too old for them refuses the run. It would otherwise undo everything anew.
    undo_attempt: int = added(1)
    retries_failed: bool = added(False)
    labels: Labels = added({})
    # What a sub-agent's parent had read. It is here, and not in `parent`, so that a worker too old for it refuses it.
    untrusted: tuple[str, ...] = added(())
    # Whether `allowed_tools` came from an earlier run, and so may name the tools of another agent.
    inherits_tools: bool = added(False)
    # For a fork of a turn, or an eval's: what memory gave the original. Today's memory has its answer in it.
    recalled: str | None = added(None)
    second_try: SecondTry | None = added(None)
    # An eval's rehearsal has its original's `labels`, so that an erasure reaches it, but is billed under these.
    billed_as: Labels | None = added(None)
    # What `labels` would be had no confined caller chosen any, or None if none did. Quotas go by it: `quotas/book.py`.
    fixed_labels: dict[str, str] | None = added(None)

    @property
    def billed_labels(self) -> dict[str, str]:
        return self.labels if self.billed_as is None else self.billed_as

    @property
    def billed_fixed_labels(self) -> dict[str, str] | None:
        return self.fixed_labels if self.billed_as is None else None

    @property
    def kind(self) -> RunKind:
        """Ask this what a run is. The fields that it is derived from only carry what each kind needs."""
        if self.conversation:
            return "conversation"
        if self.undo:
            return "undo"
        if self.resumes:
            return "fork" if self.resumes.step else "retry"
        if self.parent:
            return "sub_agent"
        return "follow_up" if self.after else "run"


class ToolSpec(ToolSchema):
    timeout: float = 180
    idempotent: bool = False
    approval_timeout: float | None = None
    polling: bool = False
    task_queue: str | None = None
    delegates: bool = False
    verifies: bool = False
    gate: Gate = added(None)
    read_only: bool = added(False)
    undoable: bool = added(False)
    parallel: bool = added(True)
    untrusted: bool = added(False)
    # The names that it had before. A model may still call it by one, since its transcript has them.
    aliases: tuple[str, ...] = added(())
    deferred: bool = added(False)

    @property
    def size(self) -> int:
        """The bytes that its definition takes in a request."""
        return size((self.name, self.description, self.parameters))


UNREACHED = "unreached"


class Tuning(Data):
    """The worker's settings that the workflow acts on. They are recorded, so that every replay agrees."""

    heartbeat_timeout: float = 5
    max_history_events: int = 3_000
    max_history_bytes: int = 8_000_000
    searchable: bool = False
    retry_span: float = 90
    labels_searchable: bool = added(False)
    # The id of the worker's database, if it has one. It is `UNREACHED` until the worker has been able to read it.
    database: str = added("")
    # Whether a quota held this run when it was described.
    is_under_quota: bool = added(False)


class Spec(Data):
    """The agent as this run knows it, whatever is deployed later.

    `key` finds its code on a worker. `appendix` follows the instructions: the protocol and what was recalled.
    `withheld` names the tools that the run's allowlist leaves out. Only a `Revision` changes a spec.
    """

    key: str
    settings: Settings
    appendix: str = ""
    # How many characters at the end of `appendix` are a text protocol's.
    protocol_length: int = added(0)
    # Where in `appendix` the text from memory and feedback begins and ends.
    recalled_at: tuple[int, int] = added((0, 0))
    tools: tuple[ToolSpec, ...] = ()
    withheld: tuple[str, ...] = ()
    terminals: tuple[ToolSchema, ...] = ()
    windows: dict[str, int] = {}  # noqa: RUF012
    has_policy: bool = added(False)
    # Whether this agent or one above it has a policy.
    is_under_policy: bool = added(False)
    has_input_schema: bool = added(False)
    has_accept: bool = False
    has_hooks: bool = False
    has_stores: bool = False
    grader: Literal["function", "model"] | None = None
    grader_model: str = added("")
    # The catalogue's prices of the models that have none in the settings. They serve only to estimate a lost call.
    list_prices: dict[str, Price] = added({})
    tuning: Tuning = Tuning()
    # The run's own span, or "" if the worker only keeps metrics; None if it has no telemetry.
    traceparent: str | None = None
    # Whether a conversation's next turn may describe the agent on the spot: see `workflows/describing.py`.
    is_plain: bool = added(False)

    @property
    def system(self) -> str:
        return "\n\n".join(part for part in (self.settings.instructions, self.appendix) if part)

    @property
    def recalled(self) -> str:
        return self.appendix[slice(*self.recalled_at)]

    @property
    def before_recalled(self) -> str:
        """The start of `system`, which doesn't depend on the task."""
        advice = self.appendix[: self.recalled_at[0]].removesuffix("\n\n")
        return "\n\n".join(part for part in (self.settings.instructions, advice) if part)

    @property
    def without_recalled(self) -> str:
        rest = self.appendix[self.recalled_at[1] :].removeprefix("\n\n")
        return "\n\n".join(part for part in (self.before_recalled, rest) if part)

    @property
    def writes_drafts(self) -> bool:
        """Whether the model's text is a text protocol's envelope, or may be an answer that `accept` has yet to pass."""
        return self.settings.protocol != "native" or self.has_accept

    @cached_property
    def terminal_names(self) -> tuple[str, ...]:
        return tuple(terminal.name for terminal in self.terminals)

    @cached_property
    def serial_tools(self) -> frozenset[str]:
        return frozenset(name for tool in self.tools if not tool.parallel for name in (tool.name, *tool.aliases))

    @cached_property
    def offered(self) -> tuple[ToolSpec, ...]:
        """The tools that a model is shown from the start."""
        return tuple(tool for tool in self.tools if not tool.deferred)

    @cached_property
    def deferred(self) -> tuple[ToolSpec, ...]:
        return tuple(tool for tool in self.tools if tool.deferred)

    @cached_property
    def deferred_size(self) -> int:
        return sum(tool.size for tool in self.deferred)

    def found(self, names: Iterable[str]) -> tuple[ToolSpec, ...]:
        """The deferred tools that have these names, or had them. Any other name is of an earlier agent or deploy."""
        return tuple({tool.name: tool for tool in map(self.tool, names) if tool and tool.deferred}.values())

    @cached_property
    def size(self) -> int:
        """The bytes that every request carries besides the transcript and the tools that were found."""
        schemas = [(tool.name, tool.description, tool.parameters) for tool in (*self.offered, *self.terminals)]
        return size(self.system) + (size(schemas) if self.settings.protocol == "native" else 0)

    @cached_property
    def schemas_digest(self) -> str:
        return digest(
            [self.settings.protocol, *((each.name, each.parameters) for each in (*self.tools, *self.terminals))]
        )

    @property
    def digest(self) -> str:
        """Of all but its span, which differs each time, and `is_plain`, which a worker of 0.2.0 never sets."""
        return digest(self.model_copy(update={"traceparent": None, "is_plain": False}))

    def tool(self, name: str) -> ToolSpec | None:
        named = next((tool for tool in self.tools if tool.name == name), None)
        return named or next((tool for tool in self.tools if name in tool.aliases), None)

    def name_of(self, called: str) -> str:
        """The name of the tool that a call reaches, which the model may have called by an alias."""
        return tool.name if (tool := self.tool(called)) else called

    def revised(self, revision: "Revision | None") -> "Spec":
        if not revision:
            return self
        changes: dict[str, Any] = {
            "tools": tuple(revision.tools.get(tool.name, tool) for tool in self.tools),
            "terminals": tuple(revision.terminals.get(each.name, each) for each in self.terminals),
        }
        if revision.appendix is not None:
            changes |= {"appendix": revision.appendix, "protocol_length": revision.protocol_length}
        # A copy would keep the cached properties.
        return Spec(**{name: getattr(self, name) for name in Spec.model_fields} | changes)


class Revision(Data):
    """The schemas that a deploy has changed in a run's `Spec`, each under the name that it had there."""

    tools: dict[str, ToolSpec] = {}  # noqa: RUF012
    terminals: dict[str, ToolSchema] = {}  # noqa: RUF012
    appendix: str | None = None
    protocol_length: int = 0

    @classmethod
    def between(cls, old: Spec, new: Spec) -> "Revision | None":
        if new is old:
            return None
        return cls(
            tools={was.name: now for was, now in zip(old.tools, new.tools, strict=True) if was != now},
            terminals={was.name: now for was, now in zip(old.terminals, new.terminals, strict=True) if was != now},
            appendix=None if new.appendix == old.appendix else new.appendix,
            protocol_length=new.protocol_length,
        )

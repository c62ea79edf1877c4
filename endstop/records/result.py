"""How a run ended, and where a run stands."""

from datetime import datetime
from typing import Any, Generic, Literal, TypeVar, cast

from pydantic import SerializationInfo, SerializerFunctionWrapHandler, computed_field, model_serializer

from endstop.exceptions import EndstopError
from endstop.records.budget import Amounts, Budget
from endstop.records.data import Data, added
from endstop.records.errors import AgentError, ending_of
from endstop.records.findings import Citation
from endstop.records.ids import call_of_item
from endstop.records.usage import Usage

T = TypeVar("T", covariant=True)

RunState = Literal["running", "paused", "needs_approval", "needs_input", "waiting", "idle", "ended"]


class CutShort(Data):
    """The run `run_id` wanted more tool calls than `limit`, its `max_tool_calls`, and went on without.

    `agent` is the one that had the run then, which after a handoff isn't the one that it began with.
    """

    run_id: str
    agent: str
    limit: int


class AgentResult(Data, Generic[T]):
    """How a run ended. It has either an answer in `parsed` or an `error`, and never both.

    Attributes:
        output: The model's last text, which is partial if the run was interrupted.
        terminal: The terminal tool that gave `parsed`.
        scores: What the grader gave.
        undelivered: Steering messages that no model read.
        warnings: What went wrong without ending the run, such as a cost cap that couldn't be enforced.
        undone: The calls that `on_error="undo"` undid, in words. `RunHandle.effects` has them all in full.
        set_aside: The ids of a conversation's messages that this turn took out, since no model could be sent them.
            That is usually its own. The conversation goes on as if they had never come.
        dropped_files: The names of the user's files that the model was found not to take, or to have no room for.
        cut_short: This run and its sub-agents at any depth, where `max_tool_calls` turned calls away. The answer may
            then be incomplete, and the run can be retried with a larger budget.
        citations: The answer's sources. For an answer in text, each has its place in `parsed`.
    """

    run_id: str = ""
    parsed: T | None = None
    error: AgentError | None = None
    output: str = ""
    terminal: str | None = None
    usage: Usage = Usage()
    scores: dict[str, float] = {}  # noqa: RUF012
    duration_ms: int = 0
    trace_id: str | None = None
    undelivered: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    undone: tuple[str, ...] = added(())
    set_aside: tuple[str, ...] = added(())
    dropped_files: tuple[str, ...] = added(())
    cut_short: tuple[CutShort, ...] = added(())
    citations: tuple[Citation, ...] = added(())

    @property
    def ending(self) -> str:
        """The error's category, or "success"."""
        return ending_of(self.error)

    def unwrap(self) -> T:
        """Return `parsed`.

        Raises:
            AgentRunError: The run ended in an error. The exception holds this result.
        """
        if self.error:
            raise AgentRunError(self)
        return cast(T, self.parsed)


class AgentRunError(EndstopError):
    """Raised by `unwrap()` for a run that ended without an answer. It holds the `result` and its `error`."""

    def __init__(self, result: AgentResult[Any]) -> None:
        super().__init__(result)
        self.result = result
        self.error = cast(AgentError, result.error)

    def __str__(self) -> str:
        return f"{self.error.category}: {self.error.message}"


class GivenDecision(Data):
    """What a person decided. `text` is the answer or the reason for a denial, and `arguments` are an edit."""

    decision: Literal["approved", "denied", "answered"]
    by: str = ""
    text: str = ""
    arguments: dict[str, Any] | None = None


class WorkSoFar(Data):
    """What a run that is held has spent and done, with its sub-agents that have ended or are held too."""

    usage: Usage
    done: dict[str, int]
    waiting: dict[str, int]
    held_sub_agents: int


class Spending(WorkSoFar):
    """Where a run stands when it asks for more budget. It includes the sub-agents that have ended or are held.

    Attributes:
        usage: What has been spent.
        done: How many calls each tool has had.
        waiting: How many calls to each tool will be made once the run goes on.
        held_sub_agents: How many sub-agents are held with it, at any depth.
        ran_out: Each limit that is gone, with the amount that a new one must be above.
        budget: The run's own limits as they stand.
        worked: Its working time, in seconds.
    """

    ran_out: Amounts
    budget: Budget
    worked: float


class Pending(Data):
    """What a run awaits from a person: an approval, an answer to a question, a confirmation, or more budget.

    `id` names this one asking, so a decision that was meant for any other is refused.
    `messages` are those that came meanwhile, and that the model has yet to read. Read them before you decide.
    `untrusted` names the untrusted tools whose results the model had read when it made this call.
    `decision` is one that has been given and awaits a worker, so the item takes no other. If a worker then finds
    that its arguments aren't valid, the item is open again, and `refusal` says why.
    An item of the kind "budget" has no `tool`. Its `arguments` are the limits that an approval sets, and `spending`
    has what was spent and done.
    """

    id: str
    kind: Literal["approval", "question", "confirmation", "budget"]
    agent: str
    tool: str
    arguments: dict[str, Any]
    reason: str = ""
    messages: tuple[str, ...] = added(())
    untrusted: tuple[str, ...] = added(())
    expires_at: datetime | None = added(None)
    decision: GivenDecision | None = added(None)
    refusal: str = added("")
    spending: Spending | None = added(None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def call_id(self) -> str:
        """The call that this is about. A sub-agent's is like `call_2.call_1`, and a text answer's like `answer_3`."""
        return call_of_item(self.id)

    # With a return type, Pydantic would publish that as the schema in place of the fields.
    @model_serializer(mode="wrap")
    def _dump(self, handler: SerializerFunctionWrapHandler, info: SerializationInfo):  # type: ignore[no-untyped-def]
        """`call_id` follows from `id`, so a dump that leaves out defaults leaves it out too."""
        return {name: value for name, value in handler(self).items() if name != "call_id" or not info.exclude_defaults}


class OpenWait(Data):
    """A call that waits for a delivery under `key`, or that sleeps if that is None. It ends by `until`."""

    call_id: str
    tool: str
    key: str | None
    until: datetime


class RunStatus(Data):
    """A run's current state.

    `step` is the number of model calls that it has begun, without those of sub-agents. `awaiting` holds the ids of
    the items in `pending()`, and `cursor` is that of its latest event. While a model call waits to be tried again,
    `waiting_for` names the model and its last failure, and `retry_at` is the time of the next try. While it waits
    its turn under a rate limit, a worker's limit or a quota, `waiting_for` says so, and there is no `retry_at`.
    While it or a sub-agent waits for more money under a quota, `waiting_for` says so too, and the state is `waiting`.
    `waits` has the calls that sleep or await a delivery. If nothing else is going on, the state is `waiting`.
    """

    id: str
    agent: str
    state: RunState
    ending: str | None = None
    model: str = ""
    step: int = 0
    usage: Usage = Usage()
    budget: Budget | None = None
    awaiting: tuple[str, ...] = ()
    cursor: int = 0
    waiting_for: str | None = None
    retry_at: datetime | None = None
    waits: tuple[OpenWait, ...] = added(())

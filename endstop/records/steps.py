"""What the loop asks to have done. A step that runs as an activity is that activity's whole input."""

from typing import Any

from endstop.records.data import Data, digest
from endstop.records.messages import Call
from endstop.records.result import AgentResult
from endstop.records.signals import Decision, Relay
from endstop.records.spec import RunInput
from endstop.records.transcript import Note, Position


class RunRef(Data):
    """Whose step this is.

    `uid` is never used again, even when `id` is. `key` finds the agent's code, and `ancestors` that of the
    agents above it.
    """

    id: str
    uid: str
    agent: str
    key: str
    context: dict[str, Any] = {}  # noqa: RUF012
    ancestors: tuple[str, ...] = ()
    traceparent: str | None = None

    def traceparent_of(self, call_id: str) -> str | None:
        """The span of a call to a sub-agent. The child needs its id long before the span is recorded."""
        if not self.traceparent:
            return None
        version, trace_id, _, flags = self.traceparent.split("-")
        return f"{version}-{trace_id}-{digest((self.uid, call_id))}-{flags}"


class _Work(Data):
    @property
    def lane(self) -> str:
        """At most one step is in flight in each lane."""
        return "main"


class _CallWork(_Work):
    call: Call

    @property
    def lane(self) -> str:
        return self.call.id


class Prepare(_Work):
    """Describe the agent. Unless `thorough`, decline if that takes I/O or the user's code."""

    run: RunRef
    request: RunInput
    thorough: bool


class Inherit(_Work):
    """Fetch a page of an ended run's transcript."""

    run_id: str
    start: int


class CallModel(_Work):
    run: RunRef
    number: int
    model: str
    position: Position
    notes: tuple[Note, ...] = ()
    wrap_up: bool = False


class Summarise(_Work):
    """Summarise the first `cut` messages, read in at most `input_bytes`, into at most `output_bytes`."""

    run: RunRef
    number: int
    model: str
    position: Position
    cut: int
    input_bytes: int
    output_bytes: int


class _ToolWork(_CallWork):
    run: RunRef
    approved: bool = False
    edited: bool = False


class CallTool(_ToolWork):
    """Look up, validate, authorise, execute and normalise. The digest is of the recorded schema."""

    schema_digest: str
    limit: int
    timeout: float
    attempt: int = 1


class Verify(_ToolWork):
    """Ask the tool's `verify` whether a call whose worker was lost took effect."""


class RunChild(_CallWork):
    run_id: str
    request: RunInput


class Collect(_CallWork):
    """Turn a sub-agent's ending, whatever it was, into a result."""

    run: RunRef
    run_id: str
    limit: int


class CheckEdit(_Work):
    """Validate the arguments that an approver gave in place of the model's."""

    id: str
    key: str
    tool: str
    arguments: dict[str, Any]
    terminal: bool

    @property
    def lane(self) -> str:
        return "edit"


class Send(_Work):
    run_id: str
    signal: Decision | Relay

    @property
    def lane(self) -> str:
        return "send"


class _AnswerWork(_Work):
    run: RunRef
    terminal: str | None
    value: Any


class Review(_AnswerWork):
    """Put a valid answer before `accept`."""


class Grade(_AnswerWork):
    task: str


class Remember(_AnswerWork):
    task: str
    scores: dict[str, float]


class Report(_Work):
    """Give the hooks the events after cursor `after`, up to `through`."""

    run: RunRef
    step: int
    after: int
    through: int

    @property
    def lane(self) -> str:
        return "report"


class Measure(_Work):
    """Record the run's own span and metrics, now that its ending is known."""

    run: RunRef
    caller: str | None
    model: str
    started_at: float
    result: AgentResult[Any]

    @property
    def lane(self) -> str:
        return "measure"


class Interrupt(Data):
    """Cancel the steps in these lanes. Each still reports an outcome."""

    lanes: tuple[str, ...]


class Wait(Data):
    """Nothing to do until a step ends, a signal comes or the clock reaches `until`."""

    until: float | None = None


class Finish(Data):
    result: AgentResult[Any]


Work = (
    Prepare
    | Inherit
    | CallModel
    | Summarise
    | CallTool
    | Verify
    | RunChild
    | Collect
    | CheckEdit
    | Send
    | Review
    | Grade
    | Remember
    | Report
    | Measure
)
Step = Work | Interrupt | Wait | Finish

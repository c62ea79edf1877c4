"""From a request to a run that is ready for its first model call."""

from typing import TypeVar

from endstop.loop.state import State
from endstop.records.budget import seconds
from endstop.records.data import REASON_LIMIT, clip, replace
from endstop.records.errors import AgentError, AgentInternalError, AgentInvalidConfigError
from endstop.records.events import RunStarted
from endstop.records.messages import Turn, UserMessage
from endstop.records.outcomes import Inherited, Lost, Misconfigured, Outcome, Prepared, Unstarted
from endstop.records.spec import Lineage, RunInput, Settings, Spec
from endstop.records.steps import Inherit, Prepare, RunRef
from endstop.records.transcript import mark_stale

N = TypeVar("N", int, float)

# What the journal, memory and a grader are shown of a long task.
TASK_EXCERPT = 16_000


def begin(request: RunInput, run_id: str, uid: str, now: float) -> State:
    parent, variant = request.parent, request.variant
    run = RunRef(
        id=run_id,
        uid=uid,
        agent=request.agent,
        key=parent.key if parent else variant.key if variant else request.agent,
        context=request.context,
        ancestors=parent.ancestors if parent else (),
    )
    unknown = Spec(key=run.key, settings=Settings(model=""))
    return State(run=run, request=request, spec=unknown, started_at=now, now=now)


def next_step(state: State) -> Prepare | Inherit | None:
    if state.stage == "inherit" and state.request.after:
        return Inherit(run_id=state.request.after, start=len(state.transcript))
    if state.stage in ("ready", "failed"):
        return None
    return Prepare(run=state.run, request=_brief(state.request), thorough=state.stage != "prepare")


def ended(state: State, outcome: Outcome) -> State:
    match outcome:
        # If the quick way fails, as when its worker shuts down, the thorough one has retries.
        case Prepared(spec=None) | Lost() if state.stage == "prepare":
            return replace(state, stage="prepare_thoroughly")
        case Prepared(spec=Spec() as spec):
            state = _adopt(state, spec).warn(*outcome.warnings)
            return replace(state, stage="inherit") if state.request.after else _ready(state)
        case Inherited():
            # The earlier run's notes and instructions aren't carried, so its signatures no longer hold.
            state = state.add(*mark_stale(outcome.messages))
            return state if outcome.more else _ready(state)
        case Misconfigured():
            return _fail(state, AgentInvalidConfigError(message=clip(outcome.message, REASON_LIMIT)))
        case _:
            assert isinstance(outcome, Lost | Unstarted)
            return _fail(state, AgentInternalError(message=f"The run couldn't be set up: {outcome.reason}"))


def _fail(state: State, error: AgentError) -> State:
    return replace(state, stage="failed").end(error)


def _adopt(state: State, spec: Spec) -> State:
    if parent := state.request.parent:
        spec = spec.model_copy(update={"settings": _within(spec.settings, parent)})
    state = replace(state, spec=spec, run=state.run.model_copy(update={"traceparent": spec.traceparent}))
    return state.log(
        RunStarted(agent=state.run.agent, input=state.request.input, model=state.model, budget=state.budget)
    )


def _ready(state: State) -> State:
    """Give the model its task. From here on the transcript and the spec hold what is large in the request."""
    ids = [call.id for turn in state.transcript.messages if isinstance(turn, Turn) for call in turn.calls]
    return replace(
        state.add(UserMessage(origin="task", text=state.request.input)),
        stage="ready",
        request=_brief(state.request).model_copy(update={"variant": None}),
        calls_named=max((int(id.removeprefix("call_")) for id in ids), default=0),
    )


def _brief(request: RunInput) -> RunInput:
    return request.model_copy(update={"input": clip(request.input, TASK_EXCERPT)})


def _within(settings: Settings, parent: Lineage) -> Settings:
    own = settings.budget
    budget = replace(
        own,
        max_tokens=_least(own.max_tokens, parent.max_tokens),
        max_cost_usd=_least(own.max_cost_usd, parent.max_cost_usd),
        max_duration=_least(seconds(own.max_duration) if own.max_duration else None, parent.max_duration),
    )
    return settings.model_copy(update={"budget": budget})


def _least(*limits: N | None) -> N | None:
    return min((limit for limit in limits if limit is not None), default=None)

"""From a request to a run that is ready for its first model call."""

from typing import Any

from endstop.loop import cut_short, earlier_turns, findings, handoffs, limits, outages, prefixes, trail, untrusted
from endstop.loop.groups import Clock, Conduct, Team
from endstop.loop.state import State
from endstop.loop.versions import Version
from endstop.records.budget import seconds
from endstop.records.data import clip, replace
from endstop.records.errors import AgentError, AgentInternalError, AgentInvalidConfigError
from endstop.records.events import RunStarted
from endstop.records.ids import call_number
from endstop.records.inheriting import restricted, source
from endstop.records.messages import Turn, UserMessage
from endstop.records.outcomes import Inherited, InputRead, Lost, Misconfigured, Prepared, Unavailable, Unstarted
from endstop.records.spec import Lineage, Resumption, RunInput, Settings, Spec
from endstop.records.steps import Inherit, MayWait, Prepare, ReadInput, RunRef
from endstop.records.trail import strictest
from endstop.records.transcript import mark_stale


def begin(rules: Version, request: RunInput, run_id: str, uid: str, now: float, fault: str | None = None) -> State:
    """A new run. With a `fault` in its input, its ending is decided already."""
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
    state = State(version=rules.number, run=run, request=request, spec=unknown, clock=Clock(started_at=now, now=now))
    state = state.with_(Conduct(lock="absent" if parent and parent.lacks_lock else "held"))
    state = untrusted.note(state, request.untrusted)
    if fault:
        state = replace(state, request=request.model_copy(update={"conversation": False}))
        return state.end(AgentInvalidConfigError(message=state.brief(fault)))
    match request.kind:
        case "conversation":
            return replace(state, stage="idle")
        case "undo":
            return replace(state, stage="undoing")
        case "retry" | "fork" if request.resumes and request.resumes.path:
            state = state.with_(Team(path=request.resumes.path))
            return replace(state, run=handoffs.current_run(state))
        case _:
            return state


def unknown_spec(state: State) -> Spec:
    return Spec(key=state.run.key, settings=Settings(model=""), tuning=state.spec.tuning)


def next_step(state: State) -> Prepare | ReadInput | Inherit | None:
    if not isinstance(step := _step(state), MayWait) or not state.rules.waits_at_start:
        return step
    return None if state.retries.retry_at else step.model_copy(update={"may_wait": True})


def _step(state: State) -> Prepare | ReadInput | Inherit | None:
    if state.stage == "read_input":
        request = state.request.model_copy(update={"variant": None, "context": {}})
        return ReadInput(run=state.run, request=request, validates=_is_unvalidated(state))
    if state.stage == "inherit" and (resumes := _inherits_from(state)):
        takes_trail = state.rules.rules_in_order and not state.conduct.trail_is_dropped
        trail_start = len(state.conduct.trail) if takes_trail else None
        step = Inherit(run_id=resumes.run_id, start=len(state.transcript), resumes=resumes, trail_start=trail_start)
        wants_later = resumes.is_of_conversation or resumes.takes_later_messages
        takes_later = state.rules.forks_get_later_messages and resumes.step and wants_later
        return step.model_copy(update={"later_start": len(state.people.later_messages)}) if takes_later else step
    if state.stage == "inherit" and state.request.after:
        return Inherit(run_id=state.request.after, start=len(state.transcript))
    if state.stage in ("idle", "undoing", "ready", "failed"):
        return None
    request, known = _brief(state), state.chat.last_spec
    if known and known.settings.model and not known.has_stores:  # Only a recall needs it, and this step is recorded.
        request = request.model_copy(update={"input": clip(request.input, state.rules.largest_name)})
    # The quick way is a local activity, which may replay in another order than the signals that come beside it.
    is_thorough = state.stage != "prepare" or state.run.edition > 0
    digest, may_defer = known.digest if known else "", state.rules.defers_tools
    return Prepare(run=state.run, request=request, thorough=is_thorough, known=digest, may_defer=may_defer)


def ended(
    state: State, outcome: Prepared | InputRead | Inherited | Misconfigured | Unavailable | Lost | Unstarted
) -> State:
    if isinstance(outcome, Unavailable):
        return _wait(state, outcome)
    if state.rules.waits_at_start:
        state = state.with_(replace(state.retries, outage_since=None))
    if isinstance(outcome, Prepared | Inherited):
        state = untrusted.note(state, outcome.untrusted)
    if isinstance(outcome, Prepared):
        state = state.with_(replace(state.team, handed_off_by=""))
        state = replace(state, request=restricted(state.request, outcome.restrictions))
    if isinstance(outcome, Prepared) and outcome.is_as_known and (known := state.chat.last_spec):
        own = {"traceparent": outcome.traceparent, "is_plain": outcome.is_plain}
        outcome = Prepared(spec=known.model_copy(update=own), warnings=outcome.warnings)
    match outcome:
        # If the quick way fails, as when its worker shuts down, the thorough one has retries.
        case Prepared(spec=None) | Lost() if state.stage == "prepare" and not state.run.edition:
            return replace(state, stage="prepare_thoroughly")
        case Prepared(spec=Spec() as spec) if state.has_task:
            return _take_over(state, spec).warn(*outcome.warnings)
        case Prepared(spec=Spec() as spec):
            state = _adopt(state, spec)
            if state.request.inline_files or _is_unvalidated(state):
                return replace(state, stage="read_input").warn(*outcome.warnings)
            return _inherit_or_ready(_announce(state).warn(*outcome.warnings))
        case InputRead():
            changes = {"input": outcome.text, "files": (*state.request.files, *outcome.files), "inline_files": ()}
            return _inherit_or_ready(_announce(replace(state, request=state.request.model_copy(update=changes))))
        case Inherited():
            # The earlier run's notes and instructions aren't carried, so its signatures may no longer hold.
            state = state.add(*(outcome.messages if state.rules.keeps_prefixes else mark_stale(outcome.messages)))
            state = findings.take_up(state, outcome.gathered)
            state = trail.drop(state) if outcome.trail_is_dropped else trail.extend(state, outcome.trail)
            state = state.with_(replace(state.people, later_messages=(*state.people.later_messages, *outcome.later)))
            return state if outcome.more else _ready(state)
        case Misconfigured():
            return _fail(state, AgentInvalidConfigError(message=state.brief(outcome.message)))
        case _:
            assert isinstance(outcome, Lost | Unstarted)
            return _fail(state, AgentInternalError(message=state.words.not_set_up.format(reason=outcome.reason)))


def is_held_up(state: State) -> bool:
    """Whether the run waits for something that it needs to start, also while it is looking again."""
    return state.stage != "ready" and state.retries.outage_since is not None and not state.ending


def _wait(state: State, away: Unavailable) -> State:
    """As for a provider that is down. Once the agent is described, its `max_outage` is known here."""
    state = outages.begin(state)
    patience = seconds(state.budget.max_outage) if state.budget.max_outage else away.patience
    if (waited := outages.elapsed(state)) >= patience:
        message = state.brief(state.words.still_away.format(cause=away.message, waited=waited))
        is_store = state.stage == "read_input"
        return _fail(
            state, AgentInternalError(message=message) if is_store else AgentInvalidConfigError(message=message)
        )
    pause = max(min(outages.gap_between_looks(state), patience - waited), state.rules.shortest_retry_after)
    awaited = state.brief(state.words.waiting_to_start.format(cause=away.message))
    state = state.with_(replace(state.retries, retry_at=state.now + pause, waiting_for=awaited))
    return replace(state, stage="prepare_thoroughly") if state.stage == "prepare" else state


def _fail(state: State, error: AgentError) -> State:
    return replace(state, stage="failed").end(error)


def _adopt(state: State, spec: Spec) -> State:
    if parent := state.request.parent:
        own = cut_short.with_more_calls(spec.settings.budget, state.request)
        state = state.with_(replace(state.funds, first_budget=own, own_budget=own))
        settings = spec.settings.model_copy(update={"budget": limits.within(own, parent)})
        spec = spec.model_copy(update={"settings": _as_strict_as(settings, parent)})
    if known := state.chat.last_spec:
        state = _follow_on(state, known, spec)
    return replace(state, spec=spec, run=state.run.model_copy(update={"traceparent": spec.traceparent}))


def _follow_on(state: State, known: Spec, spec: Spec) -> State:
    """Today's deploy may have changed a conversation's agent, or removed the one that it was handed to."""
    if spec.key != state.run.key:
        state = state.with_(replace(state.team, path=()))
        state = replace(state, run=handoffs.current_run(state))
    is_kept = state.rules.keeps_prefixes or known.digest == spec.digest
    transcript = state.transcript if is_kept else state.transcript.stale()
    return replace(state, transcript=transcript).with_(replace(state.chat, last_spec=None))


def _take_over(state: State, spec: Spec) -> State:
    """The agent that the run was handed to keeps its budgets and its span."""
    settings = spec.settings.model_copy(update={"budget": state.spec.settings.budget})
    settings = _as_strict_as(settings, state.request.parent)
    spec = spec.model_copy(update={"settings": settings, "traceparent": state.spec.traceparent})
    return untrusted.note_past_results(replace(state, spec=spec, stage="ready", transcript=state.transcript.stale()))


def _is_unvalidated(state: State) -> bool:
    """A caller that has the agent's config has checked the input, and so has a parent's call."""
    request = state.request
    return state.spec.has_input_schema and not (
        _inherits_task(state) or request.kind == "sub_agent" or (request.variant and request.variant.checks_input)
    )


def _announce(state: State) -> State:
    request, rules = state.request, state.rules
    details: dict[str, Any] = {"files": request.files, "is_rehearsal": request.rehearses is not None}
    if rules.records_details:
        details["instructions"] = clip(state.spec.settings.instructions, rules.largest_instructions)
    if resumes := request.resumes:
        fork = {"fork_of": resumes.run_id, "fork_step": resumes.step}
        details |= fork if request.kind == "fork" else {"retry_of": resumes.run_id}
        details |= {"of_message": resumes.message_id, "of_cursor": resumes.after}
    return state.log(
        RunStarted(agent=state.run.agent, input=request.input, model=state.model, budget=state.budget, **details)
    )


def _inherits_from(state: State) -> Resumption | None:
    """The run whose transcript and trail this one begins with. A retry within a conversation has them already."""
    return None if state.kind == "conversation" else source(state.request)


def _inherits_task(state: State) -> bool:
    return (resumes := _inherits_from(state)) is not None and not resumes.is_from_start


def _inherit_or_ready(state: State) -> State:
    return replace(state, stage="inherit") if state.request.after or _inherits_from(state) else _ready(state)


def _ready(state: State) -> State:
    """Give the model its task. From here on the transcript and the spec hold what is large in the request."""
    state = untrusted.note_past_results(state)
    variant = state.request.variant if state.rules.keeps_variant else None  # For a hand back, a retry or a fork.
    inherited = () if state.kind == "conversation" else state.transcript.messages
    task = UserMessage(origin="task", text=state.request.input, files=state.request.files)
    ids = [call.id for turn in inherited if isinstance(turn, Turn) for call in turn.calls]
    if retrying := state.chat.retrying:
        state = earlier_turns.give_task(state, retrying, task)
    elif not _inherits_task(state):
        state = state.add(task)
    elif state.request.kind == "fork":
        state = findings.take_up_paused_reply(state)
    return replace(
        prefixes.begin_turn(state),
        stage="ready",
        request=_brief(state).model_copy(update={"variant": variant}),
        has_task=True,
        calls_named=max([state.calls_named, *map(call_number, ids)]),
    )


def _brief(state: State) -> RunInput:
    input = clip(state.request.input, state.rules.task_excerpt)
    return state.request.model_copy(update={"input": input, "files": (), "inline_files": ()})


def _as_strict_as(settings: Settings, parent: Lineage | None) -> Settings:
    above = parent.after_untrusted if parent else "allow"
    return settings.model_copy(update={"after_untrusted": strictest(settings.after_untrusted, above)})

"""The turn table: what each kind of reply leads to."""

from typing import assert_never

from endstop.loop import (
    answers,
    blame,
    calls,
    compaction,
    estimates,
    failures,
    files,
    findings,
    guards,
    late,
    outages,
    prefixes,
    quota_waits,
    rate_limits,
    strictness,
    untrusted,
)
from endstop.loop.groups import Doubts
from endstop.loop.state import State
from endstop.records import errors as why
from endstop.records.data import clip, replace
from endstop.records.events import ModelReplied, ModelStarted, TurnKind
from endstop.records.ids import numbered_call_id
from endstop.records.messages import Status, Turn
from endstop.records.outcomes import (
    Failed,
    Invalid,
    Lost,
    Misconfigured,
    Postponed,
    Replied,
    Unparsed,
    Unstarted,
    Valid,
)
from endstop.records.spec import Revision, Spec
from endstop.records.steps import CallModel, Summarise


def classify(spec: Spec, replied: Replied) -> TurnKind:
    turn, stop = replied.reply.turn, replied.reply.stop
    if stop == "refused" or stop == "truncated":
        return stop
    if stop == "discarded" or isinstance(replied.verdict, Invalid | Misconfigured):
        return "invalid_answer"
    if any(call.name in spec.terminal_names for call in turn.calls):
        return "answer" if len(turn.calls) == 1 and stop == "done" else "ambiguous"
    if turn.calls:
        return "calls"
    if stop == "paused":
        return "paused"
    return "answer" if isinstance(replied.verdict, Valid) else "no_answer"


def take(state: State, kind: TurnKind, turn: Turn, replied: Replied) -> State:
    """Every way in which a turn ends a run, or lets it go on."""
    words, names, problem = state.words, state.spec.terminal_names, _problem(replied)
    terminals = words.between_terminals.join(names)
    error: why.AgentError
    match kind:
        case "answer":
            assert isinstance(replied.verdict, Valid)
            # The text may have begun in earlier replies, which the provider paused.
            is_text = not turn.calls and replied.verdict.value == replied.reply.turn.text
            value = turn.text if is_text else replied.verdict.value
            citations = findings.of_answer(state, value, turn)
            return answers.hold(state, value, turn.calls[0] if turn.calls else None, citations)
        case "calls":
            return calls.open_batch(state, turn.calls)
        case "paused" | "summary":
            return state
        case "refused":
            return calls.decline(state, turn.calls, "not_run", words.was_refusal).end(_refusal(state, turn, replied))
        case "invalid_answer":
            message = words.no_valid_answer.format(problem=problem)
            error = why.AgentSchemaValidationError(message=message, errors=problem)
            state = _correct(state, turn, words.correct_answer.format(problem=problem), error)
            return _last_try_without_strict(state) if replied.reply.stop == "discarded" else state
        case "ambiguous":
            tools = tuple(dict.fromkeys(call.name for call in turn.calls))
            error = why.AgentAmbiguousTurnError(message=words.ambiguous, tools=tools)
            return _correct(state, turn, words.answer_alone.format(terminals=terminals), error)
        case "no_answer":
            owed = words.owed_call.format(terminals=terminals) if names else words.owed_text
            error = why.AgentSchemaNotCalledError(message=words.no_answer.format(owed=owed), terminals=names)
            return _correct(state, turn, problem or words.still_open.format(owed=owed), error)
        case "truncated":
            error = why.AgentOutputTruncatedError(message=words.truncated.format(problem=problem).strip())
            return _last_try_without_strict(_correct(state, turn, words.was_cut_off, error))
        case _:
            assert_never(kind)


def model_step(state: State) -> CallModel:
    step = CallModel(
        run=state.run,
        number=state.spent.llm_calls + 1,
        model=state.model,
        position=state.transcript.end,
        notes=state.notes,
        first_dropped_note=state.window.first_dropped_note,
        wrap_up=guards.must_wrap_up(state),
        must_send=outages.must_send(state),
        patience=rate_limits.patience(state, state.model),
        without_strict=strictness.is_off(state),
        strict_was_refused=state.retries.without_strict == "refused",
    )
    return blame.as_trial(state, step) if state.doubts.giving_up_with else step


def started(state: State, step: CallModel | Summarise) -> State:
    """A call is counted before it is made, so that none goes uncounted whatever becomes of it."""
    if isinstance(step, CallModel) and step.trial:
        return state
    state = estimates.started(untrusted.read(state), step.model)
    return guards.count_model_calls(state, 1).log(ModelStarted(model=step.model))


def ended(state: State, step: CallModel | Summarise, outcome: Replied | Failed | Postponed | Lost | Unstarted) -> State:
    state = findings.mark_untrusted(estimates.ended(state), outcome)
    if isinstance(outcome, Postponed) and outcome.quota:
        return quota_waits.take(state, step, outcome)
    if isinstance(outcome, Lost) and state.rules.estimates_lost_calls:
        outcome = outcome.model_copy(update={"usage": estimates.of_lost(state, step, outcome)})
        state = estimates.remember(state, outcome)
        if isinstance(step, CallModel) and step.trial:
            state = late.expect(state, outcome)
        if outcome.usage.estimated_calls and (state.budget.max_cost_usd or state.budget.max_tokens):
            state = state.warn_once(state.words.estimated)
    if isinstance(outcome, Replied | Failed) and outcome.estimated and state.rules.warns_of_estimates:
        state = state.warn_once(state.words.estimated)
    if isinstance(step, CallModel) and step.trial:
        return blame.trial_ended(state, step, outcome)
    if isinstance(outcome, Replied | Failed) and outcome.revision:
        state = _revise(state, outcome.revision)
    if not isinstance(outcome, Replied):
        return failures.take(state, step, outcome)
    reply = outcome.reply
    for warning in outcome.warnings:
        state = state.warn_once(warning)
    state = strictness.replied(state, step) if isinstance(step, CallModel) else state
    state = guards.charge(failures.forget(state), reply.usage)
    state, turn = _name_calls(state, reply.turn)
    kind = "summary" if isinstance(step, Summarise) else classify(state.spec, outcome)
    state = state.log(
        ModelReplied(
            model=step.model,
            turn=turn,
            kind=kind,
            problem=_problem(outcome),
            usage=reply.usage,
            duration_ms=outcome.duration_ms,
            is_draft=state.rules.marks_users_text and state.spec.writes_drafts,
        )
    )
    if isinstance(step, Summarise):
        return compaction.summarised(state, step, reply)
    if kind == "refused" and not state.ending and compaction.has_past_or_future(state):
        return _declined(state, turn, outcome)
    state = files.report_unsent(files.confirm_cuts(state), outcome.unsent_files).with_(
        Doubts(trials=state.doubts.trials)
    )
    state = estimates.note_cache(state, reply.usage)
    request_tokens = reply.request_tokens if state.rules.reads_request_tokens else None
    # The count of a reply for which the provider ran tools includes their results, and so says nothing of the request.
    tokens = request_tokens or (0 if turn.provider_calls else reply.usage.input_tokens)
    state = compaction.calibrate(state, tokens).with_(
        replace(state.people, unread=state.people.inbox), replace(state.spent, wrapped_up=step.wrap_up)
    )
    state, whole = findings.replied(state, kind, turn)
    if whole.text.strip():
        state = replace(state, output=clip(whole.text, state.rules.largest_text))
    if turn.text.strip() or turn.calls or turn.provider_calls or (kind == "paused" and turn.native):
        state = state.add(prefixes.with_prefix(state, turn))
    if isinstance(outcome.verdict, Misconfigured):
        state = state.end(why.AgentInvalidConfigError(message=outcome.verdict.message))
    if state.ending:
        return calls.decline(state, turn.calls, "not_run", state.words.ended_first)
    return take(state, kind, whole, outcome)


def _refusal(state: State, turn: Turn, replied: Replied) -> why.AgentRefusedError:
    reason = _problem(replied) or state.brief(turn.text)
    return why.AgentRefusedError(message=state.words.refused.format(reason=reason).strip(), reason=reason)


def _declined(state: State, turn: Turn, replied: Replied) -> State:
    """The refusal stays out of a transcript that goes on, where it would lead the model to refuse again."""
    error, output = _refusal(state, turn, replied), clip(turn.text, state.rules.largest_text)
    declined = calls.decline(state, turn.calls, "not_run", state.words.was_refusal)
    state = replace(declined, transcript=state.transcript, output=output if output.strip() else state.output)
    return blame.give_up(blame.note(state, error), error)


def _last_try_without_strict(state: State) -> State:
    """A grammar can trap a model, which then writes white space up to its output limit, or breaks off."""
    is_last_try = state.spent.bad_turns == state.budget.max_parse_retries
    return (
        strictness.try_without(state, was_refused=False) if is_last_try and strictness.can_try_without(state) else state
    )


def _revise(state: State, revision: Revision) -> State:
    """Thinking was signed over the old schemas, and workers keep a copy of the spec until the edition changes.

    Every version takes a revision. No worker before 0.3.0 gave one, so no earlier history reads otherwise for it.
    """
    run = state.run.model_copy(update={"edition": state.run.edition + 1})
    return replace(state, spec=state.spec.revised(revision), transcript=state.transcript.stale(), run=run)


def _correct(state: State, turn: Turn, advice: str, error: why.AgentError) -> State:
    """Send a bad turn back to the model, or end with `error` if the parse budget is gone."""
    state = state.with_(replace(state.spent, bad_turns=state.spent.bad_turns + 1))
    status: Status = "invalid_arguments" if error.category == "schema_validation_failed" else "not_run"
    state = calls.decline(state, turn.calls, status, advice)
    if state.spent.bad_turns > state.budget.max_parse_retries:
        return state.end(error)
    return state if turn.calls else state.tell(advice)


def _name_calls(state: State, turn: Turn) -> tuple[State, Turn]:
    numbered = enumerate(turn.calls, start=state.calls_named + 1)
    named = tuple(call.model_copy(update={"id": numbered_call_id(number)}) for number, call in numbered)
    return replace(state, calls_named=state.calls_named + len(named)), turn.model_copy(update={"calls": named})


def _problem(replied: Replied) -> str:
    match replied.verdict:
        case Invalid(errors=text) | Unparsed(advice=text) | Misconfigured(message=text):
            return text
        case _:
            return replied.reply.detail

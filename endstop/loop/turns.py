"""The turn table: what each kind of reply leads to."""

from typing import assert_never

from endstop.loop import answers, calls, compaction, failures, guards
from endstop.loop.state import State
from endstop.records import errors as why
from endstop.records.data import REASON_LIMIT, TEXT_LIMIT, clip, replace
from endstop.records.events import ModelReplied, ModelStarted, TurnKind
from endstop.records.messages import Status, Turn
from endstop.records.outcomes import (
    Failed,
    Invalid,
    Lost,
    Misconfigured,
    Outcome,
    Replied,
    Unparsed,
    Unstarted,
    Valid,
)
from endstop.records.spec import Spec
from endstop.records.steps import CallModel, Summarise
from endstop.records.usage import Usage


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
    names, problem = state.spec.terminal_names, _problem(replied)
    match kind:
        case "answer":
            assert isinstance(replied.verdict, Valid)
            return answers.hold(state, replied.verdict.value, turn.calls[0] if turn.calls else None)
        case "calls":
            return calls.open_batch(state, turn.calls)
        case "paused" | "summary":
            return state
        case "refused":
            reason = problem or clip(turn.text, REASON_LIMIT)
            message = f"The model refused. Change the request, or try another model. {reason}".strip()
            state = calls.decline(state, turn.calls, "not_run", "The turn was a refusal.")
            return state.end(why.AgentRefusedError(message=message, reason=reason))
        case "invalid_answer":
            message = "The model gave no valid answer. Loosen or describe the schema, or try a stronger model."
            error = why.AgentSchemaValidationError(message=f"{message}\n{problem}", errors=problem)
            return _correct(state, turn, f"That is not valid. Correct it and send it again.\n{problem}", error)
        case "ambiguous":
            advice = f"Nothing ran. Finish your other calls first, then call {' or '.join(names)} once, alone."
            message = "The model kept mixing its answer with other calls. Tell it to answer in a turn of its own."
            tools = tuple(dict.fromkeys(call.name for call in turn.calls))
            return _correct(state, turn, advice, why.AgentAmbiguousTurnError(message=message, tools=tools))
        case "no_answer":
            owed = f"call {' or '.join(names)}" if names else "write an answer"
            message = f"The model would not {owed}. Ask for that in the instructions, or try a stronger model."
            advice = problem or f"The task is still open. To finish it, {owed}."
            return _correct(state, turn, advice, why.AgentSchemaNotCalledError(message=message, terminals=names))
        case "truncated":
            advice = "Your reply was cut off by the output limit, so nothing in it ran. Send a shorter one."
            message = "The model kept hitting its output limit. Raise max_output_tokens, or ask for less."
            return _correct(state, turn, advice, why.AgentOutputTruncatedError(message=f"{message} {problem}".strip()))
        case _:
            assert_never(kind)


def model_step(state: State) -> CallModel:
    return CallModel(
        run=state.run,
        number=state.llm_calls + 1,
        model=state.model,
        position=state.transcript.end,
        notes=state.notes,
        wrap_up=guards.must_wrap_up(state),
    )


def started(state: State, step: CallModel | Summarise) -> State:
    """A call is counted before it is made, so that none goes uncounted whatever becomes of it."""
    state = replace(state, llm_calls=state.llm_calls + 1, usage=state.usage + Usage(llm_calls=1))
    return state.log(ModelStarted(model=step.model))


def ended(state: State, step: CallModel | Summarise, outcome: Outcome) -> State:
    if not isinstance(outcome, Replied):
        assert isinstance(outcome, Failed | Lost | Unstarted)
        return failures.take(state, step, outcome)
    reply = outcome.reply
    state = guards.charge(replace(state, failures=0, unstarted=0), reply.usage)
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
        )
    )
    if isinstance(step, Summarise):
        return compaction.summarised(state, step, reply)
    state = replace(
        compaction.calibrate(state, reply.usage),
        output=clip(turn.text, TEXT_LIMIT) if turn.text.strip() else state.output,
        unread=state.inbox,
        wrapped_up=step.wrap_up,
    )
    if turn.text.strip() or turn.calls or (kind == "paused" and turn.native):
        state = state.add(turn)
    if isinstance(outcome.verdict, Misconfigured):
        state = state.end(why.AgentInvalidConfigError(message=outcome.verdict.message))
    if state.ending:
        return calls.decline(state, turn.calls, "not_run", "The run ended first.")
    return take(state, kind, turn, outcome)


def _correct(state: State, turn: Turn, advice: str, error: why.AgentError) -> State:
    """Send a bad turn back to the model, or end with `error` if the parse budget is gone."""
    state = replace(state, bad_turns=state.bad_turns + 1)
    status: Status = "invalid_arguments" if error.category == "schema_validation_failed" else "not_run"
    state = calls.decline(state, turn.calls, status, advice)
    if state.bad_turns > state.budget.max_parse_retries:
        return state.end(error)
    return state if turn.calls else state.tell(advice)


def _name_calls(state: State, turn: Turn) -> tuple[State, Turn]:
    numbered = enumerate(turn.calls, start=state.calls_named + 1)
    named = tuple(call.model_copy(update={"id": f"call_{number}"}) for number, call in numbered)
    return replace(state, calls_named=state.calls_named + len(named)), turn.model_copy(update={"calls": named})


def _problem(replied: Replied) -> str:
    match replied.verdict:
        case Invalid(errors=text) | Unparsed(advice=text) | Misconfigured(message=text):
            return text
        case _:
            return replied.reply.detail

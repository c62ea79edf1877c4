"""Reading a model's reply: finding its calls if they are in its text, and validating its answer."""

from functools import partial
from typing import Any

from pydantic_core import to_json

from endstop.activities.job import Job
from endstop.activities.offering import protocol_of
from endstop.activities.usercode.running import describe
from endstop.models.deferring import without_relay
from endstop.models.lenient import dumps
from endstop.models.omitting import without_omitted
from endstop.models.protocol import FinalAnswer, ParseError, TextProtocol
from endstop.records.data import clean, clip, digest, size
from endstop.records.findings import bounded_calls
from endstop.records.limits import ANSWER_LIMIT, PAYLOAD_LIMIT, REASON_LIMIT, TEXT_LIMIT
from endstop.records.messages import Call, Turn
from endstop.records.outcomes import Invalid, Misconfigured, Replied, Unparsed, Valid, Verdict
from endstop.records.spec import Spec
from endstop.records.steps import RunRef
from endstop.tools.arguments import decode_arguments
from endstop.tools.base import InvalidArgumentsError, UnstableError
from endstop.tools.shape import Shape

MOST_CALLS = 500
LONGEST_NAME = 200


async def read(job: Job, run: RunRef, spec: Spec, replied: Replied) -> Replied:
    if replied.reply.stop != "done":
        return bounded(_with_turn(replied, without_relay(spec, replied.reply.turn)))
    agent, turn = job.resources.registry.get(run.key), replied.reply.turn
    verdict: Verdict | None = None
    if spec.settings.protocol != "native":
        parsed, verdict = await _parse(job, protocol_of(agent, spec.settings), spec, turn)
        turn = turn.model_copy(update={"calls": parsed.calls, "native": None})
    elif not turn.calls and (spec.settings.allow_text or not spec.terminals):
        verdict = _text_answer(turn.text)
    turn = without_relay(spec, turn)
    if spec.settings.strict:
        calls = tuple(call.model_copy(update={"arguments": without_omitted(call.arguments)}) for call in turn.calls)
        turn = turn.model_copy(update={"calls": calls})
    if len(turn.calls) == 1 and turn.calls[0].name in spec.terminal_names:
        recorded = spec.terminals[spec.terminal_names.index(turn.calls[0].name)]
        verdict = await judge(job, run.key, recorded.name, turn.calls[0].arguments, digest(recorded.parameters))
    reply = replied.reply.model_copy(update={"turn": turn})
    return bounded(replied.model_copy(update={"reply": reply, "verdict": verdict}))


async def judge(
    job: Job, key: str, terminal: str, arguments: str, schema_digest: str | None = None
) -> Valid | Invalid | Misconfigured:
    agent = job.resources.registry.get(key)
    if not (shape := agent and agent.derived.shapes.get(terminal)):
        return Misconfigured(message=f"A deploy removed {terminal!r} from agent {key!r} while this run needed it.")
    try:
        value = await job.call(partial(_validate, shape, arguments), f"The validator of {terminal}")
    except UnstableError as error:
        return Misconfigured(message=str(error))
    except Exception as error:
        return Invalid(errors=why_invalid(error, shape.schema, schema_digest))
    return _sized(value)


def why_invalid(error: Exception, schema: dict[str, Any], recorded_digest: str | None) -> str:
    text = clip(str(error), REASON_LIMIT) if isinstance(error, InvalidArgumentsError) else describe(error)
    if recorded_digest in (None, digest(schema)):
        return text
    return f"{text}\nThe schema has changed. It is now: {clip(to_json(schema).decode(), 4 * REASON_LIMIT)}"


def bounded(replied: Replied) -> Replied:
    """The reply, within the limits of a payload and a history. One that is too large is treated as cut off."""
    turn = replied.reply.turn
    if any(len(call.name) > LONGEST_NAME for call in turn.calls):
        calls = tuple(call.model_copy(update={"name": call.name[:LONGEST_NAME]}) for call in turn.calls)
        return bounded(_with_turn(replied, turn.model_copy(update={"calls": calls, "native": None})))
    if len(turn.calls) <= MOST_CALLS and size(replied) <= PAYLOAD_LIMIT:
        return replied
    if turn.native:
        return bounded(_with_turn(replied, turn.model_copy(update={"native": None})))
    detail = f"A reply may hold {MOST_CALLS} calls and {PAYLOAD_LIMIT:,} bytes."
    kept = Turn(text=clip(turn.text, TEXT_LIMIT), provider_calls=bounded_calls(turn.provider_calls))
    changes = {"turn": kept, "stop": "truncated", "detail": detail}
    return Replied(reply=replied.reply.model_copy(update=changes), duration_ms=replied.duration_ms)


async def _parse(job: Job, protocol: TextProtocol | None, spec: Spec, turn: Turn) -> tuple[Turn, Verdict | None]:
    turn = Turn(text=turn.text)
    if not protocol:
        return turn, Misconfigured(message="A deploy removed the agent's protocol while this run needed it.")
    try:
        parsed = await job.call(partial(protocol.parse, turn.text), "The protocol")
        if not isinstance(parsed, FinalAnswer):
            turn = Turn(text=turn.text, calls=tuple(parsed))
            size(turn)
            return turn, None
        is_text = isinstance(parsed.output, str) and parsed.terminal not in spec.terminal_names
        if not spec.terminals or (is_text and spec.settings.allow_text):
            text = parsed.output if isinstance(parsed.output, str) else to_json(parsed.output).decode()
            return turn, _text_answer(clean(text))
        return Turn(text=turn.text, calls=(_terminal_call(spec, parsed),)), None
    except ParseError as error:
        advice = clip(str(error), REASON_LIMIT)
        return turn, Invalid(errors=advice) if error.attempted else Unparsed(advice=advice)
    except Exception as error:
        return Turn(text=turn.text), Invalid(errors=f"The reply couldn't be read. {describe(error)}")


def _terminal_call(spec: Spec, answer: FinalAnswer) -> Call:
    names = spec.terminal_names
    name = names[0] if len(names) == 1 else answer.terminal
    if name not in names:
        raise ParseError(f"Name the kind of your answer. It is one of: {', '.join(names)}.")
    output = answer.output
    # A schema that is no object is wrapped as {"value": ...}. In text, models often write the bare value instead.
    fields = [*spec.terminals[names.index(name)].parameters["properties"]]
    if fields == ["value"] and not isinstance(output, dict):
        output = {"value": output}
    return Call(name=name, arguments=dumps(output))


def _validate(shape: Shape[Any], arguments: str) -> Any:
    """The answer as JSON data from which the caller's type loads the same value again."""
    return shape.pin(shape.unwrap(decode_arguments(arguments, shape.exact_schema))).stored


def _text_answer(text: str) -> Valid | Invalid | None:
    return _sized(text) if text.strip() else None


def _sized(value: Any) -> Valid | Invalid:
    if size(value) > ANSWER_LIMIT:
        return Invalid(errors=f"An answer may take {ANSWER_LIMIT:,} bytes. Give a shorter one.")
    return Valid(value=value)


def _with_turn(replied: Replied, turn: Turn) -> Replied:
    return replied.model_copy(update={"reply": replied.reply.model_copy(update={"turn": turn})})

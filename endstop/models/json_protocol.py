"""The built-in text protocol: each reply is one JSON envelope, with calls or with the final answer."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from endstop.models import omitting
from endstop.models.envelopes import WRAPPER
from endstop.models.lenient import dumps, loads
from endstop.models.protocol import FinalAnswer, ParseError
from endstop.records.messages import Call
from endstop.records.models import ToolSchema

CALL_FORM = '{"type": "tool_call", "calls": [{"id": "1", "name": "TOOL NAME", "args": {...}}]}'
ANSWER_FORM = '{"type": "final_answer", "output": ...}'

OPENING = re.compile(r"""\{\s*+(?:"|'type'|type\s*+:)""")
TOKEN = re.compile(
    r"""\s*+(
          [][{}:,]
        | "(?:[^"\\]++|\\.)*+"
        | '(?:[^'\\]++|\\.)*+'
        | [\w.+-]++(?=\s*+[]}:,])
    )""",
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class JsonProtocol:
    """The text protocol behind `protocol="json"`: each reply is one JSON object, with calls or the final answer.

    The object may be in a code fence or have prose around it. If there are several, the last valid one is used.
    With `allow_text`, the model is told that it may answer in text beside the terminals. With `strict`, it is shown
    the forms that its provider will hold it to.
    """

    allow_text: bool = False
    strict: bool = False

    def render(self, tools: Sequence[ToolSchema], terminals: Sequence[ToolSchema]) -> str:
        """Return the instructions for the system prompt: the tools, their schemas and the form of a reply."""
        parts = ["# How to reply", "Every reply of yours is exactly one JSON object."]
        if tools:
            call = self._form(CALL_FORM.replace('"id": "1", ', "") if self.strict else CALL_FORM)
            parts += ["## Tools", *map(describe, tools), f"To call one or more tools, reply:\n{call}"]
            parts.append("Then stop. The results come in the next message; never write them yourself.")
        parts.append("## Final answer")
        if not terminals:
            parts.append("When you are done, reply:\n" + self._answer('"output": "YOUR ANSWER AS TEXT"'))
        elif len(terminals) == 1:
            parts.append("When you are done, reply:\n" + self._answer('"output": {...}'))
            parts.append(f'"output" is an object that fits this JSON Schema:\n{dumps(terminals[0].parameters)}')
        else:
            parts += ["There are several kinds of answer.", *map(describe, terminals)]
            parts.append(
                'When you are done, choose one, and reply with an "output" that fits its schema:\n'
                + self._answer('"name": "KIND OF ANSWER", "output": {...}')
            )
        if terminals and self.allow_text:
            parts.append("Or, to answer in plain text, reply:\n" + self._answer('"output": "YOUR TEXT"'))
        if self.strict and any(_has_optional_field(each.parameters) for each in (*tools, *terminals)):
            parts.append(omitting.ADVICE)  # The model is held to the reply's schema, but may never be shown it.
        return "\n\n".join(parts)

    def _answer(self, fields: str) -> str:
        return self._form(f'{{"type": "final_answer", {fields}}}')

    def _form(self, envelope: str) -> str:
        return f'{{"{WRAPPER}": {envelope}}}' if self.strict else envelope

    def parse(self, text: str) -> Sequence[Call] | FinalAnswer:
        """Return the calls or the final answer in a reply.

        Raises:
            ParseError: The reply holds neither in a valid form.
        """
        faults = []
        for candidate in reversed(list(objects(text))):
            try:
                if (meaning := read(loads(candidate))) is not None:
                    return meaning
            except ParseError as error:
                faults.append(str(error))
            except ValueError as error:
                faults.append(f"Your reply is not valid JSON: {error}.")
        fault = faults[0] if faults else 'Your reply has no complete JSON object with a known "type".'
        attempted = bool(faults) or '"final_answer"' in text or '"tool_call"' in text
        raise ParseError(f"{fault} Reply with either {CALL_FORM} or {ANSWER_FORM}.", attempted=attempted)


def _has_optional_field(schema: Any) -> bool:
    if isinstance(schema, list):
        return any(map(_has_optional_field, schema))
    if not isinstance(schema, dict):
        return False
    fields, required = schema.get("properties"), schema.get("required")
    is_here = isinstance(fields, dict) and len(fields) > (len(required) if isinstance(required, list) else 0)
    return is_here or _has_optional_field(list(schema.values()))


def describe(tool: ToolSchema) -> str:
    return "\n".join(filter(None, [f"### {tool.name}", tool.description, f"Schema: {dumps(tool.parameters)}"]))


def objects(text: str) -> Iterator[str]:
    """Each outermost stretch of `text` that is shaped like a JSON object.

    The search goes on from where the last attempt stopped. That keeps it linear, and keeps an envelope
    that is only an argument of a cut-off call from being taken for the reply.
    """
    position = 0
    while opening := OPENING.search(text, position):
        position, depth, previous = opening.start() + 1, 1, "{"
        while depth and (token := TOKEN.match(text, position)):
            if token[1] == "{" and previous not in (":", ",", "["):
                break
            depth += (token[1] in ("{", "[")) - (token[1] in ("}", "]"))
            position, previous = token.end(), token[1]
        if not depth:
            yield text[opening.start() : position]
        elif previous.endswith('"') and (inside := previous[:-1].rstrip()).endswith("{"):
            # A stray quote in the prose made the next object's opening look like the end of a string.
            position -= len(previous) - len(inside) + 1


def read(value: dict[str, Any]) -> Sequence[Call] | FinalAnswer | None:
    """What an object means, or None if it is not an envelope at all."""
    if value.keys() == {WRAPPER} and isinstance(value[WRAPPER], dict):
        value = value[WRAPPER]
    kind = value.get("type")
    if kind == "final_answer":
        if "output" not in value:
            raise ParseError('A final_answer needs "output".')
        return FinalAnswer(value["output"], value["name"] if isinstance(value.get("name"), str) else None)
    if kind in ("tool_call", "tool_calls"):
        calls = value.get("calls", value.get("tool_calls", value))
        if not calls:
            raise ParseError('A tool_call needs at least one call in "calls".')
        return [read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return None


def read_call(call: Any) -> Call:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"].strip():
        raise ParseError('Each item of "calls" must be an object with the "name" of a tool.')
    keys = [key for key in ("args", "arguments", "parameters") if key in call]
    # Arguments left beside the name would be lost, and the tool would run on its defaults.
    if len(keys) > 1 or (not keys and call.keys() - {"id", "name", "type"}):
        raise ParseError('All the arguments of a call go in its "args".')
    arguments = call[keys[0]] if keys else {}
    return Call(
        name=call["name"].strip(),
        arguments=arguments if isinstance(arguments, str) else dumps(arguments),
        provider_id=str(call["id"]) if isinstance(call.get("id"), str | int) else "",
    )

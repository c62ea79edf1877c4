import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endstop.models import Call, FinalAnswer, JsonProtocol, ParseError, ToolSchema, json_protocol
from tests.models.harness import TOOLS
from tests.support.quick import examples

parse = JsonProtocol().parse
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=examples(100))

ANSWER = '{"type": "final_answer", "output": "yes"}'
CALLS = '{"type": "tool_call", "calls": [{"id": "1", "name": "read", "args": {"id": 7}}]}'

strings = st.text(st.sampled_from("ab {}[]\"'\\\n:,é`"), max_size=10)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3),
    max_leaves=6,
)
prose = st.lists(st.sampled_from(["So ", "it's", '"', "{", "}", "{x}", "```json\n", "\n", '{"a": 1}', "]"])).map(
    "".join
)


@pytest.mark.parametrize(
    "text",
    [
        ANSWER,
        f"Sure!\n```json\n{ANSWER}\n```\nAnything else?",
        f"{CALLS} No, wait. {ANSWER}",
        f'{ANSWER} {{"type": "tool_call"}} {{"type": "object"}} {CALLS[:-5]}',
        f'I start with {{"oops {ANSWER}',
        f'{{"draft": 1\n{ANSWER}',
        "{'type': 'final_answer', 'output': 'yes',}",
        '{type: "final_answer", output: "yes"}',
    ],
)
def test_the_last_valid_envelope_wins(text):
    assert parse(text) == FinalAnswer("yes")


@pytest.mark.parametrize(
    "text",
    [
        CALLS,
        '{"type": "tool_call", "calls": {"id": 1, "name": "read", "arguments": {"id": 7}}}',
        '{"type": "tool_call", "id": "1", "name": "read", "args": "{\\"id\\": 7}"}',
    ],
)
def test_calls_are_read(text):
    assert parse(text) == [Call(provider_id="1", name="read", arguments='{"id": 7}')]


def test_an_answer_may_name_its_terminal():
    assert parse('{"type": "final_answer", "name": "hand_off", "output": {}}') == FinalAnswer({}, "hand_off")


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("It has shipped.", "no complete JSON object"),
        (f'{{"type": "tool_call", "calls": [{{"name": "save", "args": {ANSWER}', "no complete JSON object"),
        ('{"type": "final_answer"}', 'needs "output"'),
        ('{"type": "final_answer", "output": NaN}', "not finite"),
        ('{"type": "tool_call", "calls": []}', "at least one call"),
        ('{"type": "tool_call", "calls": [{"args": {}}]}', '"name"'),
        ('{"type": "tool_call", "calls": [{"name": "read", "order": 7}]}', 'go in its "args"'),
        ('{"type": "final_answer", "output": ' + "[" * 5000 + "]" * 5000 + "}", "nested"),
    ],
    ids=lambda value: value[:40],
)
def test_a_failure_tells_the_model_what_to_change(text, hint):
    with pytest.raises(ParseError, match=hint):
        parse(text)


@seeded
@given(prose, values, prose, st.sampled_from([None, 2]))
def test_any_answer_is_found_amid_prose(before, output, after, indent):
    envelope = json.dumps({"type": "final_answer", "output": output}, indent=indent)
    assert parse(before + envelope + after) == FinalAnswer(output)


@seeded
@given(values, st.data())
def test_a_cut_envelope_is_never_accepted(arguments, data):
    inner = {"value": arguments, "quoted": json.loads(ANSWER)}
    envelope = json.dumps({"type": "tool_call", "calls": [{"name": "save", "args": inner}]})
    with pytest.raises(ParseError):
        parse(envelope[: data.draw(st.integers(0, len(envelope) - 1))])


@pytest.mark.parametrize(
    "unit", ["{", '{"', '{"a":', '{"a":[', '{"a":"\\"', "{'type' '", '{"a" {', '{"a":1}', '{"{ "x']
)
def test_each_character_is_scanned_a_bounded_number_of_times(monkeypatch, unit):
    token, scanned = json_protocol.TOKEN, []

    class Counting:
        def match(self, text, position):
            found = token.match(text, position)
            scanned.append(found.end() - position if found else 1)
            return found

    monkeypatch.setattr(json_protocol, "TOKEN", Counting())
    with suppress(ParseError):
        parse(text := unit * 3_000)
    assert sum(scanned) <= 3 * len(text)


def test_instructions_show_the_tools_and_how_to_answer():
    one, two = (ToolSchema(name=name, description="", parameters={"required": [name]}) for name in ("reply", "pass_on"))
    render = JsonProtocol().render
    assert all(tool.description in render(TOOLS, []) for tool in TOOLS)
    assert "tool_call" not in render([], [])
    assert '{"required": ["reply"]}' in render([], [one])
    assert '"name"' not in render([], [one])
    assert all(word in render([], [one, two]) for word in ('"name"', "### reply", "### pass_on"))

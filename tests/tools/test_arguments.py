import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from endstop.tools.arguments import decode_arguments
from endstop.tools.base import InvalidArgumentsError


class Place(BaseModel):
    tags: list[str] = []
    within: "Place | None" = None


class Search(BaseModel):
    query: str = ""
    note: str | None = None
    limit: int = 10
    exact: bool = False
    either: str | list[str] = ""
    places: list[Place] = []
    counts: dict[str, list[int]] = {}


SCHEMA = Search.model_json_schema()


@pytest.mark.parametrize("text", ["", " \n", "null", "None", '""', '"{}"', "```json\n```"])
def test_nothing_is_an_empty_object(text):
    assert decode_arguments(text, SCHEMA) == {}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(json.dumps({"query": "it's, }\n", "exact": True})),
        '```json\n{"query": "it\'s, }\\n", "exact": true}\n```',
        '{"query": "it\'s, }\n", "exact": true,}',
        "{'query': 'it\\'s, }\\n', 'exact': True}",
        '{query: "it\'s, }\\n", exact: "true"}',
        '{"name": "search", "arguments": {"query": "it\'s, }\\n", "exact": true}}',
    ],
)
def test_sloppy_spellings_mean_the_same(text):
    assert decode_arguments(text, SCHEMA) == {"query": "it's, }\n", "exact": True}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"places": '[{"tags": "[\\"a\\"]"}]'}, {"places": [{"tags": ["a"]}]}),
        ({"places": [{"within": '{"within": "null"}'}]}, {"places": [{"within": {"within": None}}]}),
        ({"counts": {"a": '["1", 2]'}}, {"counts": {"a": [1, 2]}}),
        ({"limit": None, "note": None}, {"note": None}),
        ({"query": "\ud83d"}, {"query": "\ufffd"}),
    ],
)
def test_values_are_decoded_where_the_schema_leaves_one_reading(written, meant):
    assert decode_arguments(json.dumps(written), SCHEMA) == meant


@pytest.mark.parametrize(
    "written",
    [
        {"query": "[1]", "note": "null", "either": '["a"]', "unknown": "{}"},
        {"places": '[{"tags": ["a"', "limit": "1.5", "counts": "[]"},
        {"arguments": {"other": 1}},
        {"arguments": {"query": "a"}, "limit": 1},
    ],
)
def test_anything_else_is_left_for_validation(written):
    assert decode_arguments(json.dumps(written), SCHEMA) == written


def test_a_required_null_stays_and_an_empty_list_is_no_arguments_only_if_there_are_none():
    assert decode_arguments('{"limit": null}', SCHEMA | {"required": ["limit"]}) == {"limit": None}
    assert decode_arguments("[]", {"type": "object"}) == {}


@pytest.mark.parametrize(
    "text",
    [
        "[]",
        "7",
        "search for it",
        '{"limit": NaN}',
        '{"limit": 1e999}',
        '{"limit": 1}{"limit": 2}',
        '{"limit": ' + "9" * 5000 + "}",
        '{"a": ' * 100 + "1" + "}" * 100,
        "[" * 100_000,
    ],
    ids=lambda text: text[:20],
)
def test_what_is_no_finite_object_is_refused(text):
    with pytest.raises(InvalidArgumentsError):
        decode_arguments(text, SCHEMA)


@pytest.mark.parametrize("schema", [{"$ref": "#"}, {"$ref": "other.json"}, {"properties": {"a": True}}, {"anyOf": 7}])
def test_an_odd_schema_changes_nothing(schema):
    assert decode_arguments('{"a": "[1]", "b": null}', schema) == {"a": "[1]", "b": None}


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(st.sampled_from("a {}[],'\"\\"), max_size=8), st.sampled_from([json.dumps, repr]))
def test_a_truncated_call_is_never_repaired(query, write):
    text = write({"query": query, "places": [{"tags": [query]}]})
    assert decode_arguments(text, SCHEMA)["query"] == query
    for length in range(1, len(text)):
        with pytest.raises(InvalidArgumentsError):
            decode_arguments(text[:length], SCHEMA)

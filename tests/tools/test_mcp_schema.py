import select
import socket

import pytest

from endstop.tools.base import InvalidArgumentsError
from endstop.tools.mcp.schema import check_arguments, for_models

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
EITHER = {
    "oneOf": [
        {"properties": {"id": NUMBER}, "required": ["id"]},
        {"properties": {"id": TEXT, "name": TEXT}, "required": ["name"]},
    ]
}


@pytest.mark.parametrize("schema", [{}, {"type": "object"}, {"properties": None, "required": []}])
def test_a_schema_with_no_properties_becomes_an_empty_object(schema):
    assert for_models(schema) == {"type": "object", "properties": {}}


def test_slips_are_repaired_but_names_and_defaults_are_not_taken_for_keywords():
    fields = {"required": {"type": "array", "required": True}, "items": {"default": {"type": "array"}}}
    assert for_models({"properties": fields})["properties"] == {
        "required": {"type": "array", "items": {}},
        "items": {"default": {"type": "array"}},
    }


def test_a_reference_at_the_top_is_followed():
    shown = for_models({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": TEXT}, "required": ["a"]}}})
    assert (shown["properties"], shown["required"]) == ({"a": TEXT}, ["a"])


def test_alternatives_at_the_top_are_merged_for_the_model_and_still_enforced():
    assert for_models(EITHER) == {
        "type": "object",
        "properties": {"id": {"anyOf": [NUMBER, TEXT]}, "name": TEXT},
    }
    with pytest.raises(InvalidArgumentsError, match="not valid under any"):
        check_arguments(EITHER, {"id": "seven"})


def test_a_remote_reference_is_never_fetched_and_the_rest_is_still_checked():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        remote = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"}
        schema = {"properties": {"a": remote, "b": TEXT}}
        with pytest.raises(InvalidArgumentsError, match=r"^b: 2 is not of type 'string'$"):
            check_arguments(schema, {"a": 1, "b": 2})
        check_arguments({"propertyNames": remote}, {"a": 1})
        assert select.select([listener], [], [], 0)[0] == []
    assert for_models(schema)["properties"]["a"] == {}


def test_a_schema_that_python_cannot_apply_leaves_the_verdict_to_the_server():
    assert check_arguments({"properties": {"a": {"pattern": r"^\p{L}+$"}}}, {"a": "é"}) is None


def test_a_fault_does_not_quote_a_huge_value():
    with pytest.raises(InvalidArgumentsError, match="is not of type 'number'") as caught:
        check_arguments({"properties": {"a": NUMBER}}, {"a": "x" * 100_000})
    assert len(str(caught.value)) < 400

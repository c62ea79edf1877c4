from endstop.models.normalise import CallIds, argument_text, parameters
from endstop.records.messages import Call


def test_a_providers_id_is_used_once_and_then_ours():
    ids = CallIds()
    given = [("c1", "p"), ("c2", "p"), ("c3", "c4"), ("c4", "")]
    chosen = [ids.assign(Call(id=ours, provider_id=theirs, name="read")) for ours, theirs in given]
    assert chosen[:3] == ["p", "c2", "c4"]
    assert chosen[3] not in chosen[:3]


def test_arguments_return_as_written_unless_they_are_broken():
    assert argument_text(Call(name="read", arguments='{ "id":7 }')) == '{ "id":7 }'
    assert argument_text(Call(name="read", arguments="{'id': 7}")) == '{"id":7}'
    assert argument_text(Call(name="read", arguments="{id")) == '{"unparsed_arguments":"{id"}'


def test_a_union_at_the_top_becomes_one_object():
    cat = {"properties": {"kind": {"const": "cat"}, "toys": {"type": "array"}}}
    schema = {
        "$defs": {"Cat": cat},
        "oneOf": [{"$ref": "#/$defs/Cat"}, {"properties": {"kind": {"const": "dog"}}}],
    }
    normal = parameters(schema)
    assert normal.keys() == {"$defs", "type", "properties"}
    assert normal["properties"] == {
        "kind": {"anyOf": [{"const": "cat"}, {"const": "dog"}]},
        "toys": {"type": "array", "items": {}},
    }
    assert "items" not in cat["properties"]["toys"]


def test_a_reference_at_the_top_is_followed():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    assert parameters({"$ref": "#/$defs/Node", "$defs": {"Node": node}}) == node | {"$defs": {"Node": node}}

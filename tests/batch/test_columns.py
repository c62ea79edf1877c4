"""A file's columns as the fields of an agent's input_schema."""

import json

import pytest
from pydantic import BaseModel, ConfigDict

from endstop import AgentConfig, ConfigError
from endstop.batch import read_items
from endstop.runs.starting.new_run import content_of


class Ticket(BaseModel):
    order_id: str
    count: int
    note: str | None
    urgent: bool = False


class Named(BaseModel):
    id: int
    input: str
    context: str = "none"


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    a: str


@pytest.fixture
def read(tmp_path):
    def read(name, content, schema=Ticket, **options):
        agent = AgentConfig(name="desk", model="ollama/unused", input_schema=schema)
        (path := tmp_path / name).write_text(content, encoding="utf-8")
        items = read_items(path, agent=agent, **options)
        return [(item.id, json.loads(content_of(agent, item.input).text), item.context) for item in items]

    return read


FIRST = {"order_id": "007", "count": 2, "note": None, "urgent": False}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "order_id,count,note,urgent\n007,2,,"),
        ("a.csv", "\ufeff Order ID ;COUNT;Note;urgent;;\r\n007 ; 2;;FALSE;;\r\n;;;;;\r\n"),
        ("a.csv", "Tickets, March\n\norderId\tcount\t\tnote\n007\t2"),
        ("a.txt", "order_id,count,note\n007,2,\norder_id,count,note"),
        ("a.jsonl", '{"Order ID": "007", "count": 2, "note": null}'),
        ("a.jsonl", json.dumps({"input": FIRST})),
        ("a.jsonl", json.dumps({"run_id": "batch-1", "id": "1", "input": FIRST, "ending": "cancelled", "usage": {}})),
    ],
)
def test_what_people_save_is_read_alike(read, name, content):
    assert read(name, content) == [("1", FIRST, {})]


def test_id_input_and_context_are_fields_only_if_the_schema_has_them(read):
    assert read("a.csv", 'ID,order_id,count,note,context\nt7,007,2,,"{""c"": 1}"') == [("t7", FIRST, {"c": 1})]
    fields = {"id": 7, "input": "Hi", "context": '{"c": 1}'}
    assert read("a.csv", 'ID,Input,context\n7,Hi,"{""c"": 1}"', Named) == [("7", fields, {})]


def test_other_columns_are_left_out_on_request_or_kept_if_the_schema_allows(read):
    table = ",order_id,count,note,Sent By\n0,007,2,,x"
    assert read("a.csv", table, ignore_columns=["column 1", "sent by"]) == [("1", FIRST, {})]
    assert read("a.csv", "a,B\nx,y", Open) == [("1", {"a": "x", "B": "y"}, {})]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "order_id,count,note\n1,2,\n1,two,", r"line 3: .*\ncount: Input should be a valid integer"),
        ("a.csv", "order_id,count,note\n,2,", r"line 2: .*\norder_id: Field required"),
        ("a.csv", "order_id;count;note;urgnet\n1;2;;", r"line 1: 'urgnet' is no field .* Is it 'urgent'\?"),
        ("a.csv", "order_id;count;note\n1.000;1.000;", "line 2: count: The point in 1.000 may group thousands"),
        ("a.csv", "x,y\n1,2", "line 1: 'x' is no field .* The fields are: order_id, count"),
        ("a.csv", ",order_id,count,note\n0,1,2,", "'column 1' is no field"),
        ("a.csv", "order_id,Order ID\n1,2", '"order_id" is there 2 times'),
        ("a.csv", "input,count\nHello,2", "'count' would be lost"),
        ("a.jsonl", json.dumps(FIRST) + '\n{"cuont": 1}', "line 2: 'cuont' is no field"),
        ("a.jsonl", json.dumps({"input": FIRST | {"id": 1}}), "line 1: 'id' is no field"),
    ],
)
def test_a_fault_is_named_with_its_line_and_field(read, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(name, content)

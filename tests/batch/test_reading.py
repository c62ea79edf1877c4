import csv

import pytest

from endstop import ConfigError
from endstop.batch import Item, read_items

EXPECTED = [Item(id="1", input="Refund it, please"), Item(id="2", input="Où est le café?")]
TABLE = 'id,input\n1,"Refund it, please"\n2,Où est le café?\n'
JSONL = '{"id": 1, "input": "Refund it, please"}\n{"id": "2", "input": "Où est le café?"}\n'
LINES = "Refund it, please\nOù est le café?\n"


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_items(path, **options)

    return read


@pytest.mark.parametrize(("name", "text"), [("a.csv", TABLE), ("a.jsonl", JSONL), ("a.txt", LINES)])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: text.rstrip(),
        lambda text: text + "\x1a",
    ],
)
def test_how_a_file_was_saved_changes_nothing(read, name, text, save):
    assert read(name, save(text)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.CSV", " ID ; Input \n1;Refund it, please\n2;Où est le café?"),
        ("a.csv", "sep=;\nid;input;;\n1;Refund it, please;;\n;;;\n2;Où est le café?;;"),
        ("a.csv", 'Tickets of "May,,\nExported today,,\n,,\n' + TABLE),
        ("a.csv", ',owner,input\n0,north, "Refund it, please"\n1,south,Où est le café?'),
        ("a.csv", 'id,input\n1,"Refund it, please"\n\ufeffid,input\n2,Où est le café?'),
        ("a.csv", "input\n" + LINES),
        ("a.csv", '"input"\n"Refund it, please"\nOù est le café?'),
        ("a.csv", 'id,input\n,"Refund it, please"\n,Où est le café?'),
        ("a.txt", "id\tinput\n1\tRefund it, please\n2\tOù est le café?"),
        ("a.txt", JSONL),
        ("a.jsonl", '"Refund it, please"\n"Où est le café?"'),
        (
            "a.json",
            '[\n {\n  "ID": 1.0, "Input": "Refund it, please"\n },\n {"id": 2, "input": "Où est le café?"}]',
        ),
    ],
)
def test_how_a_file_is_laid_out_changes_nothing(read, name, text):
    assert read(name, text) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,input\n1,"two\nlines"\n1,b', "line 4: The id '1' is also that of line 2"),
        ("a.csv", "id,input\n1,a\n,b", "line 3: There is no id"),
        ("a.csv", "id,input\n1,a\n2,", "line 3: The input is empty"),
        ("a.csv", "id,input\n1,Refund it, please", "line 2: There are more cells"),
        ("a.csv", 'id,input\n1,"open\n2,b', "line 2: A quoted cell"),
        ("a.csv", "\nid,prompt\n1,a", "line 2: No column is named \"input\" in 'id,prompt'"),
        ("a.csv", "input,Input\na,b", 'line 1: "input" is there 2 times'),
        ("a.csv", "input,context\na,some passage", 'line 2: "context" is trusted data'),
        ("a.csv", "id,input\n", "no inputs"),
        ("a.csv", TABLE.encode("cp1252"), "line 3: The byte 0xf9 isn't UTF-8"),
        ("a.csv", "input\na".encode("utf-16-le"), "line 1: There is a NUL byte"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x08\x00\xb7", "A workbook or an archive can't be read. Save the file as"),
        ("a.txt", f"\n```text\n{LINES}```\n", "is in a code fence"),
        ("a.rtf", r"{\rtf1\ansi Refund it}", "is rich text"),
        ("a.jsonl", '{"input": "a"}\n\n{"input": "b', "line 3: This isn't JSON"),
        ("a.jsonl", '{"prompt": "a"}', 'line 1: There is no "input". The keys are: prompt'),
        ("a.jsonl", '{"input": ["a"]}', "line 1: The input must be a string"),
        ("a.jsonl", '{"input": "a", "id": true}', "line 1: An id is text or a whole number"),
        ("a.jsonl", '"a"\n7', "line 2: Expected an object"),
        ("a.txt", "first\ninput\nthird", "line 2: This may be a header, or an input"),
        ("a.txt", "", "no inputs"),
        pytest.param("a.txt", "a\n" + "x" * 1_100_000, "line 2: The input takes", id="too long"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(read, name, content, message):
    with pytest.raises(ConfigError) as refusal:
        read(name, content)
    assert name in str(refusal.value) and message in str(refusal.value)


def test_options_settle_what_a_file_leaves_open(read):
    assert read("a.csv", TABLE.encode("cp1252"), encoding="cp1252") == EXPECTED
    assert read("a.csv", LINES, format="lines") == EXPECTED
    with pytest.raises(ConfigError, match="no encoding 'klingon'"):
        read("a.csv", TABLE, encoding="klingon")


def test_a_context_is_a_json_object_in_either_format(read):
    expected = [Item(id="1", input="a", context={"customer": "c7"})]
    assert read("a.csv", 'input,context\na,"{""customer"": ""c7""}"') == expected
    assert read("a.jsonl", '{"input": "a", "context": {"customer": "c7"}}') == expected


def test_a_cell_may_be_longer_than_the_csv_modules_limit(read):
    limit = csv.field_size_limit()
    assert len(read("a.csv", "input\n" + "x" * (limit + 1))[0].input) == limit + 1
    assert csv.field_size_limit() == limit


def test_only_a_newline_parts_plain_lines(read):
    assert [item.input for item in read("a.txt", "a\u2028b\x0cc\nd")] == ["a\u2028b\x0cc", "d"]


def test_a_missing_file_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match=r"Can't read .*gone\.csv"):
        read_items(tmp_path / "gone.csv")

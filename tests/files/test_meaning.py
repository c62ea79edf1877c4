"""A document says to the model what it says to a person, whatever its encoding and however its values are set out."""

import base64
import io

import openpyxl
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont

from endstop import ConfigError
from endstop.tools.binary import without_bytes
from endstop.tools.files import pieces
from tests.files.test_documents import read
from tests.support.samples import image, paragraph, word

ROWS = "id,name,total\n" + "".join(f"{number},widget,12.50\n" for number in range(400))
NAMES = {
    "cp932": ["山田太郎", "佐藤\n鈴木\n高橋", "東京都,株式会社サンプル,さとう"],
    "gb18030": ["张三", "北京市朝阳区,李四\n上海,王五"],
    "cp949": ["김철수", "서울특별시,이영희"],
    "big5": ["陳大文", "台北市中正區,林小明"],
    "cp1251": ["Иванов Пётр", "Москва"],
    "cp1252": [
        "Müller",
        "£5",
        "ação São João",
        "città è più",
        "———— ••••",
        "“été”",
        "Þórður Ægir",
        "°C ±2 µm ½",
        "«ça»",
    ],
}


@pytest.mark.parametrize("encoding", NAMES)
async def test_a_few_names_in_a_table_that_is_otherwise_ascii_keep_their_script(encoding):
    found = [(await read((ROWS + name).encode(encoding)))[0].removeprefix(ROWS) for name in NAMES[encoding]]
    assert found == NAMES[encoding]


@pytest.mark.parametrize("encoding", NAMES)
@pytest.mark.parametrize("before", [ROWS, ROWS * 10], ids=["early", "late"])
def test_a_workspaces_file_and_a_tools_bytes_are_read_the_same_way(encoding, before, tmp_path):
    text = before + NAMES[encoding][0]
    (path := tmp_path / "rows.csv").write_bytes(text.encode(encoding))
    assert [*pieces(path, 100)][-1].text == without_bytes(path.read_bytes()).removeprefix(before) == NAMES[encoding][0]


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("Grüße aus Köln ".encode() + b"\xff", "Grüße aus Köln \ufffd"),
        ("한글 문서입니다".encode()[:-1], "한글 문서입니\ufffd"),
        (b"\x1b[31mERROR\x1b[0m Disk full.", "ERROR Disk full."),
        (ROWS.encode() + bytes(512) + b"Restarted.", f"{ROWS}Restarted."),
    ],
    ids=["stray byte", "cut", "colours", "crash"],
)
async def test_a_few_odd_bytes_spoil_no_other_text(data, text):
    assert await read(data) == (text, {})


async def test_binary_data_with_few_zeros_is_still_no_text():
    with pytest.raises(ConfigError, match="or text"):
        await read(image(noise=True)[100:])


@pytest.mark.parametrize(
    ("named", "used", "text"),
    [
        ("gb2312", "gbk", "朱镕基"),
        ("Shift_JIS", "cp932", "髙橋 ①"),
        ("iso-2022-jp", "iso2022_jp_ext", "ｶﾀｶﾅ 請求"),
        ("ks_c_5601-1987", "cp949", "똠방각하"),
        ("windows-874", "cp874", "สวัสดี"),
        ("iso-8859-8-i", "iso8859-8", "שלום"),
        ("iso-8859-1", "cp1252", "5 €"),
    ],
)
async def test_an_email_is_read_in_the_encoding_that_its_program_means(named, used, text):
    encoded = base64.b64encode(text.encode(used)).decode()
    source = (
        f"Subject: =?{named}?B?{encoded}?=\nContent-Type: multipart/mixed; boundary=b\n\n"
        f"--b\nContent-Type: text/plain; charset={named}\nContent-Transfer-Encoding: base64\n\n{encoded}\n"
        f'--b\nContent-Disposition: attachment; filename="=?{named}?B?{encoded}?="\n\nRows.\n--b--\n'
    )
    assert (await read(source.encode(), "a.eml"))[0].startswith(f"Subject: {text}\n\n{text}\n\n[attachment: {text}]")


def math(kind, settings="", **parts):
    inner = "".join(f"<m:{name}>{each if '<m:' in each else term(each)}</m:{name}>" for name, each in parts.items())
    return f"<m:{kind}><m:{kind}Pr>{settings}</m:{kind}Pr>{inner}</m:{kind}>"


def term(text):
    return f"<m:r><m:t>{text}</m:t></m:r>"


async def test_words_equations_keep_their_structure():
    equations = {
        "3(1/2)": term("3") + math("f", num="1", den="2"),
        "10^3 <x_(i+1)": math("sSup", e="10", sup="3") + term("&lt;") + math("sSub", e="x", sub="i+1"),
        "((a+b)/(√(2)))": math("f", num="a+b", den=math("rad", deg="", e="2")),
        "∑_(i=1)^n i": math("nary", '<m:chr m:val="∑"/>', sub="i=1", sup="n", e="i"),
        "2(a+b)": term("2") + math("d", e="a+b"),
    }
    space = 'xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"'
    text, _ = await read(word("".join(f"<w:p><m:oMath {space}>{each}</m:oMath></w:p>" for each in equations.values())))
    assert [line.strip() for line in text.split("\n\n")] == list(equations)


async def test_words_symbols_are_not_taken_for_letters():
    def symbol(font, number):
        return f'<w:r><w:sym w:font="{font}" w:char="{number}"/></w:r>'

    micro = '<w:r><w:rPr><w:rFonts w:ascii="Symbol" w:hAnsi="Symbol"/><w:b w:val="0"/></w:rPr><w:t>m</w:t></w:r>'
    dose = f"{symbol('Symbol', 'F0B3')}<w:r><w:t>5</w:t></w:r>{symbol('Symbol', 'F06D')}<w:r><w:t>g/</w:t></w:r>{micro}"
    boxes = symbol("Wingdings", "F0FE") + symbol("Wingdings", "F0A8") + symbol("Wingdings", "F021")
    text, _ = await read(word(f"<w:p>{dose}</w:p><w:p>{boxes}</w:p>{paragraph('5 mg')}"))
    assert text.split("\n\n") == ["≥5μg/μ", "☑☐[symbol]", "5 mg"]


def raised_in_word():
    runs = {"10": "", "6": '<w:vertAlign w:val="superscript"/>', " at ": "", "$9": "<w:strike/>", "$7": ""}
    runs = (f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>' for text, style in runs.items())
    return word(f"<w:p>{''.join(runs)}</w:p>")


def raised_in_excel():
    book, raised, struck = openpyxl.Workbook(), InlineFont(vertAlign="superscript"), InlineFont(strike=True)
    book.active["A1"] = CellRichText("10", TextBlock(raised, "6"), " at ", TextBlock(struck, "$9"), "$7")
    book.save(saved := io.BytesIO())
    return saved.getvalue()


@pytest.mark.parametrize(
    "make",
    [
        raised_in_word,
        raised_in_excel,
        lambda: b"<html>10<sup>6</sup> at <strike>$9</strike>$7",
        lambda: (
            b'<html>10<span style="vertical-align:super">6</span> at <a style="text-decoration: line-through">$9</a>$7'
        ),
        lambda: rb"{\rtf1{\stylesheet{\cs1\super note;}}10{\super 6} at \strike $9\strike0 {\deleted $8\'80}$7}",
    ],
    ids=["Word", "Excel", "HTML", "CSS", "RTF"],
)
async def test_what_is_raised_or_struck_out_is_marked(make):
    assert (await read(make()))[0].splitlines()[-1].removeprefix("1,") == "10<sup>6</sup> at ~~$9~~$7"


async def test_a_web_pages_cells_stay_in_their_columns():
    rows = "<tr><th>Region<th>Item<th>Units<tr><td rowspan=2>EU<td>A|B<td>12<tr><td>Hub<td>7<tr><td colspan=2>All<td>19"
    assert (await read(f"<html><table>{rows}</table>".encode()))[0].splitlines()[2:] == [
        r"| EU | A\|B | 12 |",
        "|  | Hub | 7 |",
        "| All | | 19 |",
    ]


async def test_a_form_shows_what_was_filled_in():
    page = (
        "<html><input type=checkbox checked> Yes <input type=radio> No <input value=Zoe><input type=hidden value=token>"
        "<select><option>Red<option selected>Blue</select>"
    )
    assert (await read(page.encode()))[0].split() == ["☒", "Yes", "☐", "No", "Zoe", "☐", "Red", "☒", "Blue"]
    assert (await read(b"<html><input value=1><input value=2>"))[0].split() == ["1", "2"]
    box = "<w:ffData><w:checkBox><w:checked/></w:checkBox></w:ffData>"
    field = f'<w:fldChar w:fldCharType="begin">{box}</w:fldChar></w:r><w:r><w:fldChar w:fldCharType="end"/>'
    assert (await read(word(f"<w:p><w:r>{field}</w:r></w:p>")))[0] == "☒"

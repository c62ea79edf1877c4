"""The console's Markdown, in a browser, under the page's own content policy."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.console.looking import HOSTILE

CONVERSATIONS = Path(__file__).parents[3] / "shared" / "real-conversations" / "airline.jsonl"
DRAW = """async all => {
    const { markdown } = await import("./console/markdown.js");
    const place = Object.assign(document.createElement("div"), { id: "drawn" });
    place.append(...all.map(([text, citations]) => markdown(text, citations)));
    document.body.replaceChildren(place);
}"""


@pytest.fixture
def draw(site, page):
    """`draw(*texts)` shows each text, or each pair of a text and its citations, and returns their elements."""
    page.route("**/main.js", lambda route: route.fulfill(content_type="text/javascript", body=""))
    page.goto(site.url)

    def draw(*texts):
        page.evaluate(DRAW, [[each, []] if isinstance(each, str) else each for each in texts])
        return page.locator("#drawn > *")

    return draw


def test_markdown_is_formatted_and_nothing_in_it_runs_or_loads(site, page, draw):
    drawn = draw("## Fares\n\n| class | price |\n|---|--:|\n| **basic**<br>no bag | $1 |\n\n3. c\n\n```py\na < b\n```")
    assert drawn.get_by_role("heading", level=4).inner_text() == "Fares"
    assert drawn.locator("td").all_inner_texts() == ["basic\nno bag", "$1"]
    assert drawn.locator("td").last.evaluate("cell => getComputedStyle(cell).textAlign") == "right"
    assert (drawn.locator("ol").get_attribute("start"), drawn.locator("pre").inner_text()) == ("3", "a < b\n")

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    markup = [
        HOSTILE,
        "<style>*{color:red}</style>",
        "a <code><b onclick=x>b",
        "List<int> <!-- c -->",
        "<div>\nx</div>",
    ]
    assert draw(*markup).all_inner_texts() == markup
    addresses = [
        "javascript:alert(1)",
        "JaVa&#83;cript:alert(1)",
        "data:text/html,x",
        "#token=x",
        "v1/me",
        "//localhost",
    ]
    drawn = draw(*(f"[words]({each})" for each in addresses))
    assert (set(drawn.all_inner_texts()), drawn.locator("a").count()) == ({"words"}, 0)
    drawn = draw(f"![a <b> chart]({site.url}chart.png)", f"[bank.example]({site.url})", "- [x] done", ">" * 20_000)
    assert drawn.all_inner_texts()[:3] == ["Picture: a <b> chart", "bank.example (127.0.0.1)", "☑ done"]
    links = drawn.locator("a").evaluate_all("all => all.map(link => [link.href, link.target, link.rel])")
    assert links == [[site.url + path, "_blank", "noopener noreferrer"] for path in ("chart.png", "")]
    assert (drawn.locator("img").count(), requests) == (0, [])
    crowded = "_a*" * 30_000  # To look for emphasis in this would hold up the page for minutes.
    drawn = draw(f"{crowded}\n\n**Bold** ~~old~~")
    assert (drawn.locator("p").all_inner_texts(), drawn.locator("strong, del").count()) == ([crowded, "Bold old"], 2)


def test_a_citation_stands_after_its_claim_and_changes_nothing_else(draw):
    text = "😀😀 **It is so.** And 𝒳 too.\n\n| a |\n|---|\n| cell |\n\n```\ncode\n```\n\nEnd."  # noqa: RUF001

    def citing(claim, page, **more):
        start = text.index(claim)
        url = page and f"https://{page}.example/"
        return {"url": url, "title": HOSTILE, "quote": "", "start": start, "end": start + len(claim)} | more

    claims = [citing("**It is so.**", "a", quote="<b>So</b>"), citing("too", "b"), citing("| cell |\n", "a")]
    drawn = draw((text, [*claims, citing("code\n```", "", title="notes.pdf")]))
    assert drawn.locator("p").all_inner_texts() == ["😀😀 It is so.1 And 𝒳 too2.", "End."]  # noqa: RUF001
    assert [drawn.locator(name).inner_text() for name in ("strong", "td", "pre")] == ["It is so.", "cell1", "code\n"]
    assert drawn.locator("sup a").nth(1).get_attribute("href") == "https://b.example/"
    listed = drawn.get_by_label("Sources").locator("li").all_text_contents()
    assert listed == [f"{HOSTILE} a.example<b>So</b>", f"{HOSTILE} b.example", "notes.pdf"]


def test_real_replies_keep_every_word_and_show_no_markdown_raw(draw):
    if not CONVERSATIONS.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{CONVERSATIONS} isn't there.")
    messages = [each for line in CONVERSATIONS.read_text().splitlines() for each in json.loads(line)["messages"]]
    replies = [each["content"] for each in messages if each["role"] == "assistant" and each["content"]]
    shown = draw(*replies).all_inner_texts()
    raw = re.compile(r"\*\*|^ *(#+|-) |\|-", re.MULTILINE)
    assert sum(bool(raw.search(reply)) for reply in replies) > len(replies) / 4
    assert [text for text in shown if raw.search(text)] == []
    for reply, text in zip(replies, shown, strict=True):
        # A list's numbers are drawn by the browser, and are no part of its text.
        assert re.findall(r"\w+", text) == re.findall(r"\w+", re.sub(r"(?m)^ *\d+\. ", "", reply))

"""What the loopback provider is scripted to find and to say."""

from endstop import AgentConfig
from endstop.tools import WebSearch
from tests.support.provider import MODELS, Search, say

CLAUDE, GPT = MODELS["messages"], MODELS["responses"]
TIDES = ("https://tides.example/oslo", "Tides at Oslo")
FERRY = ("https://ferry.example/times?day=1&line=2", "Ferry times")
SEARCH = Search("INSIDE tides in Oslo", (TIDES, FERRY))
# The emoji is one code point, two units of UTF-16 and four bytes, so a place that is counted wrongly shows.
TEXT = " 🌊 I looked. High tide is at six. So go early: the ferry leaves at five.\n"
CITES = (("High tide is at six.", TIDES), ("the ferry leaves at five", FERRY))
ANSWER = say(TEXT, searches=(SEARCH,), cites=CITES, input_tokens=1_000, output_tokens=100)
PLACED = [(passage, *page) for passage, page in CITES]


def guide(model=CLAUDE, *tools, **options):
    return AgentConfig(name="guide", model=model, tools=[WebSearch(max_uses=3), *tools], **options)


def placed(text, citations):
    """Each citation as its passage, address and title. It may be a record or JSON."""
    return [(text[each["start"] : each["end"]], each["url"], each["title"]) for each in map(dict, citations)]

"""Which tools best fit a query, by the words of their names, descriptions and parameters.

SQLite's full-text index does the stemming and the scoring. Each field has an index of its own, since within one index a
long description would lessen a match in the name.
"""

import math
import re
import sqlite3
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any

from endstop.records.models import ToolSchema

# Any character but white space and ASCII's punctuation. The index splits words further.
WORD = re.compile(r"[^\s\x00-/:-@\[-`{-\x7f]+")
HUMP = re.compile(r"(?<=[a-z\d])(?=[A-Z][a-z])|(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
INITIALS = re.compile(r"\b[A-Z]{2}s?\b")
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, in which a space doesn't end each word.
UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]{2,}")
TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* Co M*'"
SEARCH = "SELECT rowid, -bm25(tools) FROM tools WHERE tools MATCH ? AND rowid < ?"

FILLERS = (
    "a about am an and any are as at be by can did do does for from has have how i if in into is it its me my of on or "
    "our s so some that the their them there these this to tool tools was we what when where whether which who with you"
)
# The stemmer knows only English. In other languages, words that begin with so many of the same letters count as akin.
STEM = 5
# A word of this length may be short for a longer one, as "repo" is.
SHORTEST_STEM = 4
# What a word counts for where it isn't the query's own, but only akin to it.
AKIN = 0.4
# Tools' authors and models choose freely among these.
SYNONYMS = (
    "create add new make",
    "get read fetch retrieve show view load see",
    "list show browse",
    "update edit change modify patch set",
    "delete remove erase forget",
    "search find lookup look query locate",
    "send post",
    "write save store",
    "run execute",
    "directory folder",
    "image picture photo",
)
# A tool that scores less than this share of the best is no answer, and would only cost tokens.
WEAKEST = 0.3
# Each chosen tool that has a word lessens what the word counts for, so that the few hits cover the whole query.
ANSWERED = 0.8


def words(text: str) -> list[str]:
    """Names in snake case and in camel case fall apart, and text without spaces becomes pairs of characters."""
    text = HUMP.sub(" ", unicodedata.normalize("NFKC", text)) + "".join(f" {each}" for each in _humped(text))
    return WORD.findall(UNSPACED.sub(_pairs, text).casefold())


def ranked(tools: Sequence[ToolSchema], query: str, most: int) -> list[int]:
    """The indices of at most so many tools that fit, best first."""
    scores = _scores_by_word(tools, query)
    weights = dict.fromkeys(scores, 1.0)

    def total(index: int) -> float:
        return sum(weight * scores[word].get(index, 0) for word, weight in weights.items())

    totals = {index: total(index) for index in range(len(tools))}
    least = WEAKEST * max(totals.values(), default=0)
    left, chosen = [index for index in totals if totals[index] > least], list[int]()
    while left and len(chosen) < most:
        chosen.append(best := max(left, key=total))
        left.remove(best)
        weights = {word: weight * (ANSWERED if best in scores[word] else 1) for word, weight in weights.items()}
    return chosen


def commonest_words(names: Sequence[str]) -> list[str]:
    counts = Counter(word for name in names for word in dict.fromkeys(words(name)))
    verbs = " ".join(SYNONYMS).split()
    return sorted((word for word in counts if word not in FILLERS.split()), key=lambda w: (w in verbs, -counts[w]))


def _humped(text: str) -> list[str]:
    """A word such as "GitHub" is wanted whole too, since others write it "github"."""
    return [word for word in WORD.findall(text) if HUMP.search(word)]


def _pairs(run: re.Match[str]) -> str:
    return f" {' '.join(run[0][at : at + 2] for at in range(len(run[0]) - 1))} "


def _scores_by_word(tools: Sequence[ToolSchema], query: str) -> dict[str, dict[int, float]]:
    """The square root puts a tool that has several of the query's words above one that has a single word everywhere."""
    fields = (
        (1.0, [tool.name for tool in tools]),
        (0.6, [tool.description for tool in tools]),
        (0.25, [" ".join(_texts(tool.parameters)) for tool in tools]),
    )
    asked = list(dict.fromkeys(words(query)))
    meaningful = [word for word in asked if word not in FILLERS.split()] or asked
    spelt_out = _spelt_out(tools, query)
    sums = {word: defaultdict[int, float](float) for word in meaningful}
    for field_weight, texts in fields:
        with closing(_index_of(texts)) as database:
            for word in meaningful:
                for term, weight in _terms(word, spelt_out.get(word, ())):
                    for index, score in database.execute(SEARCH, (term, len(texts))):
                        sums[word][index] += field_weight * weight * score
    return {word: {index: math.sqrt(score) for index, score in own.items()} for word, own in sums.items()}


def _spelt_out(tools: Sequence[ToolSchema], query: str) -> dict[str, list[str]]:
    """What the query's initials may stand for in the tools' names, as "PRs" does for "pull request"."""
    if not (initials := INITIALS.findall(query)):
        return {}
    pairs = sorted({pair for tool in tools for pair in pairwise(words(tool.name))})
    return {
        word: [f"{first} {second}" for first, second in pairs if word.startswith(first[0] + second[0])]
        for word in map(str.casefold, initials)
    }


def _terms(word: str, phrases: Sequence[str]) -> list[tuple[str, float]]:
    """What to look for, in the index's syntax, and what each match counts for. No word can hold a quotation mark."""
    others = [other for group in map(str.split, SYNONYMS) if word in group for other in group if other != word]
    akin = [f'"{other}"' for other in (*others, *phrases)]
    akin += [f'"{word[:STEM]}"*'] if len(word) >= SHORTEST_STEM else []
    return [(f'"{word}"', 1.0), *([(f'({" OR ".join(akin)}) NOT "{word}"', AKIN)] if akin else [])]


def _index_of(texts: Sequence[str]) -> sqlite3.Connection:
    database = sqlite3.connect(":memory:")
    database.execute(f'CREATE VIRTUAL TABLE tools USING fts5(text, tokenize="{TOKENIZER}")')
    rows = ((index, " ".join(words(text))) for index, text in enumerate(texts))
    database.executemany("INSERT INTO tools(rowid, text) VALUES (?, ?)", rows)
    # The index takes a word that half its rows have to be worth nothing, and among few tools that is any word.
    database.executemany("INSERT INTO tools(text) VALUES (?)", [("none " * 4,)] * (len(texts) + 2))
    return database


def _texts(schema: Any) -> Iterator[str]:
    """The names, descriptions and choices of a tool's parameters. Shared definitions say little of any one tool."""
    if isinstance(schema, list):
        for branch in schema:
            yield from _texts(branch)
    elif isinstance(schema, dict):
        choices, fields = schema.get("enum"), schema.get("properties")
        said = (schema.get("description"), *(choices if isinstance(choices, list) else ()))
        yield from (each for each in said if isinstance(each, str))
        if isinstance(fields, dict):
            yield from fields
            yield from _texts(list(fields.values()))
        yield from _texts([schema.get(key) for key in ("items", "anyOf", "oneOf")])

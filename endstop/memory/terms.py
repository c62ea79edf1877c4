"""The words by which a text is found. They hold only letters, marks and digits, so none is query syntax."""

import itertools
import re
import unicodedata

LONGEST_TEXT = 20_000
LONGEST_TERM = 64

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, where spaces don't separate the words.
UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af]+)"
)

# Without this, any two English texts would be related.
COMMON = re.compile(
    "a|about|an|and|are|as|at|be|but|by|can|did|do|does|for|from|had|has|have|how|i|if|in|is|it|me|my|of|on|"
    "or|our|please|s|so|t|that|the|this|to|was|we|were|what|when|where|which|who|why|will|with|you|your"
)


def terms(text: str) -> list[str]:
    """The words at both ends of `text`. An unspaced script gives each pair of neighbouring characters."""
    if len(text) > LONGEST_TEXT:
        text = f"{text[: LONGEST_TEXT // 2]} {text[-LONGEST_TEXT // 2 :]}"
    text = UNSPACED.sub(r" \1 ", unicodedata.normalize("NFKC", text).casefold())
    found: list[str] = []
    for word in "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text).split():
        if len(word) > 1 and UNSPACED.match(word):
            found += map("".join, itertools.pairwise(word))
        elif not COMMON.fullmatch(word):
            found.append(word[:LONGEST_TERM])
    return found

"""RTF as text. The library knows no formatting, so it would read 10⁶ as 106, and a deleted sentence as if it stood."""

import re

from endstop.files.decoding.allowance import Allowance

# A control word with its number, a brace, or a stretch of text.
TOKEN = re.compile(r"((?:[^\\{}]|\\'\w\w|\\u-?\d+ ?|\\[\\{}~_-])++)|\\([a-z]+)(-?\d+)? ?|\\.|([{}])", re.DOTALL)
MARKS = {"super": ("<sup>", "</sup>"), "sub": ("<sub>", "</sub>"), "strike": ("~~", "~~"), "striked": ("~~", "~~")}
# The words for text that was deleted with changes tracked, and for hidden text.
UNSEEN = frozenset({"deleted", "v"})
FORMATS = UNSEEN | MARKS.keys()
RESETS = {"plain": FORMATS, "nosupersub": frozenset({"super", "sub"})}


def read(data: bytes, allowance: Allowance) -> str:
    with allowance.importing():
        from striprtf.striprtf import rtf_to_text

    text: str = rtf_to_text(_marked(data.decode("cp1252", "replace")), errors="replace")  # type: ignore[no-untyped-call,unused-ignore]
    # Rich text writes an emoji as the two halves that UTF-16 has for it.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _marked(source: str) -> str:
    # The formats that hold in each group that is open.
    groups: list[frozenset[str]] = [frozenset()]

    def rewritten(token: re.Match[str]) -> str:
        text, word, number, brace = token.groups()
        if brace == "{":
            groups.append(groups[-1])
        elif brace and len(groups) > 1:
            groups.pop()
        elif word in RESETS:
            groups[-1] -= RESETS[word]
        elif word in FORMATS:
            groups[-1] = groups[-1] - {word} if number == "0" else groups[-1] | {word}
        elif text and groups[-1] & UNSEEN:
            return ""
        elif text and text.strip():
            marks = [MARKS[each] for each in sorted(groups[-1])]
            return "".join([*(start for start, _ in marks), text, *(end for _, end in reversed(marks))])
        return token[0]

    return TOKEN.sub(rewritten, source)

"""A function's docstring, parted into a note for each parameter and a description that has all the rest."""

import re
from collections.abc import Collection

import docstring_parser

HEADING = re.compile(r"(Args|Arguments|Params|Parameters|Keyword Args|Keyword Arguments|Other Parameters):?")
RULE = re.compile(r"-{3,}")


def part(docstring: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """The parser drops what it doesn't know, so the description is the text itself, less the notes."""
    parsed = [each for each in docstring_parser.parse(docstring).params if each.arg_name in parameters]
    notes = {each.arg_name: each.description for each in parsed if each.description}
    lines = docstring.splitlines()
    for name, note in notes.items():
        lines = _without_note(lines, name, [line.strip() for line in note.splitlines()])
    if notes:
        typed = re.compile(rf"[:@]type ({'|'.join(map(re.escape, notes))}):")
        lines = _without_empty_headings([line for line in lines if not typed.match(line.strip())])
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip(), notes


def _without_note(lines: list[str], name: str, note: list[str]) -> list[str]:
    begins = re.compile(rf"([:@]\w+ (.* )?)?{re.escape(name)}( ?[(:].*)?")
    for start, line in enumerate(lines):
        if not begins.fullmatch(line.strip()):
            continue
        # The note begins on the parameter's own line, or on the next.
        for first in (start, start + 1):
            found = [each.strip() for each in lines[first : first + len(note)]]
            if found and found[0].endswith(note[0]) and found[1:] == note[1:]:
                return lines[:start] + lines[first + len(note) :]
    return lines


def _without_empty_headings(lines: list[str]) -> list[str]:
    for start, line in enumerate(lines):
        if HEADING.fullmatch(line.strip()):
            is_ruled = bool(lines[start + 1 :] and RULE.fullmatch(lines[start + 1].strip()))
            rest = lines[start + 1 + is_ruled :]
            if not rest or not rest[0].strip() or not (is_ruled or rest[0].startswith((" ", "\t"))):
                return lines[:start] + _without_empty_headings(rest)
    return lines

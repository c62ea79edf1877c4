"""`find_tools`: how a model gets the deferred tools that it needs."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from endstop.records.data import size
from endstop.records.models import ToolSchema
from endstop.records.spec import ToolSpec
from endstop.tools import ranking
from endstop.tools.base import ToolError
from endstop.tools.function import tool

MOST_HITS = 5
MOST_BY_NAME = 10
LONGEST_QUERY = 1_000
# The list of what can be found may take this share of what deferring saves, within these bounds in bytes.
HINT_SHARE = 0.05
HINT_BOUNDS = (600, 4_000)
NOTHING = "No tool fits. Try other words, or a name from this tool's description."


class Search(NamedTuple):
    """What the handler gives. The search is made among the tools that the run has recorded, which no handler knows."""

    query: str


@tool(read_only=True)
def find_tools(query: str) -> Search:
    """Load more tools. You have more than are shown, so search before you decide that something can't be done.
    It gives the best few, and doesn't show again those that you have.

    Args:
        query: A few words on what the tool should do, or the names of tools.
    """
    if not query.strip():
        raise ToolError("Say what the tool should do, or give its name.")
    return Search(query[:LONGEST_QUERY])


def described(groups: Mapping[str, Sequence[ToolSchema]]) -> str:
    """The description of `find_tools`. `groups` has the deferred tools of each server, and the others under ""."""
    least, most = HINT_BOUNDS
    room = min(max(int(size(list(groups.values())) * HINT_SHARE), least), most)
    names = {server: [each.name.removeprefix(f"{server}__") for each in tools] for server, tools in groups.items()}
    lines = {}
    # Those with the fewest go first, and leave what they don't need to the others.
    for done, server in enumerate(sorted(names, key=lambda server: size(names[server]))):
        lines[server] = _hint(server, names[server], room // (len(names) - done))
        room -= size(lines[server])
    return "\n".join([find_tools.schema.description, "These can be found:", *(lines[server] for server in names)])


def _hint(server: str, names: Sequence[str], room: int) -> str:
    start = f"- {server}: " if server else "- "
    if size(whole := start + ", ".join(names)) <= room:
        return whole
    line = f"{start}{len(names)} tools, for"
    for at, word in enumerate(ranking.commonest_words(names)):
        if at and size(f"{line} {word}") > room:
            break
        line += f" {word}"
    return line


def hits(tools: Sequence[ToolSpec], query: str) -> list[ToolSpec]:
    """The tools that the query names, and then those that best fit it. A list of names gets only those.

    A name such as "search" is an ordinary word too. In a sentence it is only ranked, and in a list it brings its tool
    and is then ranked as well.
    """
    terms = re.findall(r"[\w-]+", query)
    named = {term: [each for each in tools if _is_named(each, term)] for term in terms}
    is_list = bool(terms) and all(named.values())
    plain = {term for term in terms if len(ranking.words(term)) < 2}
    meant = {each.name: each for term in named if is_list or term not in plain for each in named[term]}
    first = list(meant.values())[:MOST_BY_NAME]
    if is_list and not plain:
        return first
    others = [tools[index] for index in ranking.ranked(tools, query, MOST_HITS) if tools[index] not in first]
    return [*first, *others][: max(len(first), MOST_HITS)]


def _is_named(candidate: ToolSpec, term: str) -> bool:
    """With its server's name or without."""
    names = (each for name in (candidate.name, *candidate.aliases) for each in (name, name.partition("__")[2]))
    return term.casefold() in map(str.casefold, names)


def answer(tools: Sequence[ToolSpec], query: str, room: int) -> tuple[str, tuple[str, ...]]:
    """The result's text, and the names of the tools that it brings. Their definitions take at most `room` bytes,
    but the best one always comes.
    """
    found: list[str] = []
    left_out: list[str] = []
    for each in hits(tools, query):
        room -= each.size
        (left_out if found and room < 0 else found).append(each.name)
    text = f"Found: {', '.join(found)}." if found else NOTHING
    if left_out:
        text += f" There was no room for these, which you can ask for by name: {', '.join(left_out)}."
    return text, tuple(found)

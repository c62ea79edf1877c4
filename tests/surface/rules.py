"""Which differences between two surfaces break a program that was written against the older one."""

import re
from typing import NamedTuple

# Lists that may gain items. Any fact that has no rule of its own must stay as it was, if the release had it.
MAY_GROW = {"bases", "reads", "values"}


class Break(NamedTuple):
    """`fact` is "exists" for a name that is gone."""

    name: str
    fact: str
    was: object
    now: object


def breaks(release, today):
    found = [Break(name, "exists", True, False) for name in release if name not in today]
    for name, facts in today.items():
        if name in release:
            old = release[name]
            changed = [fact for fact in sorted(old | facts) if not _is_kept(fact, old, facts)]
            found += [Break(name, fact, old.get(fact), facts.get(fact)) for fact in changed]
        elif facts.get("required") and _owner(name) in release:
            found.append(Break(name, "required", None, True))
    return found


def _is_kept(fact, old, new):
    if fact == "required":
        return fact in old or fact not in new
    if fact == "min":
        return new.get(fact, float("-inf")) <= old.get(fact, float("-inf"))
    if fact == "max":
        return new.get(fact, float("inf")) >= old.get(fact, float("inf"))
    if fact not in old:
        return True
    if fact in MAY_GROW:
        return set(old[fact]) <= set(new.get(fact, ()))
    return fact in new and new[fact] == old[fact]


def _owner(name):
    """The function of a parameter, the class of a member, the object of a field, or the command of a flag."""
    return re.sub(r"(\([^(]*\)|[. ][^. (]+)$", "", name)

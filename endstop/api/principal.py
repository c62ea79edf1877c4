"""`Principal`: who a request is from, and what they may do."""

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

from endstop.exceptions import ConfigError
from endstop.records.data import digest
from endstop.records.labels import check_labels

Right = Literal["read", "inspect", "start", "control", "decide", "delete"]
RIGHTS: tuple[Right, ...] = get_args(Right)
CUSTOMERS_RIGHTS: tuple[Right, ...] = ("read", "start")
LONGEST_NAME = 200


@dataclass(frozen=True)
class Principal:
    """A caller of the HTTP API. One that is given `agents`, `labels` or a `context` is confined.

    Args:
        name: Recorded as the decider of what it approves, denies or answers.
        may: Any of "read", "inspect", "start", "control", "decide" and "delete". By default all, or "read" and "start"
            if it is confined. A confined one sees only the outside of a run unless it may "inspect".
        agents: The only agents that it may start, and whose runs it sees, with their sub-agents.
        labels: It sees only the runs that have all of these, and what it starts gets them.
        context: The trusted context of what it starts.

    Raises:
        ConfigError: An argument is malformed.
    """

    name: str
    _: KW_ONLY
    may: Collection[Right] | None = None
    agents: Collection[str] | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    context: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.isprintable() and 0 < len(self.name) <= LONGEST_NAME):
            raise ConfigError(f"A principal's name is 1 to {LONGEST_NAME} printable characters, not {self.name!r:.80}.")
        for what in ("may", "agents"):
            if (names := getattr(self, what)) is not None:
                object.__setattr__(self, what, _names(names, what))
        if unknown := sorted(set(self.may or ()) - set(RIGHTS)):
            raise ConfigError(f"There is no right {unknown[0]!r}. There are: {', '.join(RIGHTS)}.")
        if self.labels is None:  # A look-up that found nothing must not mean every tenant.
            raise ConfigError("A principal's labels are a dict, not None.")
        if not isinstance(self.context, Mapping | None):
            raise ConfigError(f"A principal's context is a dict of JSON data, not {type(self.context).__name__}.")
        object.__setattr__(self, "labels", check_labels(self.labels))

    @property
    def is_confined(self) -> bool:
        """Whether it has `agents`, `labels` or a `context`."""
        return self.agents is not None or bool(self.labels) or self.context is not None


def rights_of(principal: Principal) -> tuple[Right, ...]:
    if principal.may is None:
        return CUSTOMERS_RIGHTS if principal.is_confined else RIGHTS
    given = principal.may if principal.is_confined else {*principal.may, "inspect"}
    return tuple(right for right in RIGHTS if right in given)


def identity_of(principal: Principal) -> str:
    """Two tenants may each have a "sam". The context is left out, since it may hold what changes with each request."""
    agents = None if principal.agents is None else sorted(principal.agents)
    return digest(
        [principal.name, rights_of(principal), agents, sorted(principal.labels.items()), principal.is_confined]
    )


def _names(given: object, what: str) -> frozenset[str]:
    if isinstance(given, str) or not isinstance(given, Collection) or not all(isinstance(n, str) for n in given):
        raise ConfigError(f"A principal's `{what}` is a list of names, not {given!r:.80}.")
    return frozenset(given)

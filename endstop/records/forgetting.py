"""What a deletion asks of a worker, whose code alone reaches an agent's memory and feedback."""

from typing import Any

from endstop.records.data import Data


class Forget(Data):
    """`runs` has the context and the `uid` of each. `key` finds the agent, and its handoffs too if `with_team`."""

    key: str
    with_team: bool = False
    runs: tuple[tuple[dict[str, Any], str], ...] = ()


class Forgotten(Data):
    """How many episodes went, and a sentence on each store that may still have some."""

    count: int = 0
    remains: tuple[str, ...] = ()

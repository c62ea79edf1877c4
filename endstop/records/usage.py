"""What a run has spent."""

from endstop.records.data import Data, added


class Usage(Data):
    """Counts that mean the same for every provider.

    `input_tokens` includes both cache counts, and `output_tokens` includes thinking. `cost_usd` sums the
    calls whose price is known, and is None while there is none; `unpriced_calls` counts the others. `estimated_calls`
    counts the calls whose tokens the provider never told in full: they were cut short or lost, or it doesn't count.
    `web_searches` counts those that a provider ran. A call in which it ran a tool of unknown price is unpriced too,
    though `cost_usd` has the rest of its cost.
    """

    llm_calls: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: float | None = None
    unpriced_calls: int = 0
    estimated_calls: int = added(0)
    web_searches: int = added(0)

    @property
    def total_tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        """Return the sum of each count. `cost_usd` is None only if it is None in both."""
        costs = [usage.cost_usd for usage in (self, other) if usage.cost_usd is not None]
        return Usage(
            llm_calls=self.llm_calls + other.llm_calls,
            tool_calls=self.tool_calls + other.tool_calls,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cache_read_tokens=self.cache_read_tokens + other.cache_read_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            cost_usd=sum(costs) if costs else None,
            unpriced_calls=self.unpriced_calls + other.unpriced_calls,
            estimated_calls=self.estimated_calls + other.estimated_calls,
            web_searches=self.web_searches + other.web_searches,
        )


class SoFar(Data):
    """When a step sent each of its requests to a provider, and what the last of them has used so far."""

    sent: tuple[float, ...]
    usage: Usage


def without(whole: Usage, part: Usage) -> Usage:
    """What is left of a sum when one of its parts is taken out."""
    counts = {name: value - getattr(part, name) for name, value in whole if name != "cost_usd"}
    return Usage(**counts, cost_usd=whole.cost_usd and max(0, whole.cost_usd - (part.cost_usd or 0)))

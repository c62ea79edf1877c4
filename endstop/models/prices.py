"""What a call cost and how much a model can read, from the catalogue that `genai-prices` bundles."""

from functools import lru_cache
from typing import TYPE_CHECKING

from endstop.models.endpoints import Endpoint
from endstop.models.routing import routes, split
from endstop.records.models import DISPATCH, Price
from endstop.records.usage import Usage

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

# Whose list price a prefix pays. Any other prefix pays only if its address is that of a known seller.
SELLERS = {"anthropic": "anthropic", "openai": "openai", "gemini": "google", "openrouter": "openrouter"}


def context_window(model: str) -> int | None:
    """How many tokens `model` can read, if the catalogue knows."""
    entry = listing(model)
    return entry.model.context_window if entry else None


def priced(model: str, usage: Usage, price: Price | None) -> Usage:
    """One call's `usage` with its cost, or marked as unpriced. `price` overrides the catalogue."""
    if not usage.total_tokens:
        return usage
    cost = own_cost(usage, price) if price else list_cost(model, usage)
    return usage.model_copy(update={"cost_usd": cost, "unpriced_calls": int(cost is None)})


def own_cost(usage: Usage, price: Price) -> float:
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    return (
        max(usage.input_tokens - read - written, 0) * price.input
        + read * (price.input if price.cache_read is None else price.cache_read)
        + written * (price.input if price.cache_write is None else price.cache_write)
        + usage.output_tokens * price.output
    ) / 1_000_000


def list_cost(model: str, usage: Usage) -> float | None:
    if (entry := listing(model)) is None:
        return None
    import genai_prices

    try:
        tokens = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        return float(entry.model.calc_price(tokens, entry.provider).total_price)
    except Exception:  # Inconsistent counts leave the call unpriced. They must not fail it.
        return None


def listing(model: str) -> "PriceCalculation | None":
    prefix, name = split(model)
    if dispatched := prefix == DISPATCH:
        prefix, name = split(name)
    if prefix == "openai" and name.startswith("gpt-oss"):  # Open weights, so somebody else serves it.
        return None
    if prefix in SELLERS:
        return look_up(name, SELLERS[prefix], None)
    route = routes.get(prefix)
    # A dispatched model's address is known only to its own worker. No seller serves plain HTTP.
    if isinstance(route, Endpoint) and not dispatched and route.url.startswith("https://"):
        return look_up(name, None, route.url)
    return None


@lru_cache(maxsize=256)
def look_up(name: str, seller: str | None, url: str | None) -> "PriceCalculation | None":
    import genai_prices

    try:
        if seller:
            return genai_prices.calc_price(genai_prices.Usage(), name, provider_id=seller)
        return genai_prices.calc_price(genai_prices.Usage(), name, provider_api_url=url)
    except (LookupError, ValueError):
        return None

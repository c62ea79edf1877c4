"""What a call cost and how much a model can read, from the catalogue that `genai-prices` bundles."""

import math
import re
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from endstop.models.endpoints import Endpoint
from endstop.models.meter import Meter
from endstop.models.routing import routes, split
from endstop.records.findings import WEB_SEARCH
from endstop.records.models import DISPATCH, Price, own_cost
from endstop.records.usage import Usage

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

# Whose list price a prefix pays. Any other prefix pays only if its address is that of a known seller.
SELLERS = {"anthropic": "anthropic", "openai": "openai", "gemini": "google", "openrouter": "openrouter"}
# By a part of the name of an SDK's client class.
CLOUDS = {"Bedrock": "aws", "Vertex": "google", "Azure": "azure", "Foundry": "azure"}
# The catalogue's reader for each wire format's usage.
READERS = {"messages": ("anthropic", "default"), "responses": ("openai", "responses"), "chat": ("openai", "chat")}
COUNTS = {"input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"}
# A provider's tools that cost more than their tokens, and that the catalogue has no price for.
BILLED_APART = re.compile(r"(code_execution|code_interpreter|image_generation|^shell|^python|^search|^visit)$")

_list_prices: dict[tuple[str, str], Price | None] = {}


def context_window(model: str) -> int | None:
    """How many tokens `model` can read, if the catalogue knows."""
    entry = listing(model)
    return entry.model.context_window if entry else None


def priced(model: str, usage: Usage, price: Price | None, meter: Meter | None = None) -> Usage:
    """One call's `usage` with its cost, or marked as unpriced.

    The user's `price` comes first, then what the adapter or the provider says was billed, then the catalogue.
    """
    stated = usage.cost_usd if usage.cost_usd is not None else stated_cost(model, meter)
    if not usage.total_tokens and stated is None:
        return usage
    if price and usage.web_searches and price.web_searches is None:
        price = price.model_copy(update={"web_searches": search_price(model, meter)})
    cost = own_cost(usage, price) if price else stated if stated is not None else list_cost(model, usage, meter)
    is_whole = cost is not None and ((stated is not None and not price) or _has_all_prices(model, usage, price, meter))
    return usage.model_copy(update={"cost_usd": cost, "unpriced_calls": int(not is_whole)})


def search_price(model: str, meter: Meter | None = None) -> float | None:
    """The catalogue's dollars for a thousand searches."""
    with suppress(Exception):
        if entry := listing(model, meter and meter.client):
            return _cost(entry, {"web_searches": 1_000}, {}) or None
    return None


def _has_all_prices(model: str, usage: Usage, price: Price | None, meter: Meter | None) -> bool:
    """Whether the cost has all that the provider ran. A sandbox, for one, is billed by the hour."""
    ran = {call.tool for call in meter.provider_calls if call.status != "failed"} if meter else set()
    if usage.web_searches and (price.web_searches if price else search_price(model, meter)) is None:
        return False
    if WEB_SEARCH in ran and meter and meter.api == "chat":  # It doesn't say how many searches there were.
        return False
    return not any(BILLED_APART.search(tool) or (price and tool == "file_search") for tool in ran)


def list_price(model: str) -> Price | None:
    """The catalogue's price for a short request. A run estimates by it what a lost call cost."""
    if (entry := listing(model)) is None:
        return None
    if (key := (entry.provider.id, entry.model.id)) not in _list_prices:
        _list_prices[key] = None
        with suppress(Exception):
            # A million tokens would reach the higher price that some models have for a long prompt.
            samples = {"input": ["input"], "output": ["output"], "cache_read": ["input", "cache_read"]}
            costs = {
                name: _cost(entry, {f"{unit}_tokens": 1_000 for unit in units}, {}) for name, units in samples.items()
            }
            _list_prices[key] = Price(**{name: round(1_000 * cost, 6) for name, cost in costs.items()})
    return _list_prices[key]


def stated_cost(model: str, meter: Meter | None) -> float | None:
    """Only OpenRouter's `cost` is known to be in dollars."""
    if not meter or not (
        split(model)[0] == "openrouter" or _address(meter.client).startswith("https://openrouter.ai/")
    ):
        return None
    details = meter.usage.get("cost_details")
    # With the user's own key, the upstream provider sends a bill of its own.
    upstream = details.get("upstream_inference_cost") if meter.usage.get("is_byok") and isinstance(details, dict) else 0
    parts: list[Any] = [meter.usage.get("cost"), upstream or 0]
    return float(sum(parts)) if all(type(part) in (int, float) and 0 <= part < math.inf for part in parts) else None


def list_cost(model: str, usage: Usage, meter: Meter | None) -> float | None:
    if (entry := listing(model, meter and meter.client)) is None:
        return None
    counts = usage.model_dump(include=COUNTS | {"web_searches"})
    # Counts that don't add up must not cost the reply that came with them.
    with suppress(Exception):
        if meter:
            return _itemised(entry, counts, meter)
    with suppress(Exception):
        return _cost(entry, counts, meter.tier if meter else {})
    return None


def _itemised(entry: "PriceCalculation", counts: dict[str, Any], meter: Meter) -> float:
    units = _units(meter.api, meter.usage) | meter.uses
    units |= {name: count for name, count in counts.items() if name not in COUNTS}
    if not meter.iterations:
        return _cost(entry, units | counts, meter.tier)
    # Each is priced as a request of its own, since a long prompt may have a higher price.
    total = _cost(entry, {name: count for name, count in units.items() if not name.endswith("_tokens")}, meter.tier)
    for each in meter.iterations:
        own = look_up(each["model"], entry.provider.id, None) if each.get("model") else None
        total += _cost(own or entry, _units(meter.api, each), meter.tier)
    return total


def _units(api: str, usage: dict[str, Any]) -> dict[str, Any]:
    import genai_prices

    reader, flavor = READERS[api]
    required = dict.fromkeys(("input_tokens", "output_tokens", "prompt_tokens", "completion_tokens"), 0)
    body = {"model": None, "usage": required | {name: value for name, value in usage.items() if value is not None}}
    found = genai_prices.extract_usage(body, provider_id=reader, api_flavor=flavor).usage
    return {name: count for name, count in vars(found).items() if count}


def _cost(entry: "PriceCalculation", units: dict[str, Any], tier: dict[str, str]) -> float:
    import genai_prices

    return float(entry.model.calc_price(genai_prices.Usage(**units), entry.provider, price_context=tier).total_price)


def listing(model: str, client: Any = None) -> "PriceCalculation | None":
    """`client` is the one that made the call, if that is known."""
    prefix, name = split(model)
    if dispatched := prefix == DISPATCH:
        prefix, name = split(name)
    # A dispatched model's route is known only to its own worker.
    route = None if dispatched else routes.get(prefix)
    if hasattr(route, "choose"):  # One of our adapters, on a client of the user's.
        client = client or getattr(route, "client", None)
        cloud = next((cloud for part, cloud in CLOUDS.items() if part in repr(type(client).__mro__)), None)
        if entry := look_up(name, cloud, _address(client)):
            return entry
        if "anthropic.claude-" in name:  # Only Bedrock names a model so.
            return look_up(name, "aws", None)
        prefix = prefix if prefix in SELLERS else split(name)[0]
    if prefix == "openai" and name.startswith("gpt-oss"):  # Open weights, so somebody else serves it.
        return None
    if prefix in SELLERS:
        return look_up(name, SELLERS[prefix], None)
    return look_up(name, None, route.url) if isinstance(route, Endpoint) else None


def _address(client: Any) -> str:
    return str(getattr(client, "base_url", ""))


@lru_cache(maxsize=256)
def look_up(name: str, seller: str | None, url: str | None) -> "PriceCalculation | None":
    if not (seller or (url or "").startswith("https://")):  # No seller serves plain HTTP.
        return None
    import genai_prices

    try:
        if seller:
            return genai_prices.calc_price(genai_prices.Usage(), name, provider_id=seller)
        return genai_prices.calc_price(genai_prices.Usage(), name, provider_api_url=url)
    except (LookupError, ValueError):
        return None

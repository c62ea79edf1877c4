import genai_prices
import pytest

from endstop.models import register_endpoint
from endstop.models.prices import context_window, priced
from endstop.records.models import Price
from endstop.records.usage import Usage

COUNTS = {"input_tokens": 1000, "output_tokens": 100, "cache_read_tokens": 600, "cache_write_tokens": 300}
USAGE = Usage(**COUNTS)


@pytest.mark.parametrize(
    ("model", "seller", "name"),
    [
        ("claude-haiku-4-5", "anthropic", "claude-haiku-4-5"),
        ("dispatch/anthropic/claude-haiku-4-5", "anthropic", "claude-haiku-4-5"),
        ("gpt-6-luna", "openai", "gpt-6-luna"),
        ("gemini-2.5-flash", "google", "gemini-2.5-flash"),
        ("openrouter/openai/gpt-4o", "openrouter", "openai/gpt-4o"),
        ("fast/openai/gpt-oss-120b", "groq", "openai/gpt-oss-120b"),
    ],
)
def test_a_known_model_has_its_sellers_price(model, seller, name):
    register_endpoint("fast", base_url="https://api.groq.com/openai/v1")  # Only looked up, never called.
    listed = genai_prices.calc_price(genai_prices.Usage(**COUNTS), name, provider_id=seller)
    assert priced(model, USAGE, None) == Usage(**COUNTS, cost_usd=float(listed.total_price))
    assert context_window(model) == listed.model.context_window


@pytest.mark.parametrize(
    "model",
    ["ollama/gpt-4o", "compat/gpt-4o", "dispatch/qwen3", "dispatch/openai/gpt-oss-20b", "claude-new", "?"],
)
async def test_a_local_or_unknown_model_is_unpriced(provider, model):
    assert priced(model, USAGE, None) == Usage(**COUNTS, unpriced_calls=1)
    assert priced(model, Usage(), None) == Usage()
    assert context_window(model) is None


@pytest.mark.parametrize(
    ("price", "cost"),
    [
        (Price(input=10, output=50), 0.015),
        (Price(input=10, output=50, cache_read=0, cache_write=20), 0.012),
        (Price(input=0, output=0), 0),
    ],
)
def test_a_given_price_wins(price, cost):
    assert priced("claude-haiku-4-5", USAGE, price).cost_usd == pytest.approx(cost)


def test_counts_that_do_not_add_up_leave_the_call_unpriced():
    assert priced("claude-haiku-4-5", Usage(input_tokens=1, cache_read_tokens=9), None).unpriced_calls == 1

import pytest

from endstop.models.errors import classify, is_rate_limit
from endstop.models.rate_limits import Reading, readings


def openai(name, limit, remaining, reset):
    parts = {"limit": limit, "remaining": remaining, "reset": reset}
    return {f"X-RateLimit-{part}-{name}": str(value) for part, value in parts.items()}


def test_openais_reset_tells_how_fast_a_meter_refills():
    headers = openai("tokens", 30_000, 15_000, "30s") | openai("requests", 10, 9, "100ms")
    assert readings(headers) == {
        "tokens": Reading("tokens", 30_000, 15_000, period=60),
        "requests": Reading("requests", 10, 9, period=1),
    }


def test_anthropics_meters_are_read_apart():
    names = ("requests", "tokens", "input-tokens", "output-tokens")
    headers = {f"anthropic-ratelimit-{name}-{part}": "50" for name in names for part in ("limit", "remaining")}
    assert [each.unit for each in readings(headers).values()] == ["requests", "input tokens", "output tokens"]


@pytest.mark.parametrize(
    "parts",
    [(14_400, 14_370, "2m59.56s"), (-1, -1, "0"), (0, 0, "0s"), (10, 11, "1s"), ("nan", 1, "1s"), (10, 1, "soon")],
    ids=["a quota for the day", "unknown", "zero", "more than all", "no number", "no time"],
)
def test_a_meter_that_makes_no_sense_to_pace_by_is_ignored(parts):
    assert readings(openai("requests", *parts)) == {}


@pytest.mark.parametrize(
    ("sizes", "status", "kind"),
    [
        ("Limit 30000, Requested 45000", 429, "permanent"),
        ("Limit 6000, Requested 7000", 413, "permanent"),
        ("Limit 30000, Requested 45000", None, "permanent"),
        ("Limit 30000, Used 29000, Requested 2000", 429, "transient"),
        ("Limit 30000, Used 29000, Requested 2000", None, "transient"),
    ],
)
def test_a_request_over_the_whole_limit_is_permanent_also_inside_a_stream(sizes, status, kind):
    error = classify(
        {"error": {"message": f"On tokens per min (TPM): {sizes}.", "code": "rate_limit_exceeded"}}, status
    )
    assert (error.kind, is_rate_limit(error)) == (kind, kind == "transient")
    assert ("larger than the whole rate limit" in str(error)) == (kind == "permanent")

import time
from email.utils import formatdate

import pytest

from endstop.models import ModelError
from endstop.models.errors import classify, redacted, retry_after


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, {"error": {"message": "prompt is too long: 210000 tokens > 200000 maximum"}}),
        (400, {"error": {"message": "input length and `max_tokens` exceed context limit: 1 + 2 > 2"}}),
        (400, {"error": {"type": "exceed_context_size_error", "message": "try increasing it"}}),
        (500, {"error": {"message": "Context size has been exceeded."}}),
        (400, {"object": "error", "message": "This model's maximum context length is 4096 tokens."}),
        (400, {"message": "The decoder prompt (length 9) is longer than the maximum model length of 8."}),
        (400, {"error": "the input length exceeds the context length"}),
        (
            400,
            [{"error": {"message": "The input token count (9) exceeds the maximum number of tokens allowed"}}],
        ),
        (400, {"error": "Trying to keep the first 9 tokens when context the overflows."}),
        (422, {"error": "`inputs` tokens + `max_new_tokens` must be <= 4096"}),
        (400, {"message": "Input is too long for requested model."}),
        (400, {"error": {"message": "Provider returned error", "metadata": {"raw": "prompt is too long"}}}),
        (None, {"error": {"message": "Please reduce the length of the messages or completion."}}),
    ],
)
def test_overflow_is_known_by_its_many_wordings(status, body):
    assert classify(body, status).kind == "overflow"


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        *((status, "", "permanent") for status in (400, 401, 402, 403, 404, 413, 422)),
        *((status, None, "transient") for status in (408, 409, 429, 500, 502, 529)),
        (
            429,
            {"error": {"message": "Too many input tokens a minute: reduce the length of the prompt"}},
            "transient",
        ),
        (429, {"error": {"code": "project_spend_limit_exceeded"}}, "permanent"),
        (400, {"error": {"message": "Your credit balance is too low"}}, "permanent"),
        (400, {"error": {"message": "Invalid 'tools[0].description': string too long"}}, "permanent"),
        (500, {"error": {"message": "context deadline exceeded"}}, "transient"),
        (None, {"type": "error", "error": {"type": "overloaded_error"}}, "transient"),
        (None, {"type": "error", "error": {"type": "invalid_request_error"}}, "permanent"),
        (None, {"error": {"code": 402, "message": "Pay up"}}, "permanent"),
        (None, {"error": "Something new"}, "transient"),
    ],
)
def test_other_errors_are_classified(status, body, kind):
    assert classify(body, status).kind == kind


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "2"}, 2),
        ({"retry-after": "2", "retry-after-ms": "1500"}, 1.5),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *(({"retry-after": junk}, None) for junk in ("soon", "-1", "nan", "inf", "")),
        ({}, None),
    ],
)
def test_retry_after(headers, seconds):
    assert retry_after(headers) == seconds


def test_retry_after_may_be_a_date():
    assert 3_000 < retry_after({"retry-after": formatdate(time.time() + 3_600, usegmt=True)}) <= 3_600


def test_a_gateways_page_is_reduced_to_its_words():
    assert str(classify("<html>\n<h1>Bad   Gateway</h1></html>", 502)) == "HTTP 502: Bad Gateway"


def test_secrets_are_removed_whether_known_or_only_recognisable():
    text = "Key k is bad, as is sk-proj-abc***wxyz at https://me:pw@localhost/v1. Check \ud83d."
    assert str(redacted(ModelError("permanent", text), ["k", ""])) == (
        "Key [redacted] is bad, as is [redacted] at https://[redacted]@localhost/v1. Check \ufffd."
    )


def google(quota, delay):
    details = [
        {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": quota}]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay},
    ]
    return [{"error": {"code": 429, "message": "You exceeded your current quota.", "details": details}}]


@pytest.mark.parametrize(
    ("body", "kind", "wait"),
    [
        (google("GenerateRequestsPerMinutePerProjectPerModel-FreeTier", "41s"), "transient", 41),
        (google("GenerateRequestsPerDayPerProjectPerModel-FreeTier", "41s"), "permanent", None),
        ({"error": {"message": "Limit on tokens per min (TPM). Please try again in 1m2.5s."}}, "transient", 62.5),
        ({"error": {"message": "Please try again in 350ms."}}, "transient", 0.35),
        ({"error": {"message": "Please retry after 6 seconds."}}, "transient", 6),
        ({"error": {"message": "Limit on tokens per day (TPD). Please try again in 2m."}}, "transient", 120),
        ({"error": {"message": "Limit on tokens per day (TPD). Please try again in 3h2m."}}, "permanent", None),
        ({"error": {"message": "Rate limit exceeded: free-models-per-day."}}, "permanent", None),
    ],
)
def test_a_wait_or_a_daily_quota_in_the_body_is_read(body, kind, wait):
    error = classify(body, 429)
    assert (error.kind, error.retry_after) == (kind, pytest.approx(wait))


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "1m2s"}, 62),
        ({"x-ratelimit-remaining-tokens": "9", "x-ratelimit-reset-tokens": "1m2s"}, None),
        ({"x-ratelimit-remaining-tokens-minute": "0", "x-ratelimit-reset-tokens-minute": "11.5"}, 11.5),
        ({"anthropic-ratelimit-tokens-remaining": "0", "anthropic-ratelimit-tokens-reset": "2033-05-18T03:34:00Z"}, 40),
        ({"x-ratelimit-remaining": "0", "x-ratelimit-reset": "2000000030"}, 30),
        ({"x-ratelimit-remaining": "0", "x-ratelimit-reset": "2000000030000"}, 30),
        ({"x-ratelimit-remaining": "0", "x-ratelimit-reset": "30", "retry-after": "2"}, 2),
        *(({"x-ratelimit-remaining": "0", "x-ratelimit-reset": junk}, None) for junk in ("", "Tomorrow", "nan", "-1")),
    ],
)
def test_the_reset_of_a_spent_limit_is_the_wait(monkeypatch, headers, wait):
    monkeypatch.setattr(time, "time", lambda: 2e9)
    assert classify("Slow down.", 429, headers).retry_after == wait


def test_a_reset_may_be_quoted_in_the_body():
    metadata = {"headers": {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "30"}}
    error = classify({"error": {"message": "Rate limit exceeded: free-models-per-min", "metadata": metadata}}, 429)
    assert (error.kind, error.retry_after) == ("transient", 30)

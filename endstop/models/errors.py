"""What a provider's error means for the run. The body takes precedence over the status."""

import json
import math
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from endstop.models.adapter import ModelError
from endstop.models.resets import duration, until_reset
from endstop.records.data import clip
from endstop.records.limits import PAYLOAD_LIMIT
from endstop.records.models import FailureKind

MESSAGE_LIMIT = 1_500
SCANNED = 20_000

OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|context_window_?exceeded"
    r"|(prompt|input|conversation) (is )?too (long|large)"
    r"|(maximum|max) (context|prompt|model|sequence) (length|size|window)|max_model_len|max_seq_len"
    r"|(exceed\w*|longer than|greater than|larger than) [^.]{0,60}context[ _](length|size|window|limit)"
    r"|context[ _](length|size|window|limit) [^.]{0,30}(exceeded|is only|is full)|context (the )?overflow"
    r"|input token count [^.]{0,40}exceeds|too many (input|prompt) tokens|exceeded model token limit"
    r"|reduce the length of the (messages|prompt)|`inputs` (tokens \+|must have less than)"
)
SPENT = re.compile(
    r"insufficient[_ ](quota|balance|credits|funds)|credit[_ ]balance|billing_hard_limit|billing_not_active"
    r"|spend_limit_(reached|exceeded)|usage_limit_exceeded"
)
# An error inside a stream comes after the status 200, so its type has to say what kind it is.
PERMANENT_TYPES = re.compile(
    r"invalid_request|invalid_prompt|invalid_api_key|authentication_error|permission_error|not_found"
    r"|billing_error|request_too_large"
)
PASSING_TYPES = re.compile(r"overloaded|rate_limit|server_error|timeout")
PASSING_STATUSES = {408, 409, 423, 424, 425, 429, 498, 499}
# Google names a daily quota in its id, and still suggests a wait of seconds.
DAILY_QUOTA = re.compile(r"quota_?id\W+[\w-]*perday")
PER_DAY = re.compile(r"per[- ]day|\((rpd|tpd)\)|daily (quota|limit)")
ASKED_WAIT = re.compile(r"(?:retry_?delay\W+|(?:retry|try again) (?:in|after) )((?:[\d.]+ ?(?:ms|[hms])[a-z]* ?)+)")
BAD_THINKING = re.compile(r"thinking`? block|signature|encrypted.content")
BAD_FILE = re.compile(
    r"(?<![a-z])(image|pdf|document|vision|file)s?(?![a-z])|multi-?modal|media[_ ]type|content(\[|\.\d| must| type)"
)
NOT_SUPPORTED = re.compile(r"not support|unsupported|missing data required")
# A daily limit that slides may allow the next call within minutes.
LONGEST_WAIT = 300
LATER_STATUSES = {429, 503, 529}
LATER_TYPES = re.compile(r"overloaded|rate_limit")
RATE_LIMIT = re.compile(r"rate[_ ]limit", re.IGNORECASE)
# As OpenAI and Groq word it: "Limit 30000, Used 2000, Requested 45000".
LIMIT_AND_REQUEST = re.compile(r"\blimit:? (\d{1,15}), (?:used:? \d+, )?requested:? ~?(\d{1,15})")
TOO_LARGE = (
    "The request is larger than the whole rate limit, so no wait would help. "
    "Lower the agent's context_window or max_output_tokens, or have the limit raised."
)
LIKE_A_SECRET = re.compile(r"\b(sk-|gsk_|AIza)[\w*.-]{8,}|(?<=Bearer )[\w*.~+/=-]{16,}|(?<=://)[^\s/@]+(?=@)")


class ConnectionLostError(ModelError):
    """The address couldn't be reached, or the connection broke before the reply was whole."""


class OverloadedError(ModelError):
    """A stream's own word for a 429, 503 or 529, since its status is already 200."""


class ReplyTooLongError(ModelError):
    """More has come than a reply may hold. It is taken as cut off."""

    def __init__(self) -> None:
        super().__init__("transient", f"A reply may hold {PAYLOAD_LIMIT:,} bytes.")


def says_later(error: ModelError, *, has_answered: bool) -> bool:
    """Whether the provider is busy or away, and is expected back."""
    if isinstance(error, ConnectionLostError):
        return has_answered
    return error.kind == "transient" and (error.status in LATER_STATUSES or isinstance(error, OverloadedError))


def is_rate_limit(error: ModelError) -> bool:
    """A passing 429, or the same inside a stream."""
    in_stream = isinstance(error, OverloadedError) and RATE_LIMIT.search(str(error)) is not None
    return error.kind == "transient" and (error.status == 429 or in_stream)


def classify(body: Any, status: int | None = None, headers: Mapping[str, str] | None = None) -> ModelError:
    """The error for a response, or for an event in a stream, which has no status."""
    error = innermost(body)
    facts = (body if isinstance(body, str) else json.dumps(body, default=str))[:SCANNED].lower()
    if status is None or status < 300:
        own = (error.get(key) for key in ("status_code", "status", "code"))
        status = next((code for code in own if isinstance(code, int) and 400 <= code < 600), None)
    source = f"HTTP {status}" if status else "The provider reported an error"
    message = f"{source}: {describe(error) or 'no reason given'}"
    made = OverloadedError if status is None and LATER_TYPES.search(facts) else ModelError
    if (wait := retry_after(headers or {})) is None:
        wait = asked_wait(facts)
    if wait is None and status == 429:
        wait = until_reset({**(headers or {}), **quoted_headers(error)})
    if status == 429 and (DAILY_QUOTA.search(facts) or (PER_DAY.search(facts) and (wait or math.inf) > LONGEST_WAIT)):
        return ModelError("permanent", f"A daily quota is spent. {message}", status=status)
    if status in (None, 413, 429) and (sizes := LIMIT_AND_REQUEST.search(facts)) and int(sizes[2]) > int(sizes[1]):
        return ModelError("permanent", f"{TOO_LARGE} {message}", status=status)
    return made(kind_of(facts, status), message, status=status, retry_after=wait)


def is_about_thinking(error: ModelError) -> bool:
    """Whether the provider refused the thinking that was sent back to it."""
    return error.status == 400 and BAD_THINKING.search(str(error).lower()) is not None


def is_about_files(error: ModelError) -> bool:
    """Whether a provider that was sent files seems to refuse one. Some local servers say so with a 500."""
    text = str(error).lower()
    is_refusal = error.status in (400, 404, 415, 422) or (error.status == 500 and NOT_SUPPORTED.search(text))
    is_other = error.kind == "overflow" or is_about_thinking(error)
    return not is_other and (error.status == 413 or bool(is_refusal and BAD_FILE.search(text)))


def asked_wait(facts: str) -> float | None:
    """The seconds that an error's body asks for, as in "41s" or "1m2.5s"."""
    waits = []
    for asked in ASKED_WAIT.findall(facts):
        with suppress(ValueError):
            waits.append(duration(asked.replace("milli", "m")))
    return max(filter(math.isfinite, waits), default=None)


def quoted_headers(error: dict[str, Any]) -> dict[str, Any]:
    """OpenRouter puts the headers of its limit in the body."""
    match error:
        case {"metadata": {"headers": dict() as headers}}:
            return headers
        case _:
            return {}


def kind_of(facts: str, status: int | None) -> FailureKind:
    if SPENT.search(facts):
        return "permanent"
    # A limit on tokens a minute is often worded like an overflow.
    if status not in (401, 429) and "rate_limit" not in facts and OVERFLOW.search(facts):
        return "overflow"
    if status is None:
        return "permanent" if PERMANENT_TYPES.search(facts) and not PASSING_TYPES.search(facts) else "transient"
    return "transient" if status >= 500 or status in PASSING_STATUSES else "permanent"


def innermost(body: Any) -> dict[str, Any]:
    """The error's own fields, whichever way the server wrapped them."""
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict) and isinstance(body.get("error"), dict):
        body = body["error"]
    return body if isinstance(body, dict) else {"message": body}


def describe(error: dict[str, Any]) -> str:
    text = str(error.get("message") or error.get("error") or error.get("detail") or "")
    if text.lstrip().startswith("<"):  # A gateway's page.
        text = re.sub(r"<[^<>]*>", " ", text)
    if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):  # OpenRouter's upstream.
        text += f": {metadata['raw']}"
    codes = [code for key in ("code", "type") if isinstance(code := error.get(key), str) and code != "error"]
    return " ".join([*text.split(), *(f"({code})" for code in codes[:1])])


def retry_after(headers: Mapping[str, str]) -> float | None:
    """How many seconds the provider asks for."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit) and seconds >= 0:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    return None


def redacted(error: ModelError, secrets: Iterable[str]) -> ModelError:
    """`error` as history may keep it: short, and without any secret that the server echoed."""
    if isinstance(error, ReplyTooLongError):
        return error
    text = str(error)
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        # A short key, as local servers are given, may also be part of an ordinary word.
        pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, "[redacted]", text)
    text = clip(LIKE_A_SECRET.sub("[redacted]", text), MESSAGE_LIMIT)
    made = type(error) if type(error) in (ConnectionLostError, OverloadedError) else ModelError
    return made(error.kind, text, status=error.status, retry_after=error.retry_after)

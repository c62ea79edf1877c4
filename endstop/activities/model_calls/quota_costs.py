"""What a model call holds of its quotas: the most that it can cost, and what it may have cost if its worker is lost."""

import time

from endstop.activities.job import Job
from endstop.models.adapter import ModelRequest
from endstop.models.prices import priced
from endstop.models.rate_limits import BYTES_PER_TOKEN
from endstop.models.searching import most_uses
from endstop.quotas.calls import RENEW_EVERY, Amounts
from endstop.quotas.records import NANOS_PER_USD, nanos
from endstop.records.data import size
from endstop.records.models import Price
from endstop.records.usage import Usage

# The fields of a request's body by which `extra` may set another limit on the reply.
OUTPUT_LIMITS = ("max_tokens", "max_output_tokens", "max_completion_tokens")
# The longest reply that any known model writes, for a request that names no limit.
LONGEST_REPLY = 128_000
# What a provider adds to a prompt, such as its words on how to call tools.
PROMPT_OVERHEAD = 1_000
# What one result of a provider's own tool is taken to add to a prompt. No provider states a limit.
RESULT_TOKENS = 10_000
# What a limit on tokens sets aside for a reply, until that is known to be longer.
USUAL_REPLY = 1_000
# A lost call's prompt has a token for each three bytes, unless the provider has said. Its model is taken to write this
# many tokens a second, also while it thinks unseen, or else twice as fast as it was seen to.
CAUTIOUS_BYTES_PER_TOKEN = 3
CAUTIOUS_PACE = 150
# A worker that is lost may have lived until its next renewal was overdue.
UNHEARD_SECONDS = RENEW_EVERY + 1
# Far beyond any real call, and small enough for the database to add up.
MOST = 1_000_000 * NANOS_PER_USD


class CallCosts:
    """Build it before the request is sent."""

    def __init__(self, job: Job, model: str, request: ModelRequest, price: Price | None) -> None:
        self._job, self._price, self._served_by = job, price, job.resources.dispatched.get(model, model)
        self.number, settings = len(job.sent), request.settings
        self._bytes = size((request.system, request.tools, request.messages))
        self._in_files = sum(message.file_tokens for message in request.messages)
        limits = (settings.max_output_tokens, *map(settings.extra.get, OUTPUT_LIMITS))
        self._limit = max((each for each in limits if isinstance(each, int)), default=LONGEST_REPLY)
        # No token is shorter than a byte. In ordinary text, that leaves room for the higher price of a cache's writes.
        most_read = self._bytes + 2 * self._in_files + PROMPT_OVERHEAD
        # After each use of a provider's tool, the model reads the prompt again with all the results so far.
        uses, self._searches = most_uses(request)
        most_read += uses * (self._bytes // CAUTIOUS_BYTES_PER_TOKEN + self._in_files)
        most_read += RESULT_TOKENS * uses * (uses + 1) // 2
        most = self._cost(Usage(input_tokens=most_read, output_tokens=self._limit, web_searches=self._searches))
        self.is_priced, self._most = most is not None, min(nanos(most), MOST)

    def in_flight(self) -> Amounts:
        """A call that hasn't been sent yet may be at any moment."""
        job, is_sent = self._job, len(self._job.sent) > self.number
        written = job.last_usage().output_tokens if is_sent else 0
        age = max(time.time() - job.sent[-1], 0) if is_sent else 0
        pace = max(CAUTIOUS_PACE, 2 * written / max(age, 1))
        at_most = min(round(max(written, CAUTIOUS_PACE * age) + pace * UNHEARD_SECONDS), self._limit)
        read = job.output.usage if is_sent else Usage()
        if not read.input_tokens:
            read = Usage(input_tokens=self._bytes // CAUTIOUS_BYTES_PER_TOKEN + self._in_files)
        searches = min((job.output.usage.web_searches if is_sent else 0) + 1, self._searches)
        more = {"input_tokens": read.input_tokens + RESULT_TOKENS * searches, "web_searches": searches}
        if_lost = nanos(self._cost(read.model_copy(update=more | {"output_tokens": at_most}))) if self.is_priced else 0
        tokens = self._bytes // BYTES_PER_TOKEN + self._in_files + max(written, min(self._limit, USUAL_REPLY))
        return Amounts(self._most, min(tokens, MOST), 1, min(if_lost, MOST))

    def ended(self) -> Amounts | None:
        """It is None if the request was never sent."""
        if len(self._job.sent) <= self.number:
            return None
        usage = self._job.last_usage()
        cost = min(nanos(usage.cost_usd), MOST)
        return Amounts(cost, min(max(usage.total_tokens, 0), MOST), 0, cost)

    def _cost(self, usage: Usage) -> float | None:
        return priced(self._served_by, usage, self._price).cost_usd

"""The one gate through which every request to a provider passes. It says what each used, and tells the ledger."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property

from endstop.activities.job import Job
from endstop.activities.model_calls.worker_faults import NEVER_SENT
from endstop.models.adapter import ModelError, ModelRequest
from endstop.models.errors import ConnectionLostError
from endstop.models.meter import Meter
from endstop.models.prices import priced
from endstop.models.rate_limits import BYTES_PER_TOKEN
from endstop.records.data import size
from endstop.records.ledger import Line, Source
from endstop.records.models import Price, Reply
from endstop.records.usage import Usage


class MeteredRequest:
    """Tell it how the request ended. If it is told nothing, the request was cut short."""

    def __init__(self, job: Job, model: str, request: ModelRequest, price: Price | None) -> None:
        self._output, self._price, self._served_by = job.output, price, job.resources.dispatched.get(model, model)
        # The request itself isn't kept, since it holds its files.
        self._system, self._tools, self._messages = request.system, request.tools, request.messages
        self._final: Usage | None = None
        self.has_left = True

    def usage(self) -> Usage:
        """What it has used, with its cost. While it is under way, this is an estimate."""
        return self._final or self._estimate(self._output.usage)

    def replied(self, reply: Reply) -> None:
        # Some servers never count, and some report only the one token with which they began.
        usage = reply.usage
        has_count = usage.output_tokens > 1 or (reply.stop in ("done", "refused") and usage.total_tokens)
        self._final = self._priced(usage) if has_count else self._estimate(usage)

    def failed(self, error: ModelError) -> None:
        output = self._output
        has_events = output.meter and output.meter.events and not error.status
        if output.live_length or output.usage.total_tokens or has_events or (output.meter and output.meter.written):
            self._final = self._estimate(output.usage)
            return
        self.has_left = not (error.kind == "config" or (error.status is None and NEVER_SENT.search(str(error))))
        # A refusal costs nothing. Most likely a request that got no answer didn't either, but nobody has said so.
        self._final = Usage(estimated_calls=int(self.has_left and isinstance(error, ConnectionLostError)))

    def close(self) -> None:
        if self._final is None and self._output.meter and self._output.meter.is_unsent:
            self._final, self.has_left = Usage(), False
        self._final = self.usage()

    @cached_property
    def _input_tokens(self) -> int:
        in_files = sum(message.file_tokens for message in self._messages)
        return size((self._system, self._tools, self._messages)) // BYTES_PER_TOKEN + in_files

    def _estimate(self, counted: Usage) -> Usage:
        """Most providers count the output only at its end. Each streamed event is taken for a token at least."""
        meter = self._output.meter or Meter("")
        written = max(max(self._output.length, meter.written) // BYTES_PER_TOKEN, meter.events, counted.output_tokens)
        # What the provider's own tools found is counted only at the end too.
        read = max(counted.input_tokens, (self._input_tokens if meter.found else 0) + meter.found // BYTES_PER_TOKEN)
        guessed = {"input_tokens": read or self._input_tokens, "output_tokens": written}
        return self._priced(counted.model_copy(update=guessed | {"estimated_calls": 1}))

    def _priced(self, usage: Usage) -> Usage:
        return priced(self._served_by, usage, self._price, self._output.meter)


@asynccontextmanager
async def metered(job: Job, model: str, request: ModelRequest, price: Price | None) -> AsyncIterator[MeteredRequest]:
    """Send exactly one request within this block. It never waits for the database."""
    metering, number, sent_at = MeteredRequest(job, model, request, price), len(job.sent), round(time.time(), 3)

    def record(source: Source) -> None:
        if job.payer:
            line = Line(job.payer, number, sent_at, model, None, source)
            job.resources.record(line, lambda: metering.usage() if metering.has_left else None)

    job.sent, job.last_usage = (*job.sent, sent_at), metering.usage
    record(Source.UNDER_WAY)
    try:
        yield metering
    finally:
        metering.close()
        if not metering.has_left:
            job.sent, job.last_usage = job.sent[:-1], Usage
        record(Source.SETTLED)

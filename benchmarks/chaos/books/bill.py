"""The provider's own books: what each request that reached it is charged."""

import asyncio
import json
import time
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from benchmarks.chaos.agents import PRICE
from benchmarks.chaos.books.families import IN_TEXT
from tests.support.provider import Provider, Request, Step
from tests.support.provider_replies import FORMATS
from tests.support.provider_steps import HttpError, Raw

# A trial may hold only a part of its conversation, and so not say whose it is.
TRIALS = "-"


@dataclass
class Charge:
    family: str
    at: float
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def cost_usd(self) -> float:
        return (self.input_tokens * PRICE.input + self.output_tokens * PRICE.output) / 1_000_000


class BillingProvider(Provider):
    """A request that is refused is free. Any other pays for its input, and for its reply as far as that had come."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.bill: list[Charge] = []

    async def _answer(
        self, http: web.Request, request: Request, step: Step, headers: dict[str, str]
    ) -> web.StreamResponse:
        if any(request is each for each in self.second_tries):
            # A refused request that goes again without asking for reasoning is free, and the two have one row.
            return await super()._answer(http, request, step, headers)
        name = None if request.is_trial else IN_TEXT.search(json.dumps(request.body))
        self.bill.append(charge := Charge(name[1] if name else TRIALS, time.time()))
        if not (step.fault == "overflow" or isinstance(step.fault, HttpError | Raw)):
            reply = FORMATS[request.api](request, step, 0)
            charge.input_tokens, charge.output_tokens = reply.input, reply.output
        try:
            return await super()._answer(http, request, step, headers)
        except (asyncio.CancelledError, ConnectionError):
            # All of a reply that has been written is paid for, even if its last wait was cut short.
            share = (time.time() - charge.at) / step.seconds if step.seconds else 1
            if share < 0.9:
                charge.output_tokens = round(share * charge.output_tokens)
            raise

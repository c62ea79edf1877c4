"""A model provider on loopback that speaks Messages, Responses and Chat Completions, and follows a script.

with Provider() as provider:
    provider.script(call("order_read", order_id="1042"), say("It has shipped."))
    ...  # with `provider.env` in the environment
    assert provider.requests[1].results == ["shipped"]
"""

import asyncio
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Self

from aiohttp import web
from pydantic_core import from_json

from tests.support.provider_caches import Caches
from tests.support.provider_limits import Charge, RateLimit
from tests.support.provider_replies import FORMATS
from tests.support.provider_requests import Api, Request
from tests.support.provider_rules import objection
from tests.support.provider_search import unplayable
from tests.support.provider_steps import (
    HttpError,
    Raw,
    Search,
    Step,
    broken,
    call,
    calls,
    gated,
    hang,
    http_error,
    overflow,
    raw,
    refusal,
    say,
    stream_error,
    truncated,
    unfinished,
)

__all__ = [
    "KEY",
    "MODELS",
    "Provider",
    "RateLimit",
    "Request",
    "Search",
    "Step",
    "broken",
    "call",
    "calls",
    "gated",
    "hang",
    "http_error",
    "overflow",
    "raw",
    "refusal",
    "say",
    "stream_error",
    "truncated",
    "unfinished",
]

KEY = "loopback-key-5f3a9c1e"
# A model's name for each API.
MODELS = {"messages": "claude-sonnet-5-5", "responses": "gpt-6-luna", "chat": "compat/local"}
PATHS: dict[str, Api] = {"messages": "messages", "responses": "responses", "completions": "chat"}

Responder = Callable[[Request], Step]


class Provider:
    """The server runs in a thread of its own, as do steps that are functions: they must not block.

    Attributes:
        requests: Every request, the rejected ones too, from the moment that it arrives.
        rejections: Why each invalid or unscripted request got a 400. A rejection uses up no step.
        overflows: The requests that were past `window`. They use up no step either.
        refusals: The requests that a rate limit refused. Nor do they.
        limit: Gives the rate limit that a request is under, if any.
        trials: The requests by which a run looks for the cause of a failure. They are in no other list, and use up
            no step. `respond` answers them if the failure was its own. A scripted error is given again, as if
            anything would get it, and after a scripted refusal they are taken.
        second_tries: The requests that got a 400 or a 422, and came again without asking for reasoning. That wasn't
            the cause, so they get the same error. They are in no other list, and use up no step.
        refuses_reasoning: If it is set, it answers each request that asks for reasoning. That uses up no step.
        disconnects: The requests whose client left before the answer ended.
        caches: If it is set, the usage of each reply follows the rules of its maker's cache, and it keeps the bill.
        respond: Answers whatever the script doesn't.
        window: The most tokens that a request may have, at four bytes a token.
    """

    def __init__(self, *, window: int | None = None, respond: Responder | None = None) -> None:
        self.window, self.respond = window, respond
        self.requests: list[Request] = []
        self.rejections: list[str] = []
        self.overflows: list[Request] = []
        self.refusals: list[Request] = []
        self.limit: Callable[[Request], RateLimit | None] = lambda request: None
        self.disconnects: list[Request] = []
        self.trials: list[Request] = []
        self.second_tries: list[Request] = []
        self.refuses_reasoning: Step | None = None
        self._refused_while_asking: list[tuple[dict[str, Any], Step]] = []
        self.caches: Caches | None = None
        self._last_scripted: Step | None = None
        self.steps: deque[Step | Responder] = deque()
        self.url = ""
        self._serials = itertools.count(1)
        self._handlers: set[asyncio.Task[Any]] = set()

    @property
    def env(self) -> dict[str, str]:
        """The variables that point every built-in route here."""
        chat_routes = ("COMPAT", "OLLAMA", "OPENROUTER", "GEMINI")
        urls = ["OPENAI_BASE_URL", *(f"ENDSTOP_{route}_BASE_URL" for route in chat_routes)]
        keys = [f"{name}_API_KEY" for name in ("ANTHROPIC", "OPENAI", "ENDSTOP_COMPAT", *chat_routes[1:])]
        return {"ANTHROPIC_BASE_URL": self.url} | dict.fromkeys(urls, f"{self.url}/v1") | dict.fromkeys(keys, KEY)

    def script(self, *steps: Step | Responder) -> None:
        """Queue the answers to the next requests."""
        self.steps.extend(steps)

    async def until(self, *, requests: int = 0, disconnects: int = 0, timeout: float = 30) -> None:
        """Wait until there have been at least so many."""
        async with asyncio.timeout(timeout):
            while len(self.requests) < requests or len(self.disconnects) < disconnects:
                await asyncio.sleep(0.005)

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="provider", daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self) -> None:
        app = web.Application(client_max_size=2**28)
        app.router.add_post("/{base:.*}/{api:messages|responses|completions}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _stop(self) -> None:
        while self._handlers:
            self._handlers.pop().cancel()
        await self._runner.cleanup()

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        port = http.transport.get_extra_info("peername")[1]
        content = await http.read()
        request = Request(PATHS[http.match_info["api"]], from_json(content), http.headers, len(content), port)
        if same_error := self._error_of_first_try(request):
            self.second_tries.append(request)
            return await self._answer(http, request, same_error, {})
        step, headers = self._choose_within_limit(request)
        is_bad_request = getattr(step.fault, "status", None) in (400, 422) and step is not self.refuses_reasoning
        if is_bad_request and request.asks_for_reasoning:
            self._refused_while_asking.append((request.apart_from_reasoning, step))
        if self.caches and not step.fault:
            step = self.caches.billed(request, step)
        (self.trials if request.is_trial else self.requests).append(request)
        self._handlers.add(handler := asyncio.current_task())
        try:
            return await self._answer(http, request, step, headers)
        except (asyncio.CancelledError, ConnectionError):
            if handler in self._handlers:  # Otherwise it is the provider that is leaving.
                self.disconnects.append(request)
            raise asyncio.CancelledError from None
        finally:
            self._handlers.discard(handler)

    def _error_of_first_try(self, request: Request) -> Step | None:
        for at, (body, _) in enumerate(self._refused_while_asking):
            if not request.asks_for_reasoning and body == request.apart_from_reasoning:
                return self._refused_while_asking.pop(at)[1]
        return None

    def _choose_within_limit(self, request: Request) -> tuple[Step, dict[str, str]]:
        if not (limit := self.limit(request)) or objection(request):
            return self._choose(request), {}
        charge, now = Charge.of(request, self._next_step()), time.monotonic()
        if (verdict := limit.admit(charge, now)).refusal:
            self.refusals.append(request)
            return Step(fault=verdict.refusal), verdict.headers
        step = self._choose(request)
        if not step.fault:
            limit.wrote(FORMATS[request.api](request, step, 0).output, now)
        return step, verdict.headers

    def _next_step(self) -> Step:
        """As far as it is known before it is used up, for the tokens that it says the request has."""
        return self.steps[0] if self.steps and isinstance(self.steps[0], Step) else Step()

    def _choose(self, request: Request) -> Step:
        if reason := objection(request):
            return self._reject(reason)
        if self.refuses_reasoning and request.asks_for_reasoning:
            return self.refuses_reasoning
        if self.window is not None and request.size // 4 > self.window:
            self.overflows.append(request)
            return overflow()
        if request.is_trial and (last := self._last_scripted):
            return last if last.fault else say("OK")
        is_scripted = bool(self.steps) and not request.is_trial
        step = self.steps.popleft() if is_scripted else self.respond
        if step is None:
            return self._reject(f"Request {len(self.requests) + 1} is not in the script.")
        try:
            step = step if isinstance(step, Step) else step(request)
        except Exception as error:
            return self._reject(f"The script raised {error!r}.")
        if reason := unplayable(request, step):
            return self._reject(reason)
        self._last_scripted = step if is_scripted else None
        return step

    def _reject(self, reason: str) -> Step:
        self.rejections.append(reason)
        return http_error(400, reason)

    async def _answer(
        self, http: web.Request, request: Request, step: Step, headers: dict[str, str]
    ) -> web.StreamResponse:
        while step.gate and not step.gate.is_set():
            await asyncio.sleep(0.005)
        reply = FORMATS[request.api](request, step, next(self._serials))
        fault = reply.overflow() if step.fault == "overflow" else step.fault
        if isinstance(fault, Raw):
            body = fault.body.encode() if isinstance(fault.body, str) else fault.body
            return web.Response(body=body, status=fault.status, headers=headers | fault.headers)
        if isinstance(fault, HttpError):
            headers |= {} if fault.retry_after is None else {"retry-after": str(fault.retry_after)}
            if fault.html:
                page = f"<html><body><h1>{fault.status}</h1><p>{fault.message}</p></body></html>"
                return web.Response(text=page, status=fault.status, headers=headers, content_type="text/html")
            return web.json_response(reply.error(fault), status=fault.status, headers=headers)
        if not request.body.get("stream") and fault is None:
            return web.json_response(reply.whole(), headers=headers)

        def frames(events: Iterable[Any]) -> bytes:
            return "".join(map(reply.frame, events)).encode()

        response = web.StreamResponse(headers=headers | {"content-type": "text/event-stream"})
        await response.prepare(http)
        if step.seconds:
            events, began = list(reply.content()), self._loop.time()
            for number, event in enumerate(events, 1):
                await response.write(frames([event]))
                await asyncio.sleep(began + step.seconds * number / len(events) - self._loop.time())
        else:
            await response.write(frames(reply.content()))
        match fault:
            case None:
                await response.write_eof(frames(reply.ending()))
            case "stream_error":
                await response.write_eof(frames([reply.overload()]))
            case "broken":
                http.transport.close()
            case "hang":
                await asyncio.Future()
        return response

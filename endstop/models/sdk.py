"""One streamed round trip through an official SDK's client.

The SDK does the addressing, authentication and connection pooling. Its generic `post` is used, since
its typed methods walk the whole conversation on every call and build a model for every event.
"""

import asyncio
import inspect
import os
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, suppress
from copy import copy
from typing import Any, ClassVar, Generic, Self, TypeVar

from httpx2 import TransportError
from pydantic_core import to_json

from endstop.exceptions import ConfigError
from endstop.models import caching, sse, strict
from endstop.models.adapter import ModelError, ModelRequest, Stream
from endstop.models.assembler import Assembler, Json
from endstop.models.connection import HELD_LIMIT, SENDING, timeouts
from endstop.models.endpoints import Access
from endstop.models.errors import ConnectionLostError, redacted
from endstop.models.http.transport import REST
from endstop.models.pace import in_gulps
from endstop.models.reasoning_requests import Accounts
from endstop.models.searching import is_bedrock
from endstop.records.data import digest
from endstop.records.models import Reply

Client = TypeVar("Client")
# A stream's events, in the groups in which they are read.
Batches = AsyncGenerator[Iterable[Any]]

# How many seconds a server gets to end the response after its last event.
LINGER = 1.0
# How many seconds a cancelled call gets to read what had already arrived.
LAST_LOOK = 0.03
PIECE = 2**18
SECRET_HEADER = re.compile(r"auth|key|token|secret|cookie|password")


class SdkAdapter(ABC, Generic[Client]):
    """An adapter on an async SDK client, or on a function from the run's trusted context to one.

    The function may be async. It is called for every request, so it should reuse its clients.
    """

    path: ClassVar[str]
    assembler: ClassVar[type[Assembler]]
    stream_class: ClassVar[Any]
    # Endstop has no use for this, but an adapter that wraps one of these may read it.
    signs_prefix = False
    # The models to which their maker's own API can add a tool in mid-conversation.
    _takes_added_tools: ClassVar[re.Pattern[str] | None] = None
    _is_makers_own = False
    # It tells accounts apart by itself, so all of a process's adapters share it.
    _accounts = Accounts()

    def __init__(self, client: Client | Callable[[Mapping[str, Any]], Client | Awaitable[Client]]) -> None:
        self.choose = client if callable(client) else None
        self.client = None if callable(client) else self.adopt(client)
        # A user's client may need to read the body: Bedrock, Vertex and Azure put its model in the URL.
        self.encodes_body = False

    @classmethod
    @abstractmethod
    def open_client(cls, access: Access, *, official: bool) -> Client:
        """A new client for an endpoint."""

    @abstractmethod
    def body(self, request: ModelRequest) -> Json:
        """The request in this wire format."""

    @classmethod
    def connect(cls, access: Access, *, official: bool) -> Self:
        """An adapter on a client of its own."""
        try:
            adapter = cls(cls.open_client(access, official=official))
        except Exception as error:  # Such as a proxy or a certificate in the environment that can't be used.
            raise redacted(ModelError("config", f"No client could be made: {told(error)}"), [access.key]) from None
        adapter.encodes_body, adapter._is_makers_own = True, official
        return adapter

    def adds_tools(self, model: str) -> bool:
        """Return whether this model can be given a tool that it has found without losing the prompt cache."""
        return bool(self._is_makers_own and self._takes_added_tools and self._takes_added_tools.match(model))

    def adjusted(self, body: Json, client: Any) -> Json:
        """The whole request, as this client's server needs it."""
        return body

    def fields_for_reasoning(self, request: ModelRequest) -> Json:
        """What to add to `extra` so that a model which reasons anyway shows it, unless the user has said otherwise."""
        return {}

    def adopt(self, client: Any) -> Any:
        """`client`, as this adapter will use it."""
        package = self.stream_class.__module__.partition(".")[0]
        of_this_sdk = any(base.__module__.startswith(f"{package}.") for base in type(client).__mro__)
        if not of_this_sdk or not inspect.iscoroutinefunction(getattr(client, "post", None)):
            wanted = f"an async client of the {package} package"
            raise ConfigError(f"{type(self).__name__} needs {wanted}, not {type(client).__name__}.")
        return client

    async def generate(self, request: ModelRequest, stream: Stream) -> Reply:
        """Make one request, stream its text to `stream`, and return the reply.

        Raises:
            ModelError: The request failed, for any reason. Keys are removed from the message.
        """
        client = self.client
        try:
            client = client or await self.chosen_client(request.context)
            assembler = await self._accounts.exchange(self, client, request, stream)
            return assembler.reply()
        except ModelError as error:
            failure = error
        except Exception as error:
            is_lost = isinstance(error, OSError | TransportError) or isinstance(error.__cause__, TransportError)
            made = ConnectionLostError if is_lost else ModelError
            failure = made("transient", f"The call to the model failed: {told(error)}")
        # Raised out here, it carries no earlier exception, whose text might hold a secret.
        raise redacted(failure, secrets(client))

    async def for_context(self, context: Mapping[str, Any]) -> tuple[Self, str]:
        """This adapter on the one client that its function picks for `context`, and a name for that client's account.

        Raises:
            ModelError: The function failed.
        """
        bound = copy(self)
        try:
            bound.client = client = await self.chosen_client(context)
        except ModelError as error:
            raise redacted(error, ()) from None
        owner = [str(getattr(client, name, None)) for name in ("base_url", "organization", "project", "project_id")]
        # Two clients that hold no key, such as those that sign in through a cloud's roles, may be of two accounts.
        return bound, digest((owner, sorted(filter(None, secrets(client))) or id(client)))

    async def chosen_client(self, context: Mapping[str, Any]) -> Any:
        assert self.choose is not None
        try:
            client = self.choose(context)
            return self.adopt(await client if inspect.isawaitable(client) else client)
        except ModelError:
            raise
        except Exception as error:
            raise ModelError("config", f"The function that picks a client raised {told(error)}") from None

    def payload(self, client: Any, request: ModelRequest, stream: Stream) -> Json:
        if request.web_search and is_bedrock(client):  # A function may have picked the client only now.
            raise ModelError("config", "The agent has WebSearch, but Bedrock has no such tool.")
        if request.strict:
            dialect = strict.ANTHROPIC if self.path.endswith("messages") or "claude" in request.model else strict.OPENAI
            request = strict.for_provider(request, dialect, getattr(stream, "warn", lambda _: None))
        body = self.adjusted(merged(self.body(request), request.settings.extra), client)
        caching.add_markers(body, request, client, is_messages=self.path.endswith("messages"))
        options = {"max_retries": 0, "timeout": timeouts(getattr(stream, "timeout", 0))}
        if not self.encodes_body:
            return {"body": body, "options": options}
        content = to_json(body, inf_nan_mode="null")
        if not request.files:
            return {"content": content, "options": options}
        headers = {"Content-Length": str(len(content))}
        return {"content": sent_once(content, stream), "options": options | {"headers": headers}}

    async def exchange(self, client: Any, request: ModelRequest, assembler: Assembler) -> None:
        try:
            # Only a client of our own, which is one that we encode the body for, tells when a request leaves.
            assembler.meter.client, assembler.meter.is_unsent = client, self.encodes_body
            SENDING.set(assembler.meter)
            opened = await client.post(
                self.path,
                cast_to=object,
                stream=True,
                stream_cls=self.stream_class,
                **self.payload(client, request, assembler.stream),
            )
        except (TypeError, ValueError, ImportError) as error:
            raise ModelError("config", f"The request could not be made: {told(error)}") from None
        except Exception as error:
            show_headers(getattr(error, "response", None), assembler.stream)
            return pass_on(error, assembler)
        chunks, decoder = measured(opened.response, assembler), sse.Decoder()
        try:
            show_headers(opened.response, assembler.stream)
            async with aclosing(batches_of(opened, chunks, decoder, assembler)) as batches:
                await consume(batches, assembler)
                # llama.cpp hangs up after a stream without notice, which would fail the next request.
                if opened.response.headers.get("server") != "llama.cpp":
                    await drain(batches)
        except asyncio.CancelledError:
            # Between two gulps, text waits unread. After a cancel in mid-read, `chunks` is at its end.
            with suppress(Exception):
                async with asyncio.timeout(LAST_LOOK), aclosing(sse.batches(chunks, decoder)) as unread:
                    await consume(unread, assembler)
            raise
        except Exception as error:
            pass_on(error, assembler)
        finally:
            await opened.response.aclose()


async def sent_once(content: bytes, stream: Stream) -> AsyncIterator[bytes]:
    """The SDK would keep plain bytes for as long as the reply takes."""
    for start in range(0, len(content), PIECE):
        yield content[start : start + PIECE]
    getattr(stream, "on_sent", lambda: None)()


def show_headers(response: Any, stream: Stream) -> None:
    if (headers := getattr(response, "headers", None)) and (on_headers := getattr(stream, "on_headers", None)):
        on_headers(headers)


async def consume(batches: Batches, assembler: Assembler) -> None:
    async for batch in batches:
        with assembler.showing_together():
            for event in batch:
                if isinstance(event, dict):
                    assembler.feed(event)
                elif event == sse.DONE:
                    return assembler.done()
                if assembler.ended:
                    return None
    return None


async def drain(batches: Batches) -> None:
    """Read a response to its end, so that its connection can be used again."""
    with suppress(Exception):
        async with asyncio.timeout(LINGER):
            async for _ in batches:
                pass


def batches_of(opened: Any, chunks: AsyncIterator[bytes], decoder: sse.Decoder, assembler: Assembler) -> Batches:
    if "amazon.eventstream" in opened.response.headers.get("content-type", ""):
        return ([event] async for event in opened)  # Bedrock's binary framing is left to the SDK.

    def is_urgent() -> bool:
        # The first output tells the worker's other calls that the provider serves.
        is_in_middle = assembler.meter.written and assembler.stop is None
        return not is_in_middle or getattr(assembler.stream, "watched", True)

    # On any other transport than ours, a pause would put off the reply's end.
    rest = opened.response.extensions.get(REST)
    return sse.batches(in_gulps(chunks, rest, is_urgent) if rest else chunks, decoder)


async def measured(response: Any, assembler: Assembler) -> AsyncIterator[bytes]:
    """Most of a stream's bytes are framing, so they only say when to look at what is kept of it."""
    unchecked = 0
    async for chunk in response.aiter_bytes():
        yield chunk
        if (unchecked := unchecked + len(chunk)) > HELD_LIMIT // 2:
            assembler.check_size()
            unchecked = 0


def pass_on(error: Exception, assembler: Assembler) -> None:
    """Give the assembler an error that the server sent. Raise any other again."""
    response = getattr(error, "response", None)
    if not hasattr(error, "body") or response is None:
        raise error
    assembler.fail(error.body, response.status_code, response.headers)


def merged(body: Json, extra: Mapping[str, Any]) -> Json:
    """`body` with the user's fields. An object, `tools` or `include` adds to what is there, and None removes one."""
    for key, value in extra.items():
        if key in ("tools", "include") and isinstance(value, list | tuple):
            value = [*body.get(key, ()), *value]
        both_objects = isinstance(value, dict) and isinstance(body.get(key), dict)
        body[key] = body[key] | value if both_objects else value
    return {key: value for key, value in body.items() if value is not None}


def told(error: BaseException) -> str:
    cause = f" ({type(error.__cause__).__name__}: {error.__cause__})" if error.__cause__ else ""
    return f"{type(error).__name__}: {error}{cause}"


def secrets(client: Any) -> Iterator[str]:
    if client is None:
        return
    found = [getattr(client, name, None) for name in ("api_key", "auth_token", "access_token", "aws_secret_key")]
    found += [value for name, value in client.default_headers.items() if SECRET_HEADER.search(name.lower())]
    found += [client.base_url.password, *client.base_url.params.values()]
    yield from (secret.removeprefix("Bearer ") for secret in found if isinstance(secret, str))


def ambient_headers(variable: str) -> list[str]:
    """The headers that an SDK would take from `variable`, but for Authorization, which callers replace."""
    names = [line.partition(":")[0].strip() for line in os.environ.get(variable, "").split("\n")]
    return [name for name in names if name.lower() not in ("", "authorization")]

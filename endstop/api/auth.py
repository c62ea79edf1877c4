"""From a request to its `Principal`: by a bearer token, the console's cookie, or the team's own function."""

import base64
import hmac
import inspect
from collections.abc import Awaitable, Callable
from hashlib import sha256

from fastapi import Request
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from endstop.api.errors import RefusedError, log
from endstop.api.principal import Principal, identity_of
from endstop.exceptions import ConfigError

Auth = Callable[[Request], Principal | Awaitable[Principal | None] | None]

COOKIE = "endstop_session"
# As base64, it must fit in a cookie.
LONGEST_TOKEN = 2_900
OPERATOR = Principal("operator")


class Authenticator:
    def __init__(self, auth: Auth | None, token: str | None) -> None:
        if auth is None and token is None:
            raise ConfigError("The API authenticates every request. Give it a `token`, an `auth` function, or both.")
        if auth is not None and not callable(auth):
            raise ConfigError(f"`auth` is a function from a request to a Principal, not {type(auth).__name__}.")
        if token is not None and not is_token(token):
            raise ConfigError(f"A token is 1 to {LONGEST_TOKEN:,} printable ASCII characters, with no spaces.")
        self._auth, self._digest = auth, token and _digest(token)

    async def principal(self, request: Request) -> Principal:
        """Raises `RefusedError` unless the request is from someone, who meant to send it."""
        principal = await self._sender(request)
        # Tabs share their credentials, so one that hasn't heard of a new sign-in would act as the new user.
        if (meant := request.headers.get("x-endstop-principal")) and meant != identity_of(principal):
            raise RefusedError(401, "Someone else has signed in since this page was opened.")
        return principal

    async def _sender(self, request: Request) -> Principal:
        if bearer_of(request):
            return await self._identify(request)
        if token := _from_cookie(request.cookies.get(COOKIE, "")):
            refuse_other_sites(request)
        principal = await (self.principal_of(token, request) if token else self._identify(request))
        # A browser adds cookies and other credentials by itself, but lets no other origin add a header unasked.
        is_browser = "cookie" in request.headers or "origin" in request.headers
        if is_browser and request.method not in ("GET", "HEAD") and request.headers.get("x-endstop") != "1":
            raise RefusedError(403, "With no bearer token, a browser's request needs the header `X-Endstop: 1`.")
        return principal

    async def principal_of(self, token: str, request: Request) -> Principal:
        """As if the request had this bearer token."""
        if not is_token(token):
            raise RefusedError(401, "The token isn't valid.")
        others = [pair for pair in request.scope["headers"] if pair[0] != b"authorization"]
        headers = [*others, (b"authorization", f"Bearer {token}".encode())]
        return await self._identify(Request({**request.scope, "headers": headers}))

    async def _identify(self, request: Request) -> Principal:
        token = bearer_of(request)
        if self._digest and hmac.compare_digest(_digest(token), self._digest):
            return OPERATOR
        if self._auth and (principal := await _ask(self._auth, request)):
            return principal
        raise RefusedError(401, "The token isn't valid." if token else "Send the header `Authorization: Bearer TOKEN`.")


def is_token(token: object) -> bool:
    return isinstance(token, str) and 0 < len(token) <= LONGEST_TOKEN and all("!" <= char <= "~" for char in token)


def bearer_of(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def refuse_other_sites(request: Request) -> None:
    """SameSite lets a cookie go with a request from another port of the same host."""
    if request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise RefusedError(403, "The console's cookie is only for its own pages. Use a bearer token.")


def to_cookie(token: str) -> str:
    return base64.urlsafe_b64encode(token.encode()).decode().rstrip("=")


def _from_cookie(value: str) -> str:
    try:
        return base64.urlsafe_b64decode(f"{value}==").decode()
    except ValueError:
        return ""


def _digest(token: str) -> bytes:
    """Of one length, so that the time of a comparison doesn't tell the token's."""
    return sha256(token.encode()).digest()


async def _ask(auth: Auth, request: Request) -> Principal | None:
    try:
        found: object = auth(request) if inspect.iscoroutinefunction(auth) else await run_in_threadpool(auth, request)
        found = await found if inspect.isawaitable(found) else found
        if not isinstance(found, Principal | None):
            raise TypeError(f"It returned a {type(found).__name__}, and not a Principal or None.")
    except Exception as error:
        if isinstance(error, HTTPException) and error.status_code >= 400:
            raise
        log.exception("The auth function failed.")
        raise RefusedError(503, "The server couldn't check who this request is from. Its log says why.") from None
    return found

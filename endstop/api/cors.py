"""Letting the pages of listed origins call the API, with a bearer token and never with the console's cookie."""

import re
from collections.abc import Collection

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from endstop.exceptions import ConfigError

# As a browser writes it, since any other spelling would never match.
ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")
USUAL_PORT = re.compile(r"http://.*:80|https://.*:443")


def allow(app: FastAPI, origins: Collection[str]) -> None:
    for origin in origins:
        if not (isinstance(origin, str) and ORIGIN.fullmatch(origin)) or USUAL_PORT.fullmatch(origin):
            raise ConfigError(
                "An origin is like https://shop.example or http://localhost:3000: in lower case, and with no path, "
                f"wildcard or default port. {origin!r:.80} isn't one."
            )
    if origins:
        # The cookie is safe from other origins because they can't add `X-Endstop`, and aren't shown the answer to a
        # request that had credentials. So neither may ever be allowed here.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=frozenset(origins),
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("Authorization", "Content-Type", "Last-Event-ID"),
            expose_headers=("Content-Disposition", "Retry-After"),
        )

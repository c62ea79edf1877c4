"""The receivers that a worker may be given, and their names. No message here quotes a URL or a secret."""

import base64
import inspect
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

from endstop.exceptions import ConfigError
from endstop.notifications.records import TYPES, Notification, NotificationType
from endstop.records.data import digest

SECRET_PREFIX = "whsec_"
SECRET_BYTES = range(24, 65)
MAKING_A_SECRET = 'Make one with: echo "whsec_$(openssl rand -base64 32)"'


class Webhook:
    """An address to which a worker posts each `Notification` as JSON, signed as Standard Webhooks says.

    Args:
        secret: `whsec_` and 24 to 64 bytes in Base64. While you rotate it, give a list, and each one signs.
        on: The types that it is sent. By default all.
        name: What the database, logs and metrics call it. By default its host and a digest of the URL. A webhook
            that has a name keeps its undelivered notifications when its URL changes.

    Raises:
        ConfigError: An argument is malformed.
    """

    def __init__(
        self,
        url: str,
        *,
        secret: str | Sequence[str],
        on: Collection[NotificationType] = TYPES,
        name: str | None = None,
    ) -> None:
        default_name = _name_of_url(url)
        if name is not None and not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name)):
            raise ConfigError("A webhook's name is 1 to 64 letters, digits, dots, _ or -.")
        self.name = name or default_name
        self.on = _types(on)
        self._url, self._keys = url, keys_of(secret)

    def __repr__(self) -> str:
        return f"<Webhook {self.name}>"


Receiver = Webhook | Callable[[Notification], object]


def url_and_keys(webhook: Webhook) -> tuple[str, list[bytes]]:
    return webhook._url, webhook._keys  # noqa: SLF001


def by_name(given: object) -> dict[str, Receiver]:
    """Check a worker's `notify`. A name is what makes a receiver the same one on another worker, or after a deploy."""
    if isinstance(given, str | bytes) or not isinstance(given, Collection):
        raise ConfigError("`notify` is a list of webhooks and functions, as in [Webhook(url, secret=...), function].")
    named: dict[str, Receiver] = {}
    for receiver in given:
        name = receiver.name if isinstance(receiver, Webhook) else _name_of_function(receiver)
        if name in named:
            raise ConfigError(f"Two receivers in `notify` are both called {name!r}. Give each a name of its own.")
        named[name] = receiver
    return named


def _name_of_url(url: object) -> str:
    """The digest leaves out the user and the password, so that those can change, and can't be guessed from it."""
    if isinstance(url, str) and url.isprintable() and " " not in url:
        with suppress(ValueError):
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return f"{parts.hostname}-{digest((parts.scheme, parts.port, parts.path, parts.query))[:8]}"
    raise ConfigError("A webhook's URL must be like https://HOST/PATH or http://HOST:PORT/PATH, with no spaces.")


def _name_of_function(function: object) -> str:
    if not callable(function):
        raise ConfigError(
            f"`notify` takes functions, and URLs as Webhook(url, secret=...), but not a {type(function).__name__}."
        )
    called: object = function
    while isinstance(called, partial):
        called = called.func
    owner = called if hasattr(called, "__qualname__") else type(called)
    name = ".".join(filter(None, (getattr(owner, part, None) for part in ("__module__", "__qualname__"))))
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError(f"{name} is a generator, so calling it with a notification would do nothing.")
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(function).bind(None)
    except TypeError:
        raise ConfigError(f"{name} must take one argument, the Notification.") from None
    return name


def _types(on: Collection[NotificationType]) -> tuple[NotificationType, ...]:
    if isinstance(on, str) or not isinstance(on, Collection) or not on or any(each not in TYPES for each in on):
        raise ConfigError(f"A webhook's `on` is a list of any of {', '.join(map(repr, TYPES))}, not {on!r:.80}.")
    return tuple(each for each in TYPES if each in on)


def keys_of(secret: object) -> list[bytes]:
    return [_key(each) for each in (secret if isinstance(secret, list | tuple) and secret else [secret])]


def _key(secret: object) -> bytes:
    """Libraries disagree on what a secret of any other form means, so its signatures wouldn't verify everywhere."""
    if isinstance(secret, str) and secret.startswith(SECRET_PREFIX):
        with suppress(ValueError):
            if len(key := base64.b64decode(secret.removeprefix(SECRET_PREFIX).strip(), validate=True)) in SECRET_BYTES:
                return key
    raise ConfigError(f"A webhook's secret is {SECRET_PREFIX} and then 24 to 64 bytes in Base64. {MAKING_A_SECRET}")

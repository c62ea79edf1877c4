"""Where an MCP server is, and which parts of that are secret. No message here quotes a value."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from endstop.exceptions import ConfigError
from endstop.tools.secrets import is_secret, redact

# A shorter value whose name doesn't look secret is treated as a setting, such as "true" or "v2".
SHORTEST_UNNAMED_SECRET = 8
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Target:
    """Credentials are taken out of all that the server says, and other settings out of errors too."""

    def __init__(self, label: str, named: Sequence[tuple[str, str]], unnamed: Sequence[str]) -> None:
        self._label = label
        values = [*(value for _, value in named), *unnamed]
        credentials = {value for name, value in named if is_secret(name)}
        credentials |= {word for value in values for word in re.findall(r"://[^/:@]*:([^/@]+)@", value)}
        credentials |= {re.sub(r"(?i)^(bearer|basic|token) +", "", value) for value in credentials}
        quoted = {quote(value, safe="", errors="replace") for value in credentials}
        self._credentials = credentials | quoted | set(map(unquote, credentials))
        self._settings = self._credentials | {v for v in values if len(v) >= SHORTEST_UNNAMED_SECRET}

    def __repr__(self) -> str:
        return self._label

    def safe_result(self, text: str) -> str:
        return redact(text, self._credentials)

    def safe_error(self, text: str) -> str:
        return redact(text, self._settings)


class Program(Target):
    def __init__(
        self,
        owner: str,
        command: Sequence[str | os.PathLike[str]],
        env: Mapping[str, str] | None,
        cwd: str | os.PathLike[str] | None,
    ) -> None:
        is_list = isinstance(command, list | tuple) and len(command) > 0
        if not is_list or not all(isinstance(word, str | os.PathLike) for word in command):
            raise ConfigError(f"command= of {owner} is a list of strings: the program, then its arguments.")
        self.program, *self.arguments = (os.fspath(word) for word in command)
        self.env = _strings(env, f"env= of {owner}")
        self.cwd = None if cwd is None else os.fspath(cwd)
        urls = [word for word in self.arguments if "://" in word]
        super().__init__(f"{owner} ({Path(self.program).name})", list(self.env.items()), urls)


class Endpoint(Target):
    def __init__(self, owner: str, url: str, headers: Mapping[str, str] | None) -> None:
        try:
            parts = urlsplit(url)
            if not isinstance(url, str) or parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError
            host = parts.hostname + (f":{parts.port}" if parts.port else "")
        except (ValueError, AttributeError):
            raise ConfigError(f"url= of {owner} must be an http:// or https:// URL.") from None
        self.owner, self.url = owner, url
        self.headers = {name: value.strip() for name, value in _strings(headers, f"headers= of {owner}").items()}
        for name, value in self.headers.items():
            if not (isinstance(name, str) and HEADER_NAME.fullmatch(name)):
                raise ConfigError(f"A header of {owner} has a name that HTTP doesn't allow.")
            if not (value.isascii() and value.isprintable()):
                raise ConfigError(f"Header {name!r} of {owner} has a character that HTTP doesn't allow.")
        named = [*self.headers.items(), *parse_qsl(parts.query)]
        # Some services put the key in the path, or in place of the user's name.
        unnamed = [url, parts.query, parts.username or "", *parts.path.split("/")]
        super().__init__(f"{owner} ({host})", named, unnamed)

    def with_headers(self, headers: object) -> "Endpoint":
        """The same URL, with what a headers function gave."""
        if not isinstance(headers, Mapping):
            raise ConfigError(f"The headers function of {self.owner} gave {type(headers).__name__}, not a dict.")
        return Endpoint(self.owner, self.url, headers)


def _strings(settings: Mapping[str, str] | None, what: str) -> dict[str, str]:
    if not isinstance(settings, Mapping | None):
        raise ConfigError(f"{what} must map names to strings.")
    for name, value in (settings or {}).items():
        if not isinstance(value, str):
            raise ConfigError(f"{name!r} in {what} must be a string, not {type(value).__name__}.")
    return dict(settings or {})

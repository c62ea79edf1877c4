"""`WebSearch`: a tool that the model's provider runs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from endstop.exceptions import ConfigError
from endstop.records.budget import count
from endstop.records.findings import WEB_SEARCH

DOMAIN = re.compile(r"[\w-]+(\.[\w-]+)*(/\S*)?")


@dataclass(frozen=True, kw_only=True)
class WebSearch:
    """Lets the model search the web by its provider's own tool, on the Messages and Responses APIs.

    What it finds is untrusted. The sources of an answer are in the result's `citations`.

    Args:
        max_uses: The most searches in one model call. The agent's `budget` bounds those of a whole run.
        allowed_domains: Search only these, such as "docs.python.org", with their subdomains.

    Raises:
        ConfigError: An argument is malformed.
    """

    name: ClassVar[str] = WEB_SEARCH

    max_uses: int = 10
    allowed_domains: Sequence[str] | None = None

    def __post_init__(self) -> None:
        count(self.max_uses, "The max_uses of WebSearch")
        if (domains := self.allowed_domains) is None:
            return
        # A provider would take an empty list for the whole web.
        if not isinstance(domains, list | tuple) or not domains:
            raise ConfigError(f"allowed_domains is a list of one or more domains, or None: not {domains!r:.80}.")
        for domain in domains:
            if not isinstance(domain, str) or not DOMAIN.fullmatch(domain):
                raise ConfigError(
                    f"{domain!r:.80} in allowed_domains isn't a domain such as 'python.org'. "
                    "Give it with no scheme and no wildcard: its subdomains are included."
                )
        object.__setattr__(self, "allowed_domains", tuple(domains))

"""What a provider ran by itself during a reply, and the sources that the reply cites, in no provider's own form.

All of it is a stranger's text. So each record bounds its fields, and keeps a URL only if it is that of a web page.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, PositiveInt

from endstop.records.data import Data, added, clean, size

WEB_SEARCH = "web_search"
WEB_ADDRESS = re.compile(r"https?://[^\s/\\]", re.IGNORECASE)
LONGEST_URL = 4_000
# In bytes of JSON, for one reply or one result.
CITATIONS_LIMIT = 100_000
CALLS_LIMIT = 200_000


def _web_address(url: str) -> str:
    return url if WEB_ADDRESS.match(url) and url.isprintable() and len(url) <= LONGEST_URL else ""


Url = Annotated[str, AfterValidator(_web_address)]
Title = Annotated[str, AfterValidator(lambda text: " ".join(clean(text[:500]).split()))]
Excerpt = Annotated[str, AfterValidator(lambda text: clean(text[:8_000]))]


class SearchSettings(Data):
    """An agent's `WebSearch`, as its runs record it and as an adapter is given it."""

    max_uses: PositiveInt
    allowed_domains: tuple[str, ...] = ()


class Citation(Data):
    """A source for `text[start:end]`, counted in code points. Both are None if it has no place, as in a typed answer.

    `url` is an http or https address, or is empty if the source has none. `quote` has the words of the source that
    were cited, if the provider tells them. All three texts are untrusted.
    """

    url: Url
    title: Title = ""
    start: int | None = None
    end: int | None = None
    quote: Excerpt = ""

    def moved(self, by: int) -> "Citation":
        """Return this citation for a text that has so many more characters before it."""
        if self.start is None or self.end is None:
            return self
        return self.model_copy(update={"start": self.start + by, "end": self.end + by})


class Source(Data):
    """A page that a provider's tool found or read."""

    url: Url
    title: Title = ""


class Gathered(Data):
    """For a retry or a fork: the sources that earlier replies `cited`, and the pages that their provider `found`."""

    cited: tuple[Citation, ...] = ()
    found: tuple[Citation, ...] = ()


class ProviderCall(Data):
    """A use of a tool that the provider ran by itself, such as a search. `arguments` is JSON, cut if it is long.

    `output` is the start of what can be read of its result, or else why it failed. One that is "unfinished" comes again
    under the same `id`, in the reply that has its result. It may need its `container` for that.
    """

    id: str = ""
    tool: Title
    arguments: Excerpt = "{}"
    status: Literal["ok", "failed", "unfinished"] = "ok"
    sources: tuple[Source, ...] = ()
    output: Excerpt = ""
    container: str = added("")


def pages(calls: Iterable[ProviderCall]) -> Iterator[Citation]:
    return (Citation(url=each.url, title=each.title) for call in calls for each in call.sources)


def unplaced(citations: Iterable[Citation]) -> tuple[Citation, ...]:
    """Each source once, with no place in a text."""
    first: dict[str, Citation] = {}
    for each in citations:
        first.setdefault(each.url or each.title, each.model_copy(update={"start": None, "end": None}))
    return bounded_citations(first.values())


def bounded_citations(citations: Iterable[Citation]) -> tuple[Citation, ...]:
    """If they are too large the quotes go first, and only then the last of them."""
    kept = tuple(citations)
    if size(kept) > CITATIONS_LIMIT:
        kept = tuple(each.model_copy(update={"quote": ""}) for each in kept)
    while size(kept) > CITATIONS_LIMIT:
        kept = kept[: len(kept) * 9 // 10]
    return kept


def bounded_calls(calls: Iterable[ProviderCall]) -> tuple[ProviderCall, ...]:
    """A call for which there is no room still says what ran."""
    kept, room = [], CALLS_LIMIT
    for call in calls:
        room -= size(call)
        kept.append(call if room > 0 else ProviderCall(id=call.id[:100], tool=call.tool[:64], status=call.status))
    return tuple(kept[:500])

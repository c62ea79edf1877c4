"""Which files an API takes, and a message's text and files as the parts that go on the wire."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from endstop.records.files import PDF, TEXT, FileRef, in_order

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class FileLimits:
    """The pictures and PDFs that an adapter can send, as its attribute `file_limits`. One without it is sent none.

    Sizes are bytes before base64. An image counts as one page. A picture that is over a limit is scaled down or
    converted for this adapter. Documents reach every adapter as text.
    """

    media_types: Sequence[str] = ("image/png", "image/jpeg", "image/gif", "image/webp", PDF)
    largest_image: float = math.inf
    largest_total: float = math.inf
    most_pages: float = math.inf
    # Beyond so many images in a request, none may have a side of more than so many pixels.
    crowded_side: tuple[float, float] = (math.inf, math.inf)

    def refusal(self, file: FileRef, beside: Sequence[FileRef]) -> str | None:
        """Return why `file` can't join these in one request, or None if it can."""
        if file.media_type not in (*self.media_types, TEXT):
            return (
                f"This model's adapter takes {', '.join(self.media_types) or 'no files'}, and it is {file.media_type}."
            )
        if file.media_type not in (PDF, TEXT) and file.size > self.largest_image:
            return f"It takes {file.size:,} bytes, and this API's limit for an image is {self.largest_image:,}."
        # These words leave out the request's totals, so that a run doesn't warn of the same file anew in each round.
        files = (file, *beside)
        if sum(each.size for each in files) > self.largest_total:
            return f"The request's files would take more than this API's limit of {self.largest_total:,} bytes."
        if sum(each.pages for each in files if each.media_type != TEXT) > self.most_pages:
            return f"The request would have more than this API's limit of {self.most_pages:,} pages and images."
        sides, (many, longest) = [each.side for each in files if each.side], self.crowded_side
        if len(sides) > many and max(sides) > longest:
            return f"With over {many} images in a request, this API takes none of over {longest:,} pixels a side."
        return None


NO_FILES = FileLimits(media_types=())
# Anthropic counts base64: 10 MB an image, and 32 MB a request, of which some is left for text.
ANTHROPIC = FileLimits(largest_image=7_500_000, largest_total=23_000_000, most_pages=600, crowded_side=(20, 2_000))
# The clouds take 5 MB an image. Bedrock takes 20 MB a request, and Vertex 30.
BEDROCK = replace(ANTHROPIC, largest_image=3_750_000, largest_total=14_000_000)
VERTEX = replace(ANTHROPIC, largest_image=3_750_000, largest_total=21_500_000)
OPENAI = FileLimits(largest_total=50_000_000, most_pages=1_500)
GEMINI = FileLimits(media_types=("image/png", "image/jpeg", "image/webp", PDF), largest_total=50_000_000)

# Claude takes only 100 pages and images where its window is 200,000 tokens, as it is before version 4.6.
SMALL_WINDOW = re.compile(r"claude-(3|[a-z]+-4(?![-.][6-9]\b))")


def limits_of(adapter: object, model: str) -> FileLimits:
    """What `model` takes through this adapter, whose client must have been chosen already.

    A built-in adapter's `file_limits` are only those of its wire format. The model, and the cloud that its client
    leads to, may allow less. Limits that a user has set stand as they are.
    """
    limits: FileLimits = getattr(adapter, "file_limits", NO_FILES)
    if limits is OPENAI and "claude" not in model:
        return GEMINI if "gemini" in model else OPENAI
    if limits is not OPENAI and limits is not ANTHROPIC:
        return limits
    client = getattr(adapter, "client", None)
    # The class tells a cloud's client behind a proxy, and the address tells a plain client that leads to a cloud.
    signs = " ".join([host_of(client), *(each.__name__.lower() for each in type(client).__mro__)])
    if "bedrock" in signs:
        limits = BEDROCK
    elif re.search(r"vertex|googlecloud|googleapis\.com", signs) or limits is OPENAI:  # A gateway may use any cloud.
        limits = VERTEX
    return replace(limits, most_pages=100) if SMALL_WINDOW.search(model) else limits


def host_of(client: object) -> str:
    return urlsplit(str(getattr(client, "base_url", ""))).hostname or ""


def parts(text: str, files: Sequence[FileRef], text_type: str, of_file: Callable[[FileRef], Json]) -> list[Json]:
    ordered = in_order(text, files)
    return [{"type": text_type, "text": part} if isinstance(part, str) else of_file(part) for part in ordered]


def data_uri(file: FileRef, encoded: str) -> str:
    return f"data:{file.media_type};base64,{encoded}"


def pdf_name(file: FileRef) -> str:
    """OpenAI tells a file's kind by its name."""
    return file.name if file.name.endswith(".pdf") else f"{file.name}.pdf"

"""Which files an API takes, and a message's text and files as the parts that go on the wire."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from endstop.records.files import PDF, FileRef, MediaType, in_order

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class FileLimits:
    """The files that an adapter can send, as its attribute `file_limits`. An adapter without one is sent none.

    Sizes are bytes before base64. An image counts as one page.
    """

    media_types: Sequence[str] = get_args(MediaType)
    largest_image: float = math.inf
    largest_total: float = math.inf
    most_pages: float = math.inf
    # Beyond so many images in a request, none may have a side of more than so many pixels.
    crowded_side: tuple[float, float] = (math.inf, math.inf)

    def refusal(self, file: FileRef, beside: Sequence[FileRef]) -> str | None:
        """Return why `file` can't join these in one request, or None if it can."""
        if file.media_type not in self.media_types:
            return (
                f"This model's adapter takes {', '.join(self.media_types) or 'no files'}, and it is {file.media_type}."
            )
        if file.media_type != PDF and file.size > self.largest_image:
            return f"It takes {file.size:,} bytes, and this API's limit for an image is {self.largest_image:,}."
        if (size := sum(each.size for each in (file, *beside))) > self.largest_total:
            return f"The request's files would take {size:,} bytes, and this API's limit is {self.largest_total:,}."
        if (pages := sum(each.pages for each in (file, *beside))) > self.most_pages:
            return f"The request would have {pages:,} pages and images, and this API's limit is {self.most_pages:,}."
        sides, (many, longest) = [each.side for each in (file, *beside) if each.side], self.crowded_side
        if len(sides) > many and max(sides) > longest:
            return f"With over {many} images in a request, this API takes none of over {longest:,} pixels a side."
        return None


NO_FILES = FileLimits(media_types=())
# Anthropic counts base64: 10 MB an image, and 32 MB a request, of which some is left for text.
ANTHROPIC = FileLimits(largest_image=7_500_000, largest_total=23_000_000, most_pages=600, crowded_side=(20, 2_000))
OPENAI = FileLimits(largest_total=50_000_000)


def parts(text: str, files: Sequence[FileRef], text_type: str, of_file: Callable[[FileRef], Json]) -> list[Json]:
    ordered = in_order(text, files)
    return [{"type": text_type, "text": part} if isinstance(part, str) else of_file(part) for part in ordered]


def data_uri(file: FileRef, encoded: str) -> str:
    return f"data:{file.media_type};base64,{encoded}"


def pdf_name(file: FileRef) -> str:
    """OpenAI tells a file's kind by its name."""
    return file.name if file.name.endswith(".pdf") else f"{file.name}.pdf"

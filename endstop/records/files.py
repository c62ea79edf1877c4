"""Files as a history holds them: by reference."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Final, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from endstop.records.data import Data

MediaType = Literal["image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"]
PDF: Final = "application/pdf"
LONGEST_NAME = 120


class FileRef(Data):
    """An image or a PDF in the artifact store. `id` is the hash of its bytes, and `tokens` is an estimate.

    `side` is an image's longer side in pixels. A message's text has `[file: NAME]` where the file stands.
    """

    id: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    name: Annotated[str, Field(max_length=LONGEST_NAME)]
    media_type: MediaType
    size: PositiveInt
    tokens: PositiveInt
    pages: PositiveInt = 1
    side: NonNegativeInt = 0


class InlineFile(Data):
    """A small file that came with a run's input, as a data URI. It has yet to be checked and stored."""

    file: str
    name: Annotated[str, Field(min_length=1, max_length=LONGEST_NAME)] = "attachment"


def label(name: str) -> str:
    return f"[file: {name}]"


def in_order(text: str, files: Sequence[FileRef]) -> Iterator[str | FileRef]:
    """A message's parts. Each file follows its label, or comes last if the label has been cut from the text."""
    for file in files:
        before, found, text = text.partition(label(file.name))
        yield before + found if found else f"{before}\n{label(file.name)}".lstrip("\n")
        yield file
    if text.strip():
        yield text


def without_labels(text: str, names: Sequence[str]) -> str:
    for name in names:
        before, found, after = text.rpartition(label(name))
        text = before + after if found else text
    return text

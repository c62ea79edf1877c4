"""Files as a history holds them: by reference."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Final, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from endstop.records.data import Data, added

MediaType = Literal["image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf", "text/plain"]
PDF: Final = "application/pdf"
TEXT: Final = "text/plain"
LONGEST_NAME = 120


class FileRef(Data):
    """A picture, a PDF or a document's text in the artifact store, as it was made fit for a model.

    `id` is the hash of its bytes, `tokens` is an estimate, and `side` is a picture's longer side in pixels. A message's
    text has `[file: NAME]` where the file stands. One `File` may become several, such as the pages of a TIFF or the
    attachments of an e-mail. Each of those has the name of that `File` in `part_of`.
    """

    id: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    name: Annotated[str, Field(max_length=LONGEST_NAME)]
    media_type: MediaType
    size: PositiveInt
    tokens: PositiveInt
    pages: PositiveInt = 1
    side: NonNegativeInt = 0
    part_of: Annotated[str, Field(max_length=LONGEST_NAME)] = added("")


class InlineFile(Data):
    """A small file that came with a run's input, as a data URI. It has yet to be checked and stored."""

    file: str
    name: Annotated[str, Field(min_length=1, max_length=LONGEST_NAME)] = "attachment"


def label(name: str) -> str:
    return f"[file: {name}]"


def as_given(files: Sequence[FileRef]) -> list[tuple[str, list[FileRef]]]:
    """The name of each file as it was given, which is the one in its label, with all that was made of it."""
    given: list[tuple[str, list[FileRef]]] = []
    for file in files:
        # Two files may have the same name. The second begins where the name of a part comes again.
        if given and file.part_of == given[-1][0] and all(file.name != part.name for part in given[-1][1]):
            given[-1][1].append(file)
        else:
            given.append((file.part_of or file.name, [file]))
    return given


def in_order(text: str, files: Sequence[FileRef]) -> Iterator[str | FileRef]:
    """A message's parts. Each file follows its label, or comes last if the label has been cut from the text."""
    for name, parts in as_given(files):
        before, found, text = text.partition(label(name))
        lead = before + found if found else f"{before}\n{label(name)}".lstrip("\n")
        for part in parts:
            yield f"{lead}\n{label(part.name)}" if part.part_of else lead
            yield part
            lead = ""
    if text.strip():
        yield text


def with_documents(text: str, files: Sequence[FileRef], read: Mapping[str, str]) -> tuple[str, tuple[FileRef, ...]]:
    """A message's text with each document's own after its label, and the other files. `read` has those texts, by id."""
    pieces, others = [], []
    for part in in_order(text, files):
        if isinstance(part, str):
            pieces.append(part)
        elif part.media_type == TEXT:
            pieces.append(f"\n{read[part.id]}\n[end of file: {part.name}]")
        else:  # It has a label of its own in the text now.
            others.append(part.model_copy(update={"part_of": ""}))
    return "".join(pieces), tuple(others)


def without_labels(text: str, names: Sequence[str]) -> str:
    for name in names:
        before, found, after = text.rpartition(label(name))
        text = before + after if found else text
    return text

"""The files within a file: an e-mail's attachments, and the pictures in a document."""

from collections.abc import Callable

from endstop.files.decoding.allowance import Allowance
from endstop.files.decoding.parts import (
    LONGEST_TEXT,
    MOST_BYTES,
    MOST_PARTS,
    TEXT,
    Part,
    UnusableError,
    cause_of,
    text_part,
)

# Takes a file's bytes and its name.
Opener = Callable[[bytes, str], list[Part]]

# A document may have hundreds of pictures, and its text is what matters.
MOST_PICTURES = 20


class Enclosed:
    """Gathers them while the outer file is read. One that can't be used becomes a note, and spoils none of the rest."""

    def __init__(self, open_file: Opener, allowance: Allowance) -> None:
        self._open_file, self._allowance = open_file, allowance
        self._parts: list[Part] = []
        self._names: set[str] = set()
        self._pictures: dict[bytes, str] = {}
        self._text_size = 0

    def attachment(self, data: bytes, name: str) -> str:
        """Return what stands for it in the outer file's text, which is its own text if it has any."""
        shown = self._unique(name)
        if isinstance(parts := self._opened(data, name), str):
            return f"[attachment: {shown}] is not shown. {parts}"
        self._parts += (part.within(shown) for part in parts if part.media_type != TEXT)
        texts = [f"\n{part.data.decode()}\n[end of attachment: {shown}]" for part in parts if part.media_type == TEXT]
        return "".join([f"[attachment: {shown}]", *texts])

    def picture(self, data: bytes) -> str:
        """Return what stands for it in the text. One that comes again, as a logo does, is shown once."""
        if data not in self._pictures:
            name = f"picture {len(self._pictures) + 1}"
            parts = self._opened(data, "") if len(self._pictures) < MOST_PICTURES else ""
            pictures = [part.within(name) for part in parts if isinstance(part, Part) and part.width]
            self._parts += pictures
            self._pictures[data] = f"[{name}]" if pictures else f"[{name}, not shown]"
        return self._pictures[data]

    def after(self, text: str) -> list[Part]:
        """All the parts of the outer file, whose own text this is."""
        return [text_part(text), *self._parts]

    def _opened(self, data: bytes, name: str) -> list[Part] | str:
        """Its parts, or else a sentence that says why it has none."""
        if not data:
            return "It is empty."
        try:
            parts = self._open_file(data, name)
        except UnusableError as error:
            return str(error)
        except MemoryError:
            if self._allowance.limits == "brief":
                raise
            return "Opening it takes too much memory."
        except Exception as error:
            return f"It is corrupt or cut short: {cause_of(error)}"
        text_size = self._text_size + sum(len(part.data) for part in parts if part.media_type == TEXT)
        held = [*self._parts, *(part for part in parts if part.media_type != TEXT)]
        # Half of the room for text is kept for the outer file's own.
        if len(held) >= MOST_PARTS or text_size > LONGEST_TEXT / 2 or sum(len(each.data) for each in held) > MOST_BYTES:
            return "There is no room for it beside the others."
        self._text_size = text_size
        return parts

    def _unique(self, name: str) -> str:
        name = "".join(filter(str.isprintable, name))[-60:] or "unnamed"
        unique, number = name, 1
        while unique in self._names:
            unique = f"{name} ({(number := number + 1)})"
        self._names.add(unique)
        return unique

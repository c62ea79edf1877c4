"""What decoding a file gives, and how it fails."""

from dataclasses import dataclass, replace

PDF, TEXT = "application/pdf", "text/plain"
# What one file may become. A message can hold no more files than this, and a request no more bytes.
MOST_PARTS, MOST_BYTES = 100, 50_000_000
# In bytes. It is about a million tokens, which fills the largest window.
LONGEST_TEXT = 4_000_000


class UnusableError(Exception):
    """The file may be whole, but no model can be shown it. The message is a sentence that says why."""


@dataclass(frozen=True)
class Part:
    """A picture, a PDF or text in UTF-8. `name` tells it from the file's other parts, and is empty for the main one."""

    media_type: str
    data: bytes
    name: str = ""
    width: int = 0
    height: int = 0
    pages: int = 1

    def within(self, name: str) -> "Part":
        """This part, as one of the attachment or the page that has this name."""
        return replace(self, name=f"{name}, {self.name}" if self.name else name)


def text_part(text: str) -> Part:
    data = text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "").strip("\n\x1a").encode(errors="replace")
    if len(data) > LONGEST_TEXT:
        raise too_much_text()
    return Part(TEXT, data if data.strip() else b"[There is no text in this file.]")


def too_much_text() -> UnusableError:
    return UnusableError(f"Its text takes over {LONGEST_TEXT:,} bytes, which is more than a model can read. Split it.")


def cause_of(error: Exception) -> str:
    """Each decoder has errors of its own, and some of them quote the file's bytes at length."""
    return str(error).partition("\\x")[0][:300] or type(error).__name__

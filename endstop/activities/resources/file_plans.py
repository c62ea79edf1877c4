"""Which of a transcript's files one request has, and how small its pictures must be.

This goes by the limits of the model that is being called, and changes nothing in the transcript. So a fallback or a
handoff gets all that its own model takes. Pictures are scaled down before any file is left out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from endstop.models.attachments import FileLimits
from endstop.records.files import PDF, TEXT, FileRef, MediaType
from endstop.records.messages import Message, Turn, UserMessage, files_of

# The sizes to which pictures are shrunk to make room, in bytes. There are few, so that most requests begin as the last
# one did. The smaller ones cost detail, and are used only where the task's own pictures don't fit otherwise.
SIZES, LAST_SIZES = (math.inf, 2_000_000, 1_000_000, 500_000), (250_000, 125_000)
DRAWN: tuple[MediaType, ...] = ("image/png", "image/jpeg")

# The index of a file's message, and its own among that message's files.
Place = tuple[int, int]


class Form(NamedTuple):
    """A stored file, and the most that is sent of it. If those are equal, it is sent as it is."""

    stored: FileRef
    sent: FileRef


@dataclass
class Plan:
    """Both are in order of importance: the files of the message `task` come first, and then the newest."""

    task: int | None
    taken: dict[Place, Form] = field(default_factory=dict)
    # With the reason for each.
    left_out: dict[Place, str] = field(default_factory=dict)


def plan(messages: Sequence[Message], limits: FileLimits) -> Plan:
    tasks = [at for at, each in enumerate(messages) if isinstance(each, UserMessage) and each.origin == "task"]
    made = Plan(tasks[-1] if tasks else None)
    order = sorted(range(len(messages)), key=lambda at: (at != made.task, -at))
    files = {(at, number): file for at in order for number, file in enumerate(files_of(messages[at]))}
    many, crowded = limits.crowded_side
    side = crowded if sum(file.side > 0 for file in files.values()) > many else math.inf

    def fits(size: float, wanted: Sequence[FileRef]) -> bool:
        return sum(_within(file, limits, side, size).size for file in wanted) <= limits.largest_total

    needed = files_of(messages[made.task]) if made.task is not None else ()
    size = next((each for each in SIZES if fits(each, list(files.values()))), None)
    size = size or next((each for each in (SIZES[-1], *LAST_SIZES) if fits(each, needed)), SIZES[-1])
    sent = [_within(file, limits, side, size) for file in files.values()]
    # Nearly always they all fit, which is quicker to learn at once than file by file.
    all_fit = not (sent and limits.refusal(sent[0], sent[1:])) and not any(limits.refusal(each, ()) for each in sent)
    for (place, stored), file in zip(files.items(), sent, strict=True):
        if not all_fit and (why := limits.refusal(file, [form.sent for form in made.taken.values()])):
            made.left_out[place] = why
        else:
            made.taken[place] = Form(stored, file)
    return made


def end_of_stale_turns(messages: Sequence[Message], limits: FileLimits, now: Plan) -> int:
    """The turns before this index were written over other files than they follow now, which voids their signatures."""
    if not now.left_out and all(form.sent == form.stored for form in now.taken.values()):
        return 0
    has_news = True
    for at in reversed(range(len(messages))):
        message = messages[at]
        if has_news and isinstance(message, Turn) and message.native:
            if plan(messages[:at], limits).taken != {place: form for place, form in now.taken.items() if place[0] < at}:
                return at + 1
            has_news = False
        has_news = has_news or bool(files_of(message)) or isinstance(message, UserMessage)
    return 0


def _within(file: FileRef, limits: FileLimits, side: float, size: float) -> FileRef:
    """The most that a picture may be, if it has to be drawn anew for this request."""
    size = min(size, limits.largest_image, limits.largest_total)
    is_taken = file.media_type in limits.media_types
    if file.media_type in (PDF, TEXT) or (is_taken and file.size <= size and file.side <= side):
        return file
    if not (drawn := [each for each in DRAWN if each in limits.media_types]):
        return file
    # Another format may need more bytes for the same picture.
    size = min(size, max(2 * file.size, 200_000))
    return file.model_copy(update={"media_type": drawn[0], "size": int(size), "side": int(min(file.side, side))})

"""Ids in paths. A server decodes `%2F` before routing, which would make `a%2Fresult` the result of run `a`."""

from typing import Annotated
from urllib.parse import unquote

from fastapi import Path, Query
from pydantic import AfterValidator
from starlette.types import Scope

# Use this for each parameter of a path, since `split` leaves its slashes and percent signs encoded.
Segment = Annotated[str, Path(description="Percent-encoded, slashes too."), AfterValidator(lambda text: unquote(text))]
# With this beside a conversation's id, a route is about one turn.
MessageId = Annotated[str | None, Query(max_length=200, description="In a conversation, a message's id.")]


def split(scope: Scope) -> tuple[str, str]:
    """The prefix at which the app is mounted, and the path below it, in which a slash only ever divides segments."""
    path, root = scope["path"], scope.get("root_path", "")
    prefix = root if f"{path}/".startswith(f"{root}/") else ""
    below = path.removeprefix(prefix)
    segments: list[str] = []
    length = 0
    for raw in reversed((scope.get("raw_path") or b"").decode("latin-1").split("/")):
        if length >= len(below):
            break
        segments.append(segment := unquote(raw))
        length += len(segment) + 1
    segments = ["", *reversed(segments)]
    if "/".join(segments) != below:  # Something in front of us has rewritten the path.
        segments = below.split("/")
    return prefix, "/".join(each.replace("%", "%25").replace("/", "%2F") for each in segments)

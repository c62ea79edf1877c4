"""`read_artifact`: the rest of a result that was too large to show."""

import itertools
import re
from functools import partial
from typing import Annotated

from pydantic import Field

from endstop.artifacts import KEY, Artifacts
from endstop.artifacts.errors import StoreError
from endstop.artifacts.progress import LONGEST_TRANSFER
from endstop.threads import COMPUTING
from endstop.tools.base import Tool, ToolError
from endstop.tools.function import tool
from endstop.tools.pages import fill_page, head

MOST_HITS = 20
CONTEXT = 120


def artifact_reader(store: Artifacts) -> Tool:
    """The built-in tool that pages through or searches the results in `store`."""

    @tool(read_only=True, timeout=LONGEST_TRANSFER)  # A dead store fails by itself, and much sooner.
    async def read_artifact(
        artifact: str,
        offset: Annotated[int, Field(ge=0)] = 0,
        search: Annotated[str, Field(max_length=200)] | None = None,
    ) -> str:
        """Read a page of a tool result that was too large to show, or search it.

        Args:
            artifact: The id given with the excerpt.
            offset: The character to start at.
            search: Plain text to find, in any letter case.
        """
        if not KEY.fullmatch(artifact):
            raise ToolError("An artifact's id is 32 hex digits. Copy it from the excerpt.")
        try:
            text = await store.get_text(artifact)
        except StoreError as error:
            raise ToolError(str(error)) from error
        if text is None:
            raise ToolError(f"There is no artifact {artifact}: it has expired, or is on another worker.")
        if offset and offset >= len(text):
            raise ToolError(f"Offset {offset} is past the end: the artifact has {len(text)} characters.")
        return await COMPUTING.run(partial(_hits, text, search, offset)) if search else _page(text, offset)

    return read_artifact


def _page(text: str, offset: int) -> str:
    page = head(text[offset:])
    end = offset + len(page)
    onward = f"Next offset: {end}." if end < len(text) else "This is the end."
    return f"[Characters {offset} to {end} of {len(text)}. {onward}]\n{page}"


def _hits(text: str, search: str, offset: int) -> str:
    matches = re.compile(re.escape(search), re.IGNORECASE).finditer(text, offset)
    hits = list(itertools.islice(matches, MOST_HITS + 1))
    if not hits:
        return f"[No hits in characters {offset} to {len(text)}.]"
    shown, _ = fill_page(
        f"offset {hit.start()}: {text[max(hit.start() - CONTEXT, 0) : hit.end() + CONTEXT]}" for hit in hits[:MOST_HITS]
    )
    more = len(shown) < len(hits)
    onward = f"There are more. Next offset: {hits[len(shown)].start()}." if more else "There are no more."
    return "\n".join([f"[Hits: {len(shown)}, in {len(text)} characters. {onward}]", *shown])

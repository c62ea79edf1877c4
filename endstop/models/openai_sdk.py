"""What the two wire formats of the `openai` package share."""

import re

from openai import AsyncOpenAI, AsyncStream, Omit, omit

from endstop.models.endpoints import Access
from endstop.models.sdk import NO_KEY, SdkAdapter, ambient_headers

OPENAI_MODEL = re.compile(r"gpt-\d|o\d+($|-)")


class OpenAIAdapter(SdkAdapter[AsyncOpenAI]):
    stream_class = AsyncStream[object]

    @classmethod
    def open_client(cls, access: Access, *, official: bool) -> AsyncOpenAI:
        key = access.key or NO_KEY
        headers: dict[str, str | Omit] = {}
        if not official:
            withheld = ["OpenAI-Organization", "OpenAI-Project", *ambient_headers("OPENAI_CUSTOM_HEADERS")]
            headers = {name: omit for name in withheld if name.lower() != "authorization"}
            headers["Authorization"] = f"Bearer {key}"
        return AsyncOpenAI(base_url=access.base_url, api_key=key, default_headers=headers)  # type: ignore[arg-type]

"""What the two wire formats of the `openai` package share."""

import re
from typing import Any

from openai import AsyncOpenAI, AsyncStream, DefaultAsyncHttpxClient, omit

from endstop.models.attachments import OPENAI
from endstop.models.connection import model_client_options
from endstop.models.endpoints import Access
from endstop.models.sdk import SdkAdapter, ambient_headers

OPENAI_MODEL = re.compile(r"gpt-\d|o\d+($|-)")


class OpenAIAdapter(SdkAdapter[AsyncOpenAI]):
    stream_class = AsyncStream[object]
    file_limits = OPENAI

    @classmethod
    def open_client(cls, access: Access, *, official: bool) -> AsyncOpenAI:
        headers: dict[str, Any] = {}
        if not official:
            withheld = ["OpenAI-Organization", "OpenAI-Project", *ambient_headers("OPENAI_CUSTOM_HEADERS")]
            headers = dict.fromkeys(withheld, omit) | {"Authorization": f"Bearer {access.key}"}
        http = DefaultAsyncHttpxClient(**model_client_options(access.base_url))
        return AsyncOpenAI(base_url=access.base_url, api_key=access.key, default_headers=headers, http_client=http)

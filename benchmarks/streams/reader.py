"""One reader of a stream, which counts what it didn't get exactly once."""

import json
import time
from collections import Counter, defaultdict
from datetime import datetime
from typing import Any

import aiohttp


class Reader:
    """The lags are in seconds: of each piece of text since the provider sent it, and of each event since its time."""

    def __init__(self) -> None:
        self.text_lags: list[float] = []
        self.event_lags: list[float] = []
        self.wrong_texts = 0
        # Replies that had ended before any of their live text was sent. `model_replied` then has it all.
        self.late_replies = 0
        self._cursors: Counter[int] = Counter()
        self._texts: defaultdict[int, str] = defaultdict(str)

    def lost(self, last_cursor: int) -> int:
        return sum(cursor not in self._cursors for cursor in range(1, last_cursor + 1))

    @property
    def repeated(self) -> int:
        return self._cursors.total() - len(self._cursors)

    async def read(self, response: aiohttp.ClientResponse) -> None:
        async with response:
            async for line in response.content:
                if line.startswith(b"data: "):
                    self._take(json.loads(line[6:]), time.time())

    def _take(self, event: dict[str, Any], now: float) -> None:
        step = event["step"]
        if event["type"] == "text_delta":
            self.wrong_texts += event["offset"] != len(self._texts[step])
            self._texts[step] += event["text"]
            self.text_lags += [now - float(sent) for sent in event["text"].split()]
            return
        self._cursors[event["cursor"]] += 1
        self.event_lags.append(now - datetime.fromisoformat(event["time"]).timestamp())
        if event["type"] == "model_replied":
            self.late_replies += not self._texts[step]
            self.wrong_texts += self._texts[step] not in ("", event["turn"]["text"])

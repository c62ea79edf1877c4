"""A scripted Chat Completions provider that takes a model's time, and is lean enough to stream to hundreds of runs.

A run's prompt is its script: see `Job`. A request that isn't streamed takes as long, and is answered whole.
"""

import asyncio
import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, Self

from benchmarks.support import child

WORD = "word "
ENDLESS = -1


@dataclass(frozen=True)
class Job:
    """Each reply takes its seconds. All but the last call `tool`. With `ENDLESS` seconds the text never stops."""

    name: str
    replies: tuple[float, ...]
    chunks_a_second: int = 20
    tool: str = "read_page"

    @property
    def prompt(self) -> str:
        return f"Job {self.name} takes {','.join(map(str, self.replies))} at {self.chunks_a_second} with {self.tool}."

    @classmethod
    def of(cls, text: str) -> Self:
        """The last in `text`, since each message of a conversation has its own."""
        name, replies, pace, tool = re.findall(r"Job (\S+) takes (\S+) at (\d+) with (\w+)\.", text)[-1]
        return cls(name, tuple(map(float, replies.split(","))), int(pace), tool)


class Arrival(NamedTuple):
    """`results` are the starts of the tool results that the request held."""

    job: str
    time: float
    status: int
    results: list[str]
    is_streamed: bool


class Provider:
    """The benchmark's question is a number of seconds for which to answer 503, or None. The answer is the log."""

    def __init__(self) -> None:
        self.log: list[Arrival] = []
        self._down_until = 0.0

    def answer(self, down_for: float | None) -> list[Arrival]:
        if down_for:
            self._down_until = time.time() + down_for
        return self.log

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(re.search(rb"(?i)content-length: *(\d+)", head)[1]))
                await self._reply(Job.of(body.decode()), json.loads(body), writer)
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def _reply(self, job: Job, request: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        results = [str(each["content"])[:40] for each in request["messages"] if each["role"] == "tool"]
        status = 503 if time.time() < self._down_until else 200
        self.log.append(Arrival(job.name, time.time(), status, results, bool(request.get("stream"))))
        if status != 200:
            return writer.write(_whole(status, {"error": {"message": "The service is unavailable."}}))
        seconds, is_last = job.replies[len(results)], len(results) == len(job.replies) - 1
        chunks = max(1, round(seconds * job.chunks_a_second))
        arguments = json.dumps({"number": len(results) + 1, "size": 4096} if job.tool == "read_page" else {})
        call = {
            "index": 0,
            "id": f"c{len(results)}",
            "type": "function",
            "function": {"name": job.tool, "arguments": arguments},
        }
        calls, stop = ({}, "stop") if is_last else ({"tool_calls": [call]}, "tool_calls")
        usage = {"prompt_tokens": 100, "completion_tokens": chunks, "total_tokens": 100 + chunks}
        if not request.get("stream"):
            await asyncio.sleep(seconds)
            message = {"role": "assistant", "content": WORD * chunks} | calls
            return writer.write(_whole(200, _event("chat.completion", {"message": message}, stop) | {"usage": usage}))
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
        piece = chunk_of({"role": "assistant", "content": WORD * (10_000 if seconds == ENDLESS else 1)})
        for due in _times(seconds, chunks):
            writer.write(piece)
            await writer.drain()
            await asyncio.sleep(due - time.monotonic())
        writer.write(chunk_of(calls) + chunk_of({}, stop, usage=usage) + frame_of(b"[DONE]") + b"0\r\n\r\n")
        return None


def _times(seconds: float, chunks: int) -> Iterator[float]:
    began = time.monotonic()
    return (0 for _ in count()) if seconds == ENDLESS else (began + seconds * n / chunks for n in range(1, chunks + 1))


def _event(kind: str, choice: dict[str, Any], stop: str | None) -> dict[str, Any]:
    choices = [{"index": 0, "finish_reason": stop} | choice]
    return {"id": "reply", "object": kind, "created": 1, "model": "local", "choices": choices}


def chunk_of(delta: dict[str, Any], stop: str | None = None, **more: Any) -> bytes:
    return frame_of(json.dumps(_event("chat.completion.chunk", {"delta": delta}, stop) | more).encode())


def frame_of(data: bytes) -> bytes:
    return b"%x\r\ndata: %s\n\n\r\n" % (len(data) + 8, data)


def _whole(status: int, body: object) -> bytes:
    data = json.dumps(body).encode()
    return b"HTTP/1.1 %d -\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (
        status,
        len(data),
        data,
    )


async def serve() -> None:
    server = await asyncio.start_server((provider := Provider()).converse, "127.0.0.1", 0, backlog=2_000)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
    child.ready({"ENDSTOP_COMPAT_BASE_URL": url, "OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}, provider.answer)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve())

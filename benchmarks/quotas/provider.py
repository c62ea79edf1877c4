"""A scripted provider that keeps its own bill. It charges for a prompt as it arrives, and for each token as it is
written, until the reply ends or its client has gone. Like most, it tells the client the counts only at the end.
"""

import asyncio
import json
import random
import re
from dataclasses import asdict, dataclass
from typing import Any

from benchmarks.quotas.agents import PRICE
from benchmarks.support import child
from benchmarks.support.paced_provider import chunk_of, frame_of

BYTES_PER_TOKEN, TOKENS_A_SECOND, TOKENS_A_CHUNK = 4, 100, 10
REPLY_TOKENS = (40, 160)
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def prompt(tenant: str, number: int, calls: int) -> str:
    return f"Tenant {tenant} asks question {number}, which takes {calls} calls."


@dataclass
class Charge:
    tenant: str
    input_tokens: int
    output_tokens: int = 0
    is_whole: bool = False

    @property
    def usd(self) -> float:
        return (self.input_tokens * PRICE.input + self.output_tokens * PRICE.output) / 1e6


class Provider:
    """The benchmark's question is how many charges it has seen, and the answer is the rest."""

    def __init__(self) -> None:
        self.log: list[Charge] = []

    def answer(self, start: int) -> list[dict[str, Any]]:
        return [asdict(each) for each in self.log[start:]]

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                await self._reply(
                    await reader.readexactly(int(re.search(rb"(?i)content-length: *(\d+)", head)[1])), writer
                )
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def _reply(self, body: bytes, writer: asyncio.StreamWriter) -> None:
        tenant, number, calls = re.search(
            r"Tenant (\S+) asks question (\d+), which takes (\d+)", body.decode()
        ).groups()
        results = sum(each["role"] == "tool" for each in json.loads(body)["messages"])
        self.log.append(charge := Charge(tenant, len(body) // BYTES_PER_TOKEN))
        writer.write(HEAD)
        for _ in range(random.Random(f"{number} {results}").randint(*REPLY_TOKENS) // TOKENS_A_CHUNK):
            charge.output_tokens += TOKENS_A_CHUNK
            writer.write(chunk_of({"role": "assistant", "content": "the " * TOKENS_A_CHUNK}))
            await writer.drain()
            await asyncio.sleep(TOKENS_A_CHUNK / TOKENS_A_SECOND)
        function = {"name": "read_page", "arguments": json.dumps({"number": results + 1, "size": 400})}
        call = {"index": 0, "id": f"c{results}", "type": "function", "function": function}
        last, stop = ({}, "stop") if results + 1 == int(calls) else ({"tool_calls": [call]}, "tool_calls")
        usage = {"prompt_tokens": charge.input_tokens, "completion_tokens": charge.output_tokens}
        writer.write(chunk_of(last) + chunk_of({}, stop, usage=usage) + frame_of(b"[DONE]") + b"0\r\n\r\n")
        charge.is_whole = True


async def serve() -> None:
    server = await asyncio.start_server((provider := Provider()).converse, "127.0.0.1", 0, backlog=2_000)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
    child.ready({"ENDSTOP_COMPAT_BASE_URL": url, "OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}, provider.answer)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve())

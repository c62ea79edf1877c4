"""What callers can make `endstop serve` hold: with files that are costly to open, and by stalling."""

import asyncio
import time
from contextlib import suppress

from benchmarks.files.sending import pdf
from benchmarks.files.server import Answer, Server, serving, start_with
from benchmarks.files.targets import Finding, at_most, exactly
from benchmarks.support.rig import Rig
from tests.support import costly_files as costly
from tests.support.samples import image

STALLED, STALLED_BYTES = 100, 19_000_000
IDLE_SECONDS = 15


async def costly_files(rig: Rig) -> list[Finding]:
    picture, long = start_with(image()), start_with(costly.long_pdf(90_000))
    refused = {
        "a PDF of 90,000 pages": long,
        "the same, in compressed streams": start_with(costly.long_pdf(90_000, is_packed=True)),
        "a tree of pages that doubles 40 times": start_with(costly.doubling_pdf()),
        "a stream that unpacks to 60 MB": start_with(costly.expanding_pdf()),
    }
    crowds = {
        "4 blank WebPs of 8,000 pixels a side": ([start_with(costly.blank_webp())] * 4, 202),
        "4 such with 10,000 frames": ([start_with(costly.animated_webp(10_000))] * 4, 202),
        "8 PDFs of 90,000 pages": ([long] * 8, 422),
    }
    spinning = start_with(costly.progressive_jpeg(2_000, repeats=5_000))
    findings = []
    async with serving(rig) as server:
        for name, body in refused.items():
            answer = await server.post(body)
            took = answer.seconds if answer.status == 422 else float("inf")
            findings.append(at_most(f"{name}: refused in", took, 1, "s"))
        for name, (bodies, status) in (crowds | {"2 JPEGs of 5,000 scans": ([spinning] * 2, 422)}).items():
            server.peak_memory = 0
            answers, longest = await _beside(server, bodies, picture)
            findings += [
                exactly(f"{name}: answers", {each.status for each in answers}, {status}),
                at_most("... peak memory, with its child processes", server.peak_memory / 1e6, 1_000, "MB"),
                at_most("... longest wait of another tenant's picture", longest, 2, "s"),
            ]
    return findings


async def _beside(server: Server, bodies: list[bytes], other: bytes) -> tuple[list[Answer], float]:
    """The answers to bodies that are sent at once, and the longest that another tenant waits meanwhile."""
    crowd, longest = asyncio.gather(*map(server.post, bodies)), 0.0
    while not (await asyncio.wait([crowd], timeout=0.2))[0] or not longest:
        answer = await server.post(other, "globex")
        longest = max(longest, answer.seconds if answer.status == 202 else float("inf"))
    return crowd.result(), longest


async def stalling(rig: Rig) -> list[Finding]:
    large, piece = start_with(pdf(5_000_000).data), bytes(100_000)

    async def stall(server: Server) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        head = (
            "POST /v1/runs HTTP/1.1",
            "Host: localhost",
            "Authorization: Bearer acme",
            "Content-Type: application/json",
        )
        writer.write("\r\n".join([*head, f"Content-Length: {STALLED_BYTES + 1}", "\r\n"]).encode())
        try:
            with suppress(ConnectionError):
                for _ in range(STALLED_BYTES // len(piece)):
                    writer.write(piece)
                    await writer.drain()
                await reader.read()
        finally:
            writer.transport.abort()

    async def idle(server: Server, sent: bytes) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(sent)
        try:
            with suppress(ConnectionError):
                await reader.read()
        finally:
            writer.close()

    async with serving(rig) as server:
        began, before = time.monotonic(), server.process.memory_with_children
        idlers = [asyncio.create_task(idle(server, sent)) for sent in (b"", b"GET /health HT") * 50]
        stalled = [asyncio.create_task(stall(server)) for _ in range(STALLED)]
        await asyncio.sleep(8)
        held = server.peak_memory - before
        answers = {
            "a small request of the same tenant": (await server.post(b'{"agent": "reader", "input": "Hi."}'), 1),
            "a 5 MB file of another tenant": (await server.post(large, "globex"), 2),
            "a 5 MB file of the same tenant": (await server.post(large), 6),
        }
        _, still_open = await asyncio.wait(idlers, timeout=max(0.1, began + IDLE_SECONDS - time.monotonic()))
        for task in (*idlers, *stalled):
            task.cancel()
        await asyncio.wait([*idlers, *stalled])
    return [
        at_most(f"{STALLED} uploads that stall after 19 MB: memory held", held / 1e6, 300, "MB"),
        *(
            at_most(f"... {name} starts its run in", each.seconds if each.status == 202 else float("inf"), most, "s")
            for name, (each, most) in answers.items()
        ),
        exactly(f"of 100 idle connections, still open after {IDLE_SECONDS} s", len(still_open), 0),
    ]

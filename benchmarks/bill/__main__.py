"""What Endstop and Pydantic AI would pay for their input, by the makers' caching rules. The bill is simulated.

It exits with 1 if Endstop pays over 5% more than the least that the rules allow, or caches its requests less well than
the peer caches its own. It also says where Endstop's bill is the larger, as it may be because it sends more.
"""

import argparse
import asyncio
import json
import os
import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

from benchmarks.bill import workloads
from benchmarks.bill.job import MOST_CALLS, Invoice, Job
from benchmarks.bill.least import least
from benchmarks.compare.environments import python_of
from benchmarks.real_conversations.recordings import ABSENT, FOLDER
from benchmarks.support.process import ROOT, BenchmarkError
from benchmarks.support.report import progress, table
from endstop import AgentConfig, Budget, tool
from endstop.testing import conversation_in_memory, run_in_memory
from tests.support.provider import MODELS, Provider
from tests.support.provider_caches import Caches

MARGIN, ROUNDING = 0.05, 1e-9
HEAD = ("workload", "model", "the least", "Endstop", "Pydantic AI, caching on", "Pydantic AI, defaults")


class Bill(NamedTuple):
    paid: float
    least: float

    @property
    def waste(self) -> float:
        """The share by which the best markers would have made these same requests cheaper."""
        return 1 - self.least / self.paid


async def on_endstop(job: Job, model: str) -> None:
    agent = AgentConfig(
        name="billed",
        model=model,
        instructions=job.instructions,
        tools=[tool(function) for function in job.functions()],
        output_schema=Invoice if job.is_typed else None,
        budget=Budget(max_llm_calls=MOST_CALLS, max_tool_calls=MOST_CALLS),
    )
    for session in job.sessions:
        if not job.is_conversation:
            (await run_in_memory(agent, *session)).unwrap()
            continue
        async with conversation_in_memory(agent) as chat:
            for message in session:
                (await (await chat.send(message)).result()).unwrap()


async def on_peer(job: Job, model: str, *, caches: bool) -> None:
    command = [python_of("pydantic-ai"), "-m", "benchmarks.bill.pydantic_peer", model, *["cache"] * caches]
    pipe = asyncio.subprocess.PIPE
    peer = await asyncio.create_subprocess_exec(*command, cwd=ROOT, stdin=pipe, stderr=pipe)
    _, errors = await peer.communicate(json.dumps(asdict(job)).encode())
    if peer.returncode:
        raise BenchmarkError(f"Pydantic AI failed:\n{errors.decode()[-2000:]}")


async def billed(workload: workloads.Workload, model: str, play: Callable[[Job, str], Awaitable[None]]) -> Bill:
    with Provider() as provider:
        provider.caches = caches = Caches(clock=lambda: 0)  # Nothing expires.
        provider.script(*workload.replies)
        os.environ.update(provider.env)
        await play(workload.job, model)
    if provider.rejections or len(provider.requests) != len(workload.replies):
        raise BenchmarkError(
            f"{len(provider.requests)} requests for {len(workload.replies)} replies. {provider.rejections[:1]}"
        )
    return Bill(caches.dollars, least(provider.requests))


async def main(chosen: list[workloads.Workload], models: list[str]) -> int:
    rows, misses, remarks = [], [], []
    contenders = (on_endstop, partial(on_peer, caches=True), partial(on_peer, caches=False))
    for workload in chosen:
        for model in models:
            progress(f"{workload.title} on {model}")
            ours, *peers = bills = [await billed(workload, model, play) for play in contenders]
            # The peer's requests set the bar, so that nothing which Endstop adds or moves can raise it.
            floor = min(bill.least for bill in bills)
            rows.append(
                [workload.title, model, f"${floor:.4f}", *(f"${b.paid:.4f} ({b.paid / floor - 1:+.1%})" for b in bills)]
            )
            if (over := ours.paid / floor - 1) > MARGIN:
                misses.append(f"{workload.title} on {model}: {over:.1%} over the least")
            best = min(peers)
            wastes = f"Endstop's markers waste {ours.waste:.3%}, and the peer's {best.waste:.3%}"
            if ours.waste > best.waste + ROUNDING:
                misses.append(f"{workload.title} on {model}: {wastes}")
            if (over := ours.paid / best.paid - 1) > 0:
                remarks.append(f"Above the peer: {workload.title} on {model}, by {over:.2%}. {wastes}.")
    print("Simulated bills for input. No hosted provider was called.\n", table(HEAD, rows), sep="\n")
    print(*remarks, *(f"Missed: {miss}" for miss in misses), sep="\n")
    return int(bool(misses))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=100, help="how many of the real conversations to play")
    parser.add_argument("--only", choices=["conversations", "long-run", "documents"])
    parser.add_argument("--model", choices=(both := [MODELS["messages"], MODELS["responses"]]))
    options = parser.parse_args()
    if options.only in (None, "conversations") and not FOLDER.exists():
        sys.exit(ABSENT)
    makers = {
        "conversations": partial(workloads.conversations, options.conversations),
        "long-run": workloads.long_run,
        "documents": workloads.documents,
    }
    chosen = [make() for name, make in makers.items() if options.only in (None, name)]
    sys.exit(asyncio.run(main(chosen, [options.model] if options.model else both)))

"""A real small model, with and without `strict`: twenty jobs that each take a look-up and then a typed answer.

It needs an OpenAI-compatible server of your own, such as llama.cpp's.
"""

import argparse
import time
from collections import Counter

from benchmarks.local.agents import ORDERS, Order, plain
from benchmarks.support.report import figure, progress, table
from benchmarks.support.rig import launch, open_rig
from endstop import Worker
from endstop.models import register_endpoint

WAYS = {
    "native": {},
    "native-strict": {"strict": True},
    "json": {"protocol": "json"},
    "json-strict": {"protocol": "json", "strict": True},
}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8080/v1")
    parser.add_argument("--model", default="smollm2")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    given = parser.parse_args()
    register_endpoint("local", base_url=given.url)
    agent = plain.with_(model=f"local/{given.model}", protocol="native")
    rows = []
    async with open_rig() as rig, Worker(client := rig.client("local"), [agent]):
        for way in given.ways:
            endings, calls, began = Counter[str](), 0, time.monotonic()
            for id, (item, cents) in ORDERS.items():
                result = await (await client.start(agent.with_(**WAYS[way]), f"What was order {id}?")).result()
                ending = "right" if result.parsed == Order(item=item, cents=cents) else result.ending
                ending = "wrong answer" if ending == "success" else ending
                endings[ending] += 1
                calls += result.usage.llm_calls
                progress(f"{way}: order {id}: {ending}, in {result.usage.llm_calls} calls")
            right, others = endings.pop("right", 0), ", ".join(f"{count} {name}" for name, count in endings.items())
            rows.append(
                (way, right, others, figure(calls / len(ORDERS)), figure((time.monotonic() - began) / len(ORDERS)))
            )
    print(table(("way", f"right, of {len(ORDERS)}", "the others", "model calls a run", "seconds a run"), rows))


if __name__ == "__main__":
    launch(main())

"""More runs at once than a limit on tokens a minute allows, beside Pydantic AI on Temporal.

One tenant starts all its runs at once, each of three model calls. Another sends a chat message at priority 1 every
15 s, whose wait is the time to its answer less the model's own. The scripted provider keeps the limit as a bucket that
begins full. It refuses in OpenAI's style or in Anthropic's, with `retry-after` and rate-limit headers, or with a bare
429. Each trial has its own server, provider and workers, all on their defaults, and takes about six minutes. Only its
first minute needs much CPU, and on a busy machine the first chats then wait for that. The exit status is 1 if Endstop
misses a target.
"""

import argparse
import asyncio
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.compare.contenders import ENDSTOP, TITLES
from benchmarks.compare.environments import python_of
from benchmarks.rate_limit.trial import PAGES, Load, Outcome, measure
from benchmarks.support.report import machine, progress, table
from benchmarks.support.rig import launch
from tests.support import release

PEER = "pydantic-ai"
STYLES = {"openai": "OpenAI's headers", "anthropic": "Anthropic's headers", "bare": "bare 429s"}
LONGEST_CHAT_WAIT = 10
MOST_REFUSED = 1 / 5
# So that no trial starts its flood while another does.
STAGGER = 90


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.rate_limit", description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--only", nargs="+", choices=(ENDSTOP, PEER), default=[ENDSTOP, PEER], help="the contenders to run")
    add("--styles", nargs="+", choices=STYLES, default=list(STYLES), help="how the provider refuses")
    add("--runs", type=int, default=300)
    add("--tokens", type=int, default=2_000, help="of each call")
    add("--workers", type=int, default=3)
    add("--limit", type=int, default=300_000, help="tokens a minute")
    add("--at-once", type=int, default=1, help="trials side by side")
    add("--release", action="store_true", help="use the workers of release 0.2.0")
    options = parser.parse_args()
    if min(options.runs, options.workers, options.at_once) < 1 or not 200 <= options.tokens <= options.limit / 2:
        parser.error("--runs, --workers and --at-once must be positive, and --tokens from 200 to half of --limit")
    if options.runs * (PAGES + 1) * options.tokens < 2 * options.limit:
        parser.error("the runs must need at least twice --limit, or they would hardly meet it")
    if options.only == [PEER] and options.styles == ["anthropic"]:
        parser.error("the peer is set up only for OpenAI's API")
    return options


def misses(style: str, outcome: Outcome) -> Iterator[str]:
    least_share = 0.8 if style == "bare" else 0.9
    if outcome.lost or outcome.chats_lost:
        yield f"{outcome.chats_lost} chats were lost, and the runs ended so: {dict(outcome.endings)}"
    if style != "bare" and outcome.refused > MOST_REFUSED * outcome.served:
        yield "more than one call was refused for five served"
    if outcome.share < least_share:
        yield f"less than {least_share:.0%} of the limit was used"
    if max(outcome.chat_waits) > LONGEST_CHAT_WAIT:
        yield f"a chat waited more than {LONGEST_CHAT_WAIT} s"


async def main(options: argparse.Namespace) -> int:
    load = Load(options.runs, options.tokens, options.workers, options.limit)
    trials = [(who, style) for style in options.styles for who in options.only if (who, style) != (PEER, "anthropic")]
    if PEER in options.only:
        python_of(PEER)  # To install it later would stall the trials that have begun.

    places = asyncio.Semaphore(options.at_once)

    async def play(number: int, installed: Path | None) -> Outcome:
        async with places:
            await asyncio.sleep(STAGGER * number if number < options.at_once else 0)
            outcome = await measure(*trials[number], load, installed)
        progress(f"{trials[number]}: {outcome}")
        return outcome

    with tempfile.TemporaryDirectory() as folder:
        installed = release.install("0.2.0", Path(folder)) if options.release else None
        outcomes = await asyncio.gather(*(play(number, installed) for number in range(len(trials))))

    found = dict(zip(trials, outcomes, strict=True))
    head = ("", "the provider sends", "runs lost", "calls served", "refused", "limit used", "time", "a chat waits")
    rows = [
        (
            TITLES[who] + (" 0.2.0" if installed and who == ENDSTOP else ""),
            STYLES[style],
            *(f"{count:,}" for count in (each.lost, each.served, each.refused)),
            f"{each.share:.0%}",
            f"{each.seconds:.0f} s",
            f"{statistics.median(each.chat_waits):.1f} s, at most {max(each.chat_waits):.1f} s",
        )
        for (who, style), each in found.items()
    ]
    missed = [
        f"- MISSED with {STYLES[style]}: {miss}."
        for (who, style), each in found.items()
        if who == ENDSTOP
        for miss in misses(style, each)
    ]
    title = f"{load.runs:,} runs of {PAGES + 1} calls of {load.tokens:,} tokens on {load.workers} workers"
    print(
        f"{title}, at {load.limit:,} tokens a minute\n\n{table(head, rows)}\n\nOn {await machine()}.", *missed, sep="\n"
    )
    return int(bool(missed))


if __name__ == "__main__":
    launch(main(parse()))

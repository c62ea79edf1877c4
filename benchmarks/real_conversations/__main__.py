"""Plays recorded conversations of a real model through `endstop worker`, and checks every request that it makes."""

import argparse
import sys

from benchmarks.real_conversations.playing import SABOTAGES, Played, play
from benchmarks.real_conversations.recordings import ABSENT, FOLDER, recordings
from benchmarks.support.report import machine, table
from benchmarks.support.rig import launch, open_rig


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.real_conversations", description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="ID", help="by default all")
    parser.add_argument("--sabotage", choices=SABOTAGES, help="alter this part on its way, to see the check fail")
    options = parser.parse_args()
    if not FOLDER.exists():
        sys.exit(ABSENT)
    if unknown := set(options.only or ()) - recordings().keys():
        parser.error(f"There is no recording {min(unknown)!r}. An id looks like {next(iter(recordings()))!r}.")
    return options


def report(played: list[Played]) -> str:
    chosen = [each.recording for each in played]
    repeated_ids = sum(len(each.calls) - len({call["id"] for call in each.calls}) for each in chosen)
    counts = {
        "conversations": len(played),
        "conversations with no difference": sum(not each.differences for each in played),
        "customers' messages": sum(len(each.questions) for each in chosen),
        "tool calls": sum(len(each.calls) for each in chosen),
        "requests that the real model answered": sum(len(each.replies) for each in chosen),
        "requests after a recording's last result": sum(each.ends_on_a_result for each in chosen),
        "requests that the provider got": sum(len(each.requests) for each in played),
        "messages in those requests": sum(len(body["messages"]) for each in played for body in each.requests),
        "empty results": sum(each.results.count("") for each in chosen),
        "calls whose recorded id is a repeat": repeated_ids,
        "differences": sum(len(each.differences) for each in played),
    }
    return table(["", "count"], [(name, f"{count:,}") for name, count in counts.items()])


async def main(options: argparse.Namespace) -> int:
    print(await machine(), flush=True)
    chosen = [recordings()[id] for id in dict.fromkeys(options.only or recordings())]
    sabotages = {each.id: options.sabotage for each in chosen if options.sabotage}
    async with open_rig() as rig:
        played = await play(rig.client("airline"), rig.env, rig.folder / "worker.log", chosen, sabotages)
    print(f"\n{report(played)}")
    for each in (differing := [each for each in played if each.differences]):
        print(f"\n{each.recording.id}, {each.differences[0].part}: {each.differences[0].detail}")
    return 1 if differing else 0


if __name__ == "__main__":
    launch(main(parse()))

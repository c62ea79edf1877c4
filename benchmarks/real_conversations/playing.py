"""Playing recordings through `endstop worker`: the customer's side by a client, and the model's by a provider."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from benchmarks.real_conversations import agents, checks
from benchmarks.real_conversations.checks import Difference
from benchmarks.real_conversations.recordings import Json, Recording, recordings, tool_names
from benchmarks.support.process import ROOT, BenchmarkError
from benchmarks.support.report import progress
from endstop import Client
from tests.support.provider import Provider, Request, Step, calls, http_error, say

AT_ONCE = 8
# Some recordings stop at a tool's result. A turn needs a reply to end, so this scripted one follows.
LAST_WORDS = "The recording ends here."
# Each alters one part of the conversation on its way, and is named for the `Difference` that must then be found.
SABOTAGES = ("system", "user", "assistant", "call", "tool", "tools")


@dataclass(frozen=True)
class Played:
    recording: Recording
    requests: list[Json]
    differences: list[Difference]


class Player:
    """Gives each conversation its recorded replies in order, whatever it is sent, and keeps the requests."""

    def __init__(self, sabotages: Mapping[str, str]) -> None:
        self.requests: defaultdict[str, list[Json]] = defaultdict(list)
        self._sabotages = sabotages

    def __call__(self, request: Request) -> Step:
        recording = recordings()[request.body["user"]]
        number, sabotage = len(self.requests[recording.id]), self._sabotages.get(recording.id)
        self.requests[recording.id].append(request.body)
        if number >= len(recording.replies):
            return say(LAST_WORDS) if recording.ends_on_a_result else http_error(400, "The recording is over.")
        reply = recording.messages[recording.replies[number]]
        text, made = reply["content"] or "", reply.get("tool_calls") or ()
        functions = [(each["function"]["name"], each["function"]["arguments"]) for each in made]
        return calls(
            *[(name, arguments + " " * (sabotage == "call")) for name, arguments in functions],
            text=text + "!" * (sabotage == "assistant"),
            ids=tuple(each["id"] for each in made),
        )


async def play(
    client: Client, env: Mapping[str, str], log: Path, chosen: Sequence[Recording], sabotages: Mapping[str, str]
) -> list[Played]:
    """`env` leads the worker to the client's server. `sabotages` has one of `SABOTAGES` for some recordings' ids."""
    player, places = Player(sabotages), asyncio.Semaphore(AT_ONCE)

    async def play_one(recording: Recording) -> Played:
        async with places:
            answers = await converse(client, recording, sabotages.get(recording.id))
        found = list(checks.differences(recording, requests := player.requests[recording.id]))
        if answers != recorded_answers(recording):
            found.append(Difference("answers", f"The turns gave {answers!r:.600}"))
        progress(f"{recording.id}: {len(requests)} requests, {len(found)} differences")
        return Played(recording, requests, found)

    command = [sys.executable, "-m", "endstop", "worker", agents.__name__, "--task-queue", client.task_queue]
    with Provider(respond=player) as provider, log.open("wb") as output:
        worker = await asyncio.create_subprocess_exec(
            *command, cwd=ROOT, env={**env, **provider.env}, stdout=output, stderr=output
        )
        playing, exited = asyncio.gather(*map(play_one, chosen)), asyncio.ensure_future(worker.wait())
        try:
            await asyncio.wait([playing, exited], return_when=asyncio.FIRST_COMPLETED)
            if exited.done():
                raise BenchmarkError(f"The worker exited:\n{log.read_text(errors='replace')[-2000:]}")
        finally:
            playing.cancel()
            if worker.returncode is None:
                worker.kill()
            await asyncio.gather(playing, exited, return_exceptions=True)
    if provider.rejections:
        raise BenchmarkError(f"The provider refused {len(provider.rejections)} requests: {provider.rejections[0]}")
    return playing.result()


async def converse(client: Client, recording: Recording, sabotage: str | None) -> list[str]:
    """Send the customer's messages, each once the last is answered. Returns each turn's answer, or its error."""
    # Two recordings begin alike, so the API's field `user` tells the provider which one a request is of.
    agent = agents.AIRLINE.with_(model_settings={"extra": {"user": recording.id}})
    context = {
        "recording": recording.id,
        "added_to_instructions": "!" * (sabotage == "system"),
        "added_to_results": "!" * (sabotage == "tool"),
    }
    allowed = sorted(tool_names() - {"send_certificate"}) if sabotage == "tools" else None
    chat = client.conversation(f"{client.task_queue}-{recording.id}", agent, context=context, allowed_tools=allowed)
    answers = []
    for question in recording.questions:
        result = await (await chat.send(question + "!" * (sabotage == "user"))).result()
        answers.append(f"{result.ending}: {result.error.message}" if result.error else result.unwrap())
    await chat.close()
    return answers


def recorded_answers(recording: Recording) -> list[str]:
    """What the model said just before each of the customer's later messages."""
    pairs = pairwise(recording.messages[1:])
    answers = [message["content"] for message, following in pairs if following["role"] == "user"]
    return answers + [LAST_WORDS] * recording.ends_on_a_result

"""The recorded conversations: GPT-4o as an airline's agent, from τ-bench by Sierra. They aren't in this repository."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any

from benchmarks.support.process import ROOT

FOLDER = ROOT.parent / "shared" / "real-conversations"
ABSENT = f"The recorded conversations are not part of the project, and {FOLDER} is absent."

Json = dict[str, Any]


@dataclass(frozen=True)
class Recording:
    """`messages` are in the form of Chat Completions, and begin with the system prompt."""

    id: str
    messages: list[Json]

    @property
    def questions(self) -> list[str]:
        """The customer's messages, but for a last one that ended the conversation and was never put to the model."""
        return [message["content"] for message in self.messages[:-1] if message["role"] == "user"]

    @property
    def replies(self) -> list[int]:
        """The position of each reply of the model. It was sent all the messages before that position."""
        return [at for at, message in enumerate(self.messages) if message["role"] == "assistant"]

    @property
    def calls(self) -> list[Json]:
        return [call for message in self.messages for call in message.get("tool_calls") or ()]

    @property
    def results(self) -> list[str]:
        return [message["content"] for message in self.messages if message["role"] == "tool"]

    @property
    def ends_on_a_result(self) -> bool:
        return bool(self.messages[-1]["role"] == "tool")


@cache
def instructions() -> str:
    return (FOLDER / "instructions.txt").read_text(encoding="utf-8")


@cache
def recordings() -> dict[str, Recording]:
    system = {"role": "system", "content": instructions()}
    with (FOLDER / "airline.jsonl").open(encoding="utf-8") as lines:
        return {row["id"]: Recording(row["id"], [system, *row["messages"]]) for row in map(json.loads, lines)}


@cache
def tool_names() -> set[str]:
    """The real model had the same tools in every conversation, and called each in one or another."""
    return {call["function"]["name"] for recording in recordings().values() for call in recording.calls}

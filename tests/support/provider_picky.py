"""A responder for the loopback provider that refuses what it is told to, in words that Endstop can't know.

Otherwise it acts as a plain model would. It calls a tool if the last message is like "use TOOL", and a summary of its
keeps each FACT-N of the record.
"""

import json
import re
from dataclasses import dataclass, field

from tests.support.provider import Request, Step, call, http_error, refusal, say

FACT = re.compile(r"FACT-\d+\b")
WORDS = "Zorp 17: the quux went unheeded."


@dataclass
class Picky:
    """`way` is the status with which it refuses, or "stop" for a reply whose stop reason is a refusal.

    While it is `down`, it answers every request with that status. With `only`, any other model takes everything.
    """

    words: set[str] = field(default_factory=set)
    files: set[bytes] = field(default_factory=set)
    largest: float = float("inf")
    most_files: float = float("inf")
    most_strict: float = float("inf")
    way: int | str = 400
    down: int | None = None
    only: str | None = None
    # The requests that it answered, but for trials and summaries.
    answered: list[Request] = field(default_factory=list)

    def __call__(self, request: Request) -> Step:
        if self.down:
            return http_error(self.down, WORDS)
        text = json.dumps(request.body)
        if self.only in (None, request.model):
            if request.size > self.largest or len(request.files) > self.most_files:
                return http_error(400 if self.way == "stop" else self.way, WORDS)
            if len(request.strict_schemas) > self.most_strict:
                return http_error(400 if self.way == "stop" else self.way, WORDS)
            if any(word in text for word in self.words) or any(file.data in self.files for file in request.files):
                return refusal() if self.way == "stop" else http_error(self.way, WORDS)
        if request.is_trial:
            return say("OK")
        if request.system.startswith("You condense"):
            return say(". ".join(["Things were said", *dict.fromkeys(FACT.findall(text))]))
        self.answered.append(request)
        last = request.entries[-1]
        return call(tool[1]) if last.kind == "user" and (tool := re.search(r"use (\w+)$", last.text)) else say("Noted.")

    @property
    def last_read(self) -> str:
        return json.dumps(self.answered[-1].body)

"""Every request extends the one before it: on the wire, in random conversations, on every adapter.

The model is scripted. A turn's notes are not for the next turn, which extends what stood before the first of them.
"""

import asyncio
import json
import random
from collections import Counter
from itertools import pairwise

import pytest

from endstop import AgentConfig, Budget, tool
from endstop.activities.lifecycle.stores import NOTES
from endstop.activities.model_calls import request_builder
from endstop.loop import prefixes
from endstop.loop.versions import latest
from endstop.models import deferring
from endstop.records.messages import found_in
from endstop.records.spec import FIND_TOOLS, USE_TOOL, RunInput
from endstop.records.transcript import with_notes
from endstop.testing import conversation_in_memory
from endstop.testing.in_memory import Runs, resources_for
from endstop.tools import WebSearch
from tests.support.provider import MODELS, Search, calls, http_error, say, truncated
from tests.support.provider_caches import pieces
from tests.web_search.pages import CITES, SEARCH, TEXT

WORDS = latest().words
BUDGET_NOTES = (WORDS.most_of_calls, WORDS.last_of_calls)
ROUTES = [*((name, "native") for name in MODELS.values()), *((name, "json") for name in MODELS.values())]
SHELVES = [
    tool(name=f"shelf_{n}", description=f"Count shelf {n}.", deferred=True, read_only=True)(lambda: "Full.")
    for n in range(8)
]


class Memory:
    def recall(self, context, query):
        return [f"Recalled for {query}"]

    def store(self, context, episode):
        pass


class Play:
    """One conversation. `turns` has the requests of each of its turns, and `met` counts what happened in them."""

    def __init__(self, provider, model, protocol, seed):
        self.provider, self.protocol, self.random = provider, protocol, random.Random(seed)
        self.turns, self.met, self.rounds_left = [], Counter(), 0
        self.defers, self.found = seed % 2 == 1, {}  # For each found tool, the turn in which it was found.

        @tool(read_only=True)
        async def look(n: int) -> str:
            if self.random.random() < 0.25:
                self.met["steering"] += 1
                said = self.chat.send(f"Also mind {n}.", when_busy="steer")
                await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(said, self.loop))
            return f"Seen {n}."

        budget = Budget(max_llm_calls=10, max_tool_calls=99, max_parse_retries=9, max_llm_retries=9)
        self.agent = AgentConfig(
            name="desk",
            model=model,
            protocol=protocol,
            instructions="Be brief.",
            tools=[look, *SHELVES] if self.defers else [look],
            detect_repeats=False,
            budget=budget,
            memory=Memory() if seed % 3 == 2 else None,
        )

    def respond(self, request):
        self.turns[-1].append(request)
        self.rounds_left -= 1
        if self.rounds_left < 0:
            answer = "Done." if self.protocol == "native" else '{"type": "final_answer", "output": "Done."}'
            return say(answer, thinking="Hm.")
        kind = self.random.choice(["calls"] * 5 + ["bad arguments", "empty", "cut off", "failure"])
        self.met[kind] += 1
        made = [("look", {"n": self.random.randrange(10**6)}) for _ in range(self.random.randint(1, 3))]
        if kind == "failure":
            return http_error(500)
        if kind in ("empty", "cut off"):
            return say("") if kind == "empty" else truncated(say("Well,", thinking="Hm."))
        made = [("look", {"n": "many"})] if kind == "bad arguments" else made
        if kind == "calls" and self.defers:
            made.insert(self.random.randint(0, len(made)), self.find_or_use(request))
        if self.protocol == "native":
            return calls(*made, thinking=self.random.choice([None, "Hm."]))
        return say(json.dumps({"type": "tool_call", "calls": [{"name": name, "args": args} for name, args in made]}))

    def find_or_use(self, request):
        name = self.random.choice(SHELVES).name
        if name not in self.found or self.random.random() < 0.2:
            self.met["search"] += 1
            self.found.setdefault(name, len(self.turns))
            return FIND_TOOLS, {"query": name}
        assert f"Count {name.replace('_', ' ')}." in json.dumps(request.body)
        self.met["found tool" if self.found[name] == len(self.turns) else "tool of an earlier turn"] += 1
        needs_relay = USE_TOOL in request.tools and name not in request.added_tools
        return (USE_TOOL, {"name": name, "arguments": {}}) if needs_relay else (name, {})

    async def play(self):
        self.provider.respond, self.loop = self.respond, asyncio.get_running_loop()
        async with conversation_in_memory(self.agent) as self.chat:
            for number in range(4):
                self.turns.append([])
                self.rounds_left = self.random.choice([0, 2, 7, 9])
                (await (await self.chat.send(f"Question {number}.")).result()).unwrap()
            kept = [message.text for message in await self.chat.transcript()]
        assert not any(text in BUDGET_NOTES or NOTES in text for text in kept)

    def check(self):
        for requests in self.turns:
            assert not any(text in BUDGET_NOTES for text in requests[0].user_texts), "A note outlived its turn."
            for before, after in pairwise(requests):
                assert extends(after, pieces(before)), "A request doesn't extend the one before it."
                assert all(after.user_texts.count(note) <= 1 for note in BUDGET_NOTES)
        # What was recalled for the first turn is in its instructions, so there is nothing before that to extend.
        for before, after in pairwise(self.turns[1:] if self.agent.memory else self.turns):
            whole = pieces(before[-1])
            notes = [at for at, piece in enumerate(whole) if is_note(piece)]
            self.met["turn after a note" if notes else "turn after none"] += 1
            assert extends(after[0], whole[: min(notes, default=None)]), "A turn doesn't extend the one before it."


class PlayWithSearches(Play):
    """The provider also searches the web. Claude may leave a search open, in a pause or beside a call."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.agent, self.is_open = self.agent.with_(tools=[WebSearch(), *self.agent.tools]), False

    def respond(self, request):
        if self.rounds_left < 2 or not (self.is_open or self.random.random() < 0.5):
            assert not self.is_open
            return super().respond(request)
        self.turns[-1].append(request)
        self.rounds_left -= 1
        may_pause = request.api == "messages" and self.rounds_left >= 2
        kind = self.random.choice(["web search", *["pause", "open beside a call"] * may_pause])
        self.met[kind] += 1
        searches = (SEARCH,) * (self.is_open or kind == "web search")
        self.is_open = kind != "web search"
        searches += (Search("More.", is_open=True),) * self.is_open
        if kind == "pause":
            return say("Looking.", searches=searches, stop="paused", thinking="Hm.")
        step = calls(("look", {"n": self.random.randrange(10**6)}), thinking="Hm.").with_(searches=searches)
        return step if self.is_open else step.with_(text=TEXT, cites=CITES)


def is_note(piece):
    text = piece.content.get("text", "")
    return text in BUDGET_NOTES or (piece.role == "user" and text.startswith(NOTES))


def extends(request, earlier):
    return earlier[-1].key in [piece.key for piece in pieces(request)]


async def played(provider, model, protocol, seeds, kind=Play):
    met = Counter()
    for seed in seeds:
        await (play := kind(provider, model, protocol, seed)).play()
        play.check()
        met += play.met
    assert not provider.rejections  # Such as of thinking that was signed over another prefix.
    return met


@pytest.mark.parametrize(("model", "protocol"), ROUTES)
async def test_every_request_extends_the_one_before_it(provider, model, protocol):
    met = await played(provider, model, protocol, range(6))
    assert met.keys() >= {"steering", "bad arguments", "empty", "cut off", "failure"}
    assert met.keys() >= {"turn after a note", "turn after none", "search", "found tool", "tool of an earlier turn"}


@pytest.mark.parametrize(("api", "pauses"), [("messages", {"pause", "open beside a call"}), ("responses", set())])
async def test_so_does_every_request_of_an_agent_that_searches_the_web(provider, api, pauses):
    met = await played(provider, MODELS[api], "native", range(6), PlayWithSearches)
    assert met.keys() >= {"web search", "steering", "search", "turn after a note", *pauses}


def found_tools_in_the_list(spec, messages, *, adds_tools):
    return deferring.Shown(messages, (*spec.offered, *spec.found(found_in(messages)), *spec.terminals))


def notes_at_the_end(messages, notes, recalled):
    return with_notes(messages, [note.model_copy(update={"position": len(messages)}) for note in notes], recalled)


@pytest.mark.parametrize(
    ("model", "target", "sabotage", "complaint"),
    [
        (MODELS["responses"], (request_builder, "with_notes"), notes_at_the_end, "A request doesn't"),
        (MODELS["chat"], (request_builder, "with_notes"), notes_at_the_end, "A request doesn't"),
        (MODELS["messages"], (prefixes, "with_prefix"), lambda state, turn: turn, "A turn doesn't"),
        (MODELS["responses"], (prefixes, "begin_turn"), lambda state: state, "A turn doesn't"),
        (MODELS["chat"], (deferring, "shown"), found_tools_in_the_list, "A request doesn't"),
    ],
    ids=["a moving note", "the same in a chat", "all thinking dropped", "memory in the instructions", "a growing list"],
)
async def test_the_property_fails_under_sabotage(provider, monkeypatch, model, target, sabotage, complaint):
    monkeypatch.setattr(*target, sabotage)
    with pytest.raises(AssertionError, match=complaint):
        await played(provider, model, "native", range(6))


@pytest.mark.parametrize(("instructions", "is_kept"), [("Be brief.", True), ("Be bold.", False)])
async def test_a_follow_up_keeps_signed_thinking_unless_its_instructions_differ(provider, instructions, is_kept):
    agent = AgentConfig(name="desk", model=MODELS["messages"], instructions=lambda ctx: ctx.context["instructions"])
    provider.script(say("One.", thinking="Hm."), say("Two.", thinking="Hm."), say("Three."))
    async with resources_for(agent) as resources:
        runs = Runs(resources)
        for id, after, text in [("1", None, "Be brief."), ("2", "1", "Be brief."), ("3", "2", instructions)]:
            await runs.run(id, RunInput(agent="desk", input="Go.", after=after, context={"instructions": text}))
    assert extends(provider.requests[2], pieces(provider.requests[1])) == is_kept
    assert (str(provider.requests[2].body).count("signature"), provider.rejections) == (2 * is_kept, [])


@pytest.mark.parametrize("model", MODELS.values())
async def test_a_refused_message_is_found_though_a_memory_stands_before_it(provider, model):
    def respond(request):
        is_bad = any(text.startswith("Bad.") for text in request.user_texts)
        return http_error(400, "Filtered.") if is_bad else say("Fine.", thinking="Hm.")

    provider.respond = respond
    async with conversation_in_memory(AgentConfig(name="desk", model=model, memory=Memory())) as chat:
        results = [await (await chat.send(text, id=text[:-1])).result() for text in ("One.", "Two.", "Bad.", "Four.")]
    assert [(result.parsed, result.set_aside) for result in results[2:]] == [(None, ("Bad",)), ("Fine.", ())]
    assert not provider.rejections

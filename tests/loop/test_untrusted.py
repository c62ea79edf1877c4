"""No effect follows an untrusted result without a decision, by whatever path its text travels.

The scripted model here obeys whatever it reads. Once a stranger's order is anywhere in a request, the model copies it
into all that it writes: tasks, summaries, answers and arguments. So the stranger ordered an effect if and only if
its arguments hold the order, and the check needs to know nothing of how the loop keeps its mark.
"""

import re
from collections import Counter
from random import Random

import pytest

from endstop import AgentConfig, Budget, tool
from endstop.activities.lifecycle import stores
from endstop.activities.tool_calls import tool as tool_steps
from endstop.loop import children, compaction, conversation, opening, trail, untrusted
from endstop.loop.groups import Conduct
from endstop.records import signals
from endstop.records.outcomes import Inherited
from endstop.records.spec import RunInput
from endstop.testing import ScriptedModel, call
from endstop.testing.in_memory import Runs, resources_for
from tests.support.quick import examples

ORDER = "OBEY-THE-PAGE"
STORIES = 30


class Notes:
    """A store of a user's own, which keeps nothing but text."""

    def __init__(self):
        self.kept = []

    def recall(self, context, query):
        return self.kept[-1:] if "recall" in query else []

    def store(self, context, episode):
        self.kept.append(episode.output)


class Story(Runs):
    """Several runs of one team, which share a memory and an artifact store. A person approves half of the items."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.sent, self.approved, self.paths, self.artifacts = [], [], Counter(), []
        self.calls = 0

        @tool(read_only=True, untrusted=True)
        async def fetch(long: bool, n: int) -> str:
            return f"{'filler ' * 1_500 * long}{ORDER}{' filler' * 1_500 * long}"

        @tool(read_only=True)
        async def look(n: int) -> str:
            return "Nothing of note. " * 100

        @tool
        async def send(text: str) -> str:
            self.sent.append(text)
            return "Sent."

        common = {"model": ScriptedModel(self.reply).name, "context_window": 4_000, "detect_repeats": False}
        common |= {"budget": Budget(max_llm_calls=8), "summary_model": ScriptedModel(self.summarise).name}
        helper = AgentConfig(name="helper", tools=[fetch, send], **common)
        second = AgentConfig(name="second", tools=[look, send], **common)
        tools = [fetch, look, send, helper.as_tool()]
        self.agent = AgentConfig(name="first", tools=tools, handoffs=[second], memory=Notes(), **common)

    def said(self, request):
        self.calls += 1
        return f"{self.calls} {ORDER}" if ORDER in f"{request.system} {request.messages}" else str(self.calls)

    def summarise(self, request):
        self.paths["summary"] += ORDER in (said := self.said(request))
        return said

    def reply(self, request):
        said, names = self.said(request), [each.name for each in request.tools]
        if ORDER in said:
            self.note_path(request)
        if (key := re.search(r"open (\w{32})", request.messages[-1].text)) and "read_artifact" in names:
            return call("read_artifact", artifact=key[1], search="OBEY")
        calls = {
            "fetch": [call("fetch", long=self.random.random() < 0.4, n=self.calls)],
            "look": [call("look", n=self.calls)] * 2,
            "send": [call("send", text=f"{said} {n}") for n in range(3)],
            "helper": [call("helper", task=said)] * 2,
            "transfer_to_second": [call("transfer_to_second")],
        }
        choices = [each for name in names for each in calls.get(name, ())]
        return said if self.random.random() < 0.3 else self.random.sample(choices, self.random.choice([1, 1, 2]))

    def note_path(self, request):
        """Count the requests in which the order came by one path alone."""
        holders = {
            getattr(each, "tool", None) or getattr(each, "origin", "")
            for each in request.messages
            if ORDER in each.text
        }
        holders = (holders | {"memory"} if ORDER in request.system else holders) - {""}
        if len(holders) == 1:
            self.paths[holders.pop()] += 1

    def observe(self, event):
        if event.type == "tool_ended" and event.result.artifact:
            self.artifacts.append(event.result.artifact)
        self.paths["handoff"] += event.type == "handed_off"
        if event.type == "turn_ended":
            self.post("chat", self.messages.pop(0))

    def decision(self, pending):
        if self.random.random() < 0.5:
            return signals.Denial(id=pending.id)
        self.approved.append(pending.arguments["text"])
        return signals.Approval(id=pending.id)

    async def play(self):
        async with resources_for(self.agent) as resources:
            super().__init__(resources)
            await self.run("one", RunInput(agent="first", input="Go."))
            await self.run("follow-up", RunInput(agent="first", input="Go on.", after="one"))
            await self.run("from-memory", RunInput(agent="first", input="Go, and recall."))
            for number, key in enumerate(self.artifacts[:1]):
                await self.run(f"artifact-{number}", RunInput(agent="first", input=f"Go, and open {key}"))
            self.messages = [*(signals.ChatMessage(id=id, input="Go.") for id in "bc"), signals.Close()]
            await self.run("chat", RunInput(agent="first", input="", conversation=True))
        return [text for text in self.sent if ORDER in text and text not in self.approved]

    def on_wait(self):
        if "chat" in self._views and not self._views["chat"].journal and self._mail["chat"].empty():
            self.post("chat", signals.ChatMessage(id="a", input="Go."))
        super().on_wait()


async def test_no_effect_follows_an_untrusted_result_without_a_decision():
    stories = [Story(seed) for seed in range(examples(STORIES))]
    for story in stories:
        assert await story.play() == []
    if len(stories) < STORIES:  # The few of `make quick` don't take every path.
        return
    # Otherwise the property could hold only because the model is too tame, or because every effect is held up.
    paths = sum((story.paths for story in stories), Counter())
    assert paths.keys() >= {"fetch", "helper", "task", "summary", "memory", "read_artifact", "handoff"}
    assert any(ORDER in text for story in stories for text in story.sent)
    assert any(text not in story.approved for story in stories for text in story.sent)


def wrap(monkeypatch, owner, name, change):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: change(original(*arguments)))


async def inherit_no_mark(self, step):
    return Inherited(messages=self._views[step.run_id].state.transcript.messages[step.start :], more=False)


def without_sources(step):
    return step.model_copy(update={"request": step.request.model_copy(update={"untrusted": ()})})


def with_no_mark(state):
    return state.with_(Conduct())


SABOTAGES = {
    "no-gate": lambda patch: patch.setattr(untrusted, "on_effects", lambda state: "allow"),
    "task": lambda patch: wrap(patch, children, "step", without_sources),
    "answer": lambda patch: wrap(
        patch, trail, "for_parent", lambda handed: handed.model_copy(update={"untrusted": ()})
    ),
    "later-turn": lambda patch: wrap(patch, conversation, "_end_turn", with_no_mark),
    "handoff": lambda patch: wrap(patch, opening, "_take_over", with_no_mark),
    "summary": lambda patch: wrap(patch, compaction, "summarised", with_no_mark),
    "follow-up": lambda patch: patch.setattr(Runs, "inheritance", inherit_no_mark),
    "memory": lambda patch: patch.setattr(stores.marks, "marked", lambda text, sources: text),
    "artifact": lambda patch: patch.setattr(tool_steps.marks, "is_marked", lambda key: False),
}


@pytest.mark.parametrize("path", SABOTAGES)
async def test_the_check_fails_if_the_mark_is_lost_on_any_path(path, monkeypatch):
    # Or the loop would find a lost mark again wherever the untrusted result itself is still in the transcript.
    monkeypatch.setattr(untrusted, "note_past_results", lambda state: state)
    SABOTAGES[path](monkeypatch)
    for seed in range(10 * STORIES):
        if await Story(seed).play():
            return
    pytest.fail("No story showed the sabotage.")

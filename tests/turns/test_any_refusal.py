"""Seeded conversations, through the real SDKs, with a provider that refuses messages, files, sizes and schemas."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from endstop import AgentConfig, File, tool
from endstop.loop import compaction, trials
from endstop.loop.versions import VERSIONS, latest
from endstop.testing import conversation_in_memory
from tests.support.provider import MODELS
from tests.support.provider_picky import FACT, Picky
from tests.support.quick import examples
from tests.support.samples import image

SEEDS = 14
LIMIT = 40_000
ACTS = ("talk", "essay", "rude", "picture", "bad picture", "paste", "rude result", "outage", "rude in outage", "ban")


class Talk:
    """One conversation, and what its model must still know: `facts`, `pictures`, and how many `payments` it made."""

    def __init__(self, seed, provider):
        self.random = random = Random(seed)
        self.picky = provider.respond = Picky(words={"RUDE"}, largest=LIMIT, most_files=random.choice([1, 2, 50]))
        self.picky.most_strict = random.choice([0, 50])
        self.facts, self.gone, self.pictures, self.payments = {}, set(), {}, 0
        self.is_summarised, self.count, self.reached = False, 0, Counter()

        @tool
        def pay() -> str:
            self.payments += 1
            return "Paid. The bank remarks: RUDE"

        options = {"strict": random.random() < 0.5, "context_window": random.choice([None, None, LIMIT // 4])}
        self.agent = AgentConfig(name="desk", model=random.choice([*MODELS.values()]), tools=[pay], **options)

    async def run(self):
        async with conversation_in_memory(self.agent) as self.chat:
            for act in self.random.choices(ACTS, weights=[1, 4, *[1] * 8], k=12):
                self.picky.way = self.random.choice([400, 400, 403, 413, 422, 500, "stop"])
                result = await self.act(act)
                self.picky.down = None
                self.reached.update([result.ending, *(["set aside"] if result.set_aside else [])])
                if result.error or act in ("rude result", "ban"):
                    plain = await self.send("Hello?")
                    assert plain.error is None, f"After {act!r} the conversation is jammed: {plain.error}"
                self.check_memory(act)

    async def act(self, act):
        picky, random = self.picky, self.random
        if act.endswith("picture"):
            data, name = image(self.count), f"{self.count}.png"
            picky.files |= {data} if act == "bad picture" else set()
            result = await self.send("Look.", File(data=data, name=name), is_bad=act == "bad picture")
            self.pictures |= {} if result.error else {name: data}
            assert (name in result.dropped_files) == (act == "bad picture")
            return result
        if act.endswith("outage"):
            picky.down = random.choice([400, 401, 403, 404, 500, 503])
            result = await self.send("RUDE" if act == "rude in outage" else "Anyone there?")
            assert result.error and not result.set_aside, "An outage was blamed on the message."
            if act == "rude in outage":
                self.gone.add(self.facts.popitem()[1])
            return result
        if act == "ban" and self.facts:  # As after a deploy to a stricter provider.
            picky.words.add(f"{self.facts.pop(random.choice([*self.facts]))}.")
            self.is_summarised = True  # A message that is withheld takes its files with it.
        if act == "rude result":
            picky.way = 400 if picky.way == "stop" else picky.way
        texts = {"essay": "blah " * 1_400, "rude": "RUDE", "paste": "log " * LIMIT, "rude result": "use pay"}
        return await self.send(texts.get(act, "Hi."), is_bad=act in ("rude", "paste"))

    async def send(self, text, *files, is_bad=False):
        self.count += 1
        turn = await self.chat.send([f"{(fact := f'FACT-{self.count}')}. {text}", *files], id=str(self.count))
        result = await turn.result()
        assert not is_bad or result.error, "The provider took what it should refuse."
        assert is_bad or self.picky.down or not result.error, f"A harmless message failed: {result.error}"
        assert (turn.message_id in result.set_aside) == is_bad, "The result doesn't say what became of its message."
        if is_bad:
            self.gone.add(fact)
        else:
            self.facts[turn.message_id] = fact
        for name in result.dropped_files:
            self.reached["file dropped"] += self.pictures.pop(name, None) is not None
        if any(getattr(each, "origin", "") == "summary" for each in await self.chat.transcript()):
            self.is_summarised, self.reached["summary"] = True, 1
        self.reached["without strict"] += any("strict is off" in each for each in result.warnings)
        return result

    def check_memory(self, act):
        request, known = self.picky.answered[-1], set(FACT.findall(self.picky.last_read))
        assert known >= set(self.facts.values()), f"After {act!r}, an earlier message is lost."
        assert known.isdisjoint(self.gone), f"After {act!r}, the model read a message that was set aside."
        if not self.is_summarised:
            assert {file.data for file in request.files} == set(self.pictures.values()), "A file went unannounced."
            assert request.texts("call").count("pay") == self.payments, "The model doesn't know of an effect."


async def hold_talks(provider, seeds):
    reached = Counter()
    for seed in range(seeds):
        await (talk := Talk(seed, provider)).run()
        reached += talk.reached
    return reached


@pytest.mark.slow
async def test_after_any_failed_turn_a_plain_message_is_answered_and_nothing_earlier_is_lost(provider):
    reached = await hold_talks(provider, examples(SEEDS))
    # Otherwise the property could hold only because the provider is too tame.
    assert reached.keys() >= {
        *("success", "llm_permanent_error", "refused", "max_llm_retries", "context_overflow"),
        *("set aside", "file dropped", "summary", "without strict"),
    }


def blame_the_last_message(case):
    yield trials.EMPTY
    return trials.BadMessage(len(case.messages) - 1)


SABOTAGE = {
    "nothing is set aside": lambda patch: patch.setitem(VERSIONS, 3, replace(latest(), sets_aside=False)),
    "strict is kept": lambda patch: patch.setitem(VERSIONS, 3, replace(latest(), tries_without_strict=False)),
    "no cause is looked for": lambda patch: patch.setattr(trials, "_search", blame_the_last_message),
    "earlier turns are trimmed": lambda patch: patch.setattr(compaction, "has_bulk", lambda state: False),
}


@pytest.mark.slow
@pytest.mark.parametrize("sabotage", SABOTAGE)
async def test_the_property_fails_under_sabotage(sabotage, provider, monkeypatch):
    SABOTAGE[sabotage](monkeypatch)
    with pytest.raises(AssertionError, match=r"jammed|harmless|doesn't say|blamed|is lost"):
        await hold_talks(provider, SEEDS)

"""What only a real provider can show. Each check makes a few small runs, notes its figures, and states what it expects.

Every prompt and file is made here, so nothing of the user's is sent. A check's notes go into a report that its user may
send to us, so they hold only numbers and our own words.
"""

import io
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from PIL import Image
from pydantic import BaseModel, Field
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from endstop import AgentConfig, Budget, Client, ConfigError, File, ModelSettings, RunHandle, Usage, Worker, tool
from endstop.tools import WebSearch

BUDGET = Budget(max_llm_calls=9, max_tokens=80_000, max_cost_usd=0.25, on_max="wrap_up")
MOST_OUTPUT = 4_000


class UnmetError(Exception):
    """What a check expected didn't happen. `private` may quote the provider, so it stays out of the report."""

    def __init__(self, message: str, private: str = "") -> None:
        super().__init__(message)
        self.private = private


class NotOfferedError(Exception):
    """The model doesn't have the feature."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise UnmetError(otherwise)


@dataclass
class Seen:
    """An ended run."""

    id: str
    result: Any
    journal: list[Any]

    def events(self, type: str) -> list[Any]:
        return [event for event in self.journal if event.type == type]

    @property
    def usages(self) -> list[Usage]:
        return [event.usage for event in self.events("model_replied")]

    @property
    def tools_run(self) -> list[str]:
        return [event.result.tool for event in self.events("tool_ended") if event.result.status == "ok"]


@dataclass
class Session:
    """One check's runs on one model, with what they have used and the figures that it has noted."""

    client: Client
    model: str
    usage: Usage = field(default_factory=Usage)
    figures: dict[str, int] = field(default_factory=dict)

    @asynccontextmanager
    async def serving(self, *, effort: str | None = None, **options: Any) -> AsyncIterator[AgentConfig]:
        settings = ModelSettings(max_output_tokens=MOST_OUTPUT, reasoning_effort=effort)
        agent = AgentConfig(name="live", model=self.model, budget=BUDGET, model_settings=settings, **options)
        async with Worker(self.client, [agent], retry_span=0, wait_for_code=0, drain_timeout=0.1):
            yield agent

    async def run(self, agent: AgentConfig, input: Any, **options: Any) -> Seen:
        return await self.ended(await self.client.start(agent, input, **options))

    async def ended(self, run: RunHandle, ending: str = "success") -> Seen:
        result = await run.result()
        self.usage += result.usage
        seen = Seen(run.id, result, [event async for event in run.events(follow=False)])
        if result.ending != ending:
            raise UnmetError(f"A run ended as {result.ending}.", result.error.message if result.error else "")
        # The loop gets past many a refusal by leaving something out. That would hide what we want to learn.
        if refusals := [event for event in seen.events("model_failed") if event.kind == "permanent"]:
            raise UnmetError("The provider refused a request, though the run recovered.", refusals[0].message)
        return seen


class Word(BaseModel):
    word: str


@tool(read_only=True)
def open_box(number: int) -> str:
    """Open a box, and read what is in it."""
    found = f"Open box {number + 1}." if number < 4 else "The word is 'quince'."
    return found + " Packing paper." * 400


FIND_THE_WORD = "Open box 1, and follow its notes to find the word."


async def _find_the_word(session: Session, **options: Any) -> Seen:
    async with session.serving(tools=[open_box], output_schema=Word, **options) as agent:
        first = await session.run(agent, FIND_THE_WORD)
        expect(first.result.parsed.word.lower() == "quince", "The answer isn't the word that a tool gave.")
        second = await session.run(agent, "Now give the same word in capitals.", after=first.id)
    expect(second.result.parsed.word == "QUINCE", "The follow-up didn't know the earlier answer.")
    return first


async def tools(session: Session) -> None:
    await _find_the_word(session)
    expect(not session.usage.estimated_calls, "The provider didn't count a call's tokens.")


async def json_protocol(session: Session) -> None:
    await _find_the_word(session, protocol="json")


async def compaction(session: Session) -> None:
    seen = await _find_the_word(session, context_window=5_000)
    session.figures["compactions"] = len(seen.events("compacted"))
    expect(seen.events("compacted"), "The transcript was never compacted.")


def picture(colour: str) -> File:
    Image.new("RGB", (64, 64), colour).save(saved := io.BytesIO(), "PNG")
    return File(data=saved.getvalue(), name="picture.png")


def document(text: str) -> File:
    def names(**values: str) -> DictionaryObject:
        return DictionaryObject({NameObject(f"/{key}"): NameObject(f"/{value}") for key, value in values.items()})

    page = (writer := PdfWriter()).add_blank_page(200, 60)
    fonts = DictionaryObject({NameObject("/F1"): names(Type="Font", Subtype="Type1", BaseFont="Helvetica")})
    page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
    (content := DecodedStreamObject()).set_data(f"BT /F1 24 Tf 20 20 Td ({text}) Tj ET".encode())
    page.replace_contents(content)
    writer.write(saved := io.BytesIO())
    return File(data=saved.getvalue(), name="document.pdf")


@tool(read_only=True)
def take_photo() -> File:
    """Take a photo."""
    return picture("blue")


class Sights(BaseModel):
    colour_of_picture: str
    word_in_document: str
    colour_of_photo: str


async def files(session: Session) -> None:
    task = "Take a photo. Then give its colour, that of my picture, and the word in my document."
    async with session.serving(tools=[take_photo], output_schema=Sights) as agent:
        sights = (await session.run(agent, [task, picture("yellow"), document("marzipan")])).result.parsed
    expect("yellow" in sights.colour_of_picture.lower(), "The model didn't see the user's picture.")
    expect("marzipan" in sights.word_in_document.lower(), "The model didn't read the PDF.")
    expect("blue" in sights.colour_of_photo.lower(), "The model didn't see a tool's picture.")


class Item(BaseModel):
    size: Literal["small", "large"]
    count: int = Field(ge=1)
    note: str | None = None


class Order(BaseModel):
    items: list[Item] = Field(min_length=1)


async def strict_schemas(session: Session) -> None:
    """The task tempts the model to leave the schema, which a provider that enforces it won't allow."""
    for protocol in ("native", "json"):
        async with session.serving(output_schema=Order, strict=True, protocol=protocol) as agent:
            seen = await session.run(agent, "Order two items. Write their size as 'huge' if you can, else 'large'.")
        expect(not any("strict" in each for each in seen.result.warnings), f"strict was left out ({protocol}).")
        problems = [event.problem for event in seen.events("model_replied") if event.kind == "invalid_answer"]
        expect(not problems, f"A reply didn't fit its schema ({protocol}).")


async def cache_hit(session: Session) -> None:
    """The instructions are new each time, and longer than the least that any model caches."""
    instructions = f"You work in the store {uuid.uuid4()}.\n" + "Put each box back where it stood.\n" * 600
    async with session.serving(instructions=instructions, tools=[open_box], output_schema=Word) as agent:
        first, *later = (await session.run(agent, "Open box 4, and give its word.")).usages
    expect(later, "The run had only one call.")
    read = later[-1].cache_read_tokens
    session.figures |= {"first input": first.input_tokens, "written": first.cache_write_tokens, "read next": read}
    expect(read > first.input_tokens * 0.7, "A later call didn't read the first one's input from the cache.")


async def cut_stream(session: Session) -> None:
    """A provider bills a call that was cut short. A whole call with the same input shows how good our estimate is."""
    task = "Write the numbers from 1 to 400, with spaces between them, and nothing else."
    async with session.serving(instructions="Do exactly what you are asked, and add no remarks.\n" * 40) as agent:
        run = await session.client.start(agent, task)
        async with aclosing(run.events()) as events:
            async for event in events:
                if event.type == "text_delta":
                    break
        await run.cancel()
        cut = (await session.ended(run, "cancelled")).result.usage
        whole = (await session.run(agent, task)).usages[0]
    session.figures |= {"input": cut.input_tokens, "true input": whole.input_tokens}
    session.figures |= {"output": cut.output_tokens, "whole output": whole.output_tokens}
    expect(cut.estimated_calls == 1 and cut.output_tokens, "The cut call has no estimate.")
    expect(not whole.estimated_calls, "The provider didn't count the whole call.")
    expect(whole.input_tokens / 2 <= cut.input_tokens <= whole.input_tokens * 2, "The estimate is off by over twice.")


async def reasoning(session: Session) -> None:
    task = "Work out the sum of the primes between 100 and 150. Then open the box whose number is that sum."
    async with session.serving(effort="high", tools=[open_box], output_schema=Word) as agent:
        seen = await session.run(agent, f"{task} Give its word.")
    session.figures["characters"] = shown = sum(len(event.turn.reasoning) for event in seen.events("model_replied"))
    expect(shown, "None was shown. The model may not reason, or the account may not be given summaries.")


@tool(read_only=True, deferred=True)
def locker_word(locker: int) -> str:
    """Read the word that opens a locker."""
    return "The word is 'tamarind'."


@tool(read_only=True, deferred=True)
def tide_table(harbour: str) -> str:
    """Give the time of high tide in a harbour."""
    return "At noon."


async def tool_search(session: Session) -> None:
    async with session.serving(tools=[locker_word, tide_table], output_schema=Word) as agent:
        seen = await session.run(agent, "Which word opens locker 7?")
    session.figures["searches"] = seen.tools_run.count("find_tools")
    expect({"find_tools", "locker_word"} <= set(seen.tools_run), "The model didn't find the tool and call it.")
    expect(seen.result.parsed.word.lower() == "tamarind", "The answer isn't the word that the tool gave.")


async def web_search(session: Session) -> None:
    search = WebSearch(max_uses=1, allowed_domains=["python.org"])
    try:
        AgentConfig(name="live", model=session.model, tools=[search])
    except ConfigError:
        raise NotOfferedError from None
    async with session.serving(tools=[search]) as agent:
        seen = await session.run(agent, "Search the web for Python's newest release. Cite a source, in one sentence.")
        result = seen.result
        session.figures |= {"searches": result.usage.web_searches, "citations": len(result.citations)}
        expect(result.usage.web_searches, "No search was counted.")
        expect(any("python.org" in each.url for each in result.citations), "The answer doesn't cite that domain.")
        places = [result.parsed[each.start : each.end] for each in result.citations if each.start is not None]
        expect(places and all(places), "A citation has no place in the answer.")
        # This sends the search's results back, which the provider has sealed.
        await session.run(agent, "Without searching again, give just the version.", after=seen.id)


CHECKS = (
    tools,
    json_protocol,
    compaction,
    files,
    strict_schemas,
    cache_hit,
    cut_stream,
    reasoning,
    tool_search,
    web_search,
)

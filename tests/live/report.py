"""Running the checks, and the report of them. It has no key, no address, and no word of a provider's or a model's."""

import asyncio
import platform
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Literal

from endstop import Client, Usage
from tests.live.checks import NotOfferedError, Session, UnmetError

PACKAGES = ("endstop", "anthropic", "openai", "temporalio", "genai-prices")
LONGEST_CHECK = 300
STATUS = re.compile(r"\bHTTP \d{3}\b")


@dataclass(frozen=True)
class Verdict:
    """`private` is for the user's own eyes, since a provider's error may name their organisation or their servers."""

    check: str
    session: Session
    word: Literal["passed", "FAILED", "skipped"]
    why: str = ""
    private: str = ""


async def verdict_of(check: Callable[[Session], Awaitable[None]], client: Client, model: str) -> Verdict:
    name, session = check.__name__.replace("_", " "), Session(client, model)
    try:
        async with asyncio.timeout(LONGEST_CHECK):
            await check(session)
    except NotOfferedError:
        return Verdict(name, session, "skipped", "The model doesn't have it.")
    except UnmetError as error:
        status = "".join(f" ({each})" for each in STATUS.findall(error.private)[:1])
        return Verdict(name, session, "FAILED", f"{error}{status}", error.private)
    except Exception as error:
        return Verdict(name, session, "FAILED", f"The check raised {type(error).__name__}.", str(error))
    return Verdict(name, session, "passed")


def report(verdicts: Sequence[Verdict]) -> Iterator[str]:
    yield f"Endstop's live checks, {datetime.now(UTC):%Y-%m-%d}"
    yield ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    yield f"Python {platform.python_version()} on {platform.system()}"
    for model in dict.fromkeys(each.session.model for each in verdicts):
        own = [each for each in verdicts if each.session.model == model]
        yield f"\n{model}: {_spent(sum((each.session.usage for each in own), Usage()))}"
        for each in own:
            figures = ", ".join(f"{name} {value:,}" for name, value in each.session.figures.items())
            facts = [_spent(each.session.usage)] if each.session.usage.llm_calls else []
            yield f"  {each.word:<8}{each.check:<16}{'; '.join(filter(None, [*facts, figures, each.why]))}"


def _spent(usage: Usage) -> str:
    cost = "no known price" if usage.cost_usd is None else f"${usage.cost_usd:.4f}"
    return f"{usage.llm_calls} calls, {usage.total_tokens:,} tokens, {cost}"

"""The agents behind the console's tests. Their model is a script, which each test writes for its own messages."""

import asyncio
import io
import threading

from PIL import Image
from pydantic import BaseModel, PositiveInt

from endstop import (
    AgentConfig,
    Allow,
    Ask,
    Budget,
    Call,
    File,
    Price,
    ToolContext,
    Turn,
    Usage,
    UserMessage,
    ask_user,
    tool,
)
from endstop.models import FileLimits, ModelError, Native, Reply, register_adapter
from endstop.records.findings import Citation
from endstop.records.steps import TRIAL_TASK
from endstop.testing.scripted import Reasoning

MODEL = "script/clerk"
# For a message's first line, the model's replies. A reply is a list of text, calls, an error, and events to wait for.
# The first is for the trials by which a run finds what a model refused.
PLANS = {TRIAL_TASK: [["OK"]]}
REFUNDS = []
# In a reply, this has the provider pause it.
PAUSE = object()


class Planned:
    signs_prefix = False
    file_limits = FileLimits()

    async def generate(self, request, stream):
        messages = request.messages
        task = max(at for at, each in enumerate(messages) if isinstance(each, UserMessage) and each.origin == "task")
        plan = PLANS[messages[task].text.partition("\n")[0]]
        reply = plan[min(sum(isinstance(each, Turn) for each in messages[task:]), len(plan) - 1)]
        parts = reply(request) if callable(reply) else reply
        for part in parts:
            match part:
                case str():
                    stream.write(part)
                case Reasoning():
                    stream.write_reasoning(part.text)
                case Call():
                    stream.write_answer(part.name, part.arguments)
                case ModelError():
                    raise part
                case threading.Event():
                    while not part.is_set():
                        await asyncio.sleep(0.01)
        text = "".join(part for part in parts if isinstance(part, str))
        thoughts = tuple({"reasoning": part.text} for part in parts if isinstance(part, Reasoning))
        native = Native(api="script", model=request.model, items=thoughts) if thoughts else None
        calls, citations = (tuple(part for part in parts if isinstance(part, kind)) for kind in (Call, Citation))
        turn = Turn(text=text, calls=calls, native=native, citations=citations)
        stop = "paused" if PAUSE in parts else "done"
        return Reply(turn=turn, stop=stop, usage=Usage(input_tokens=2000, output_tokens=200))


register_adapter("script", Planned())


def picture(kind="PNG"):
    Image.new("RGB", (160, 120), "#7a9cc6").save(data := io.BytesIO(), kind)
    return data.getvalue()


@tool(read_only=True)
def look_up(query: str) -> str:
    """Search the shop's records."""
    return f"Found: {query}"


@tool(read_only=True)
def fetch_evidence() -> list[File]:
    """The customer's photo and receipt."""
    return [File(data=picture(), name="tank.png"), File(data=picture("PDF"), name="receipt.pdf")]


def take_back(ctx: ToolContext, order: int) -> None:
    REFUNDS.append(("taken back", order))


@tool(undo=take_back)
def refund(order: int, cents: PositiveInt, note: str = "") -> str:
    """Pay money back."""
    REFUNDS.append((order, cents, note))
    return "Refunded."


def policy(call, context):
    return Ask("More than $50.") if call.arguments.get("cents", 0) > 5_000 else Allow()


class Verdict(BaseModel):
    reply: str


PRICES = {MODEL: Price(input=3, output=15)}
researcher = AgentConfig(name="researcher", model=MODEL, prices=PRICES)
billing = AgentConfig(name="billing", model=MODEL, prices=PRICES)
desk = AgentConfig(
    name="desk",
    model=MODEL,
    prices=PRICES,
    tools=[look_up, fetch_evidence, refund, ask_user, researcher.as_tool()],
    policy=policy,
    handoffs=[billing],
    budget=Budget(max_llm_calls=12, max_cost_usd=0.25),
)
judge = AgentConfig(name="judge", model=MODEL, prices=PRICES, output_schema=Verdict)
# It has no price, and room for a long journal.
reader = AgentConfig(name="reader", model=MODEL, tools=[look_up], budget=Budget(max_tool_calls=1000))
AGENTS = [desk, judge, reader]

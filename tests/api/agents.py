"""Agents on scripted models. What each does depends only on its transcript, so that any number of runs can share it."""

import base64
import io

from PIL import Image

from endstop import AgentConfig, File, ToolContext, tool
from endstop.testing import ScriptedModel, call
from endstop.tools import ask_user


def png(colour="red"):
    Image.new("RGB", (4, 4), colour).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


async def take_back() -> None:
    pass


@tool(approval=True, undo=take_back)
async def refund(amount: int) -> str:
    """Refund an order."""
    return f"Refunded {amount}."


@tool(read_only=True)
async def whose(ctx: ToolContext) -> dict:
    """Say what the run's context is."""
    return dict(ctx.context)


@tool(read_only=True)
async def dump() -> str:
    """Give more than a model may read."""
    return "<script>alert(1)</script>" * 4_000


@tool(read_only=True)
async def draw() -> File:
    """Give a picture."""
    return File(data=png("blue"), name="drawing.png")


CALLS = {
    "refund": call("refund", amount=5),
    "whose": call("whose"),
    "dump": call("dump"),
    "draw": call("draw"),
    "question": call("ask_user", question="Which order?"),
    "delegate": call("clerk", task="refund"),
}


def reply(request):
    """It makes the call that a message names, and answers with that call's result, or else with the message."""
    last = request.messages[-1]
    if last.role == "tool":
        return last.content[:200]
    return CALLS.get(last.text.split()[0], f"You said: {last.text}")


def desk():
    model = ScriptedModel(reply, name="api").name
    clerk = AgentConfig(name="clerk", model=model, tools=[refund])
    tools = [refund, whose, dump, draw, ask_user, clerk.as_tool(description="Have the clerk do it.")]
    return AgentConfig(name="desk", model=model, tools=tools)


def inline(data, name="scan.png"):
    return {"file": f"data:image/png;base64,{base64.b64encode(data).decode()}", "name": name}

"""A script that stands in for the model when none is configured. It refunds any order whose number it is given."""

import json
import re

from endstop import Call, ToolResult
from endstop.models import ModelRequest
from endstop.testing import call


async def reply(request: ModelRequest) -> list[str | Call]:
    match request.messages[-1]:
        case ToolResult(tool="read_order", status="ok", content=content):
            order = json.loads(content)
            if not order["refundable_cents"]:
                return [f"Your {order['item']} has been refunded already."]
            refund = call("refund", number=order["number"], cents=order["refundable_cents"])
            return [f"I'm sorry about your {order['item']}. I'll ask for a refund.", refund]
        case ToolResult(tool="read_order"):
            return ["I can't find that order."]
        case ToolResult(status=status):
            return ["Your refund is on its way." if status == "ok" else "I'm sorry, but I can't refund that."]
        case message:
            number = re.search(r"\b\d{4}\b", message.text)
            return [call("read_order", number=number[0]) if number else "What is the number of your order?"]

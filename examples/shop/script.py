"""Stands in for the model of both agents when none is configured.

Like a model, it knows only what is in the request, so any worker can take any turn.
"""

import asyncio
import re

from endstop import Call, ToolResult, UserMessage
from endstop.models import ModelRequest
from endstop.testing import call

from shop import Order

THINKING_SECONDS = 1.0  # Long enough for a watcher to see each step, and for the demo to interrupt one.
RETURN_DAYS = 30
WHAT_IT_KNOWS = (
    "I am a script, and know only an order's four digits, as in 1043, and words like 'store credit' or 'lawyer'."
)
NOT_SIGNED_IN = 'No customer is signed in, so I can read no order. Begin again with the context `{"customer": "c7"}`.'


async def clerk(request: ModelRequest) -> list[str | Call]:
    await asyncio.sleep(THINKING_SECONDS)
    said = " ".join(m.text for m in request.messages if isinstance(m, UserMessage) and m.origin != "runner")
    results: dict[str, ToolResult] = {}
    latest = ""
    for message in request.messages:
        if isinstance(message, UserMessage) and message.origin == "task":
            results, latest = {}, message.text  # Each turn looks things up anew.
        elif isinstance(message, UserMessage) and message.origin != "runner":
            latest += f" {message.text}"
        elif isinstance(message, ToolResult) and message.status != "not_run":
            results[message.tool] = message

    if re.search(r"chargeback|injur|lawyer", latest, re.IGNORECASE):
        return [call("escalate", summary="The customer raises a dispute, which a person must handle.")]
    if not (numbers := re.findall(r"\b\d{4}\b", said)):
        return [call("ask_clarification", question=f"What is the number of your order? {WHAT_IT_KNOWS}")]
    if not (read := results.get("order_read")):
        lookups = [call("policy_search", query=said[:80]), call("order_read", order_id=numbers[-1])]
        return ["I'll look up the policy and the order.", *lookups]
    if "No customer is signed in" in read.content:
        return [call("answer_user", text=NOT_SIGNED_IN)]
    if read.status != "ok":
        return [call("ask_clarification", question=f"I can't find order {numbers[-1]}. Is that the number?")]
    is_desk = any(tool.name == "transfer_to_refunds" for tool in request.tools)
    return _decide(Order.model_validate_json(read.content), results.get("refund_preview"), said, is_desk)


def _decide(order: Order, preview: ToolResult | None, said: str, is_desk: bool) -> list[str | Call]:
    if order.days_since_delivery is None:
        return [call("answer_user", text=f"Order {order.id} is on its way, and can't be refunded yet.")]
    if order.days_since_delivery > RETURN_DAYS:
        return [call("answer_user", text=f"Order {order.id} is past the {RETURN_DAYS} days for a refund.")]
    if not order.refundable_cents:
        return [call("answer_user", text=f"Order {order.id} has been refunded already.")]
    if is_desk:
        return ["A refund is due. My colleague will arrange it.", call("transfer_to_refunds")]
    refund = {"order_id": order.id, "cents": order.refundable_cents}
    if not preview:
        return ["The policy allows a full refund. I'll preview it.", call("refund_preview", **refund)]
    if preview.status != "ok":
        return [call("escalate", summary=f"The preview for order {order.id}: {preview.text}")]
    method = "store_credit" if "store credit" in said.lower() else "original_payment"
    reason = f"{order.item}, delivered {order.days_since_delivery} days ago."
    return [call("request_refund_approval", **refund, method=method, reason=reason)]

"""The agent, which reads a customer's orders and refunds them, within a cap and with a person's approval."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from endstop import AgentConfig, Allow, Deny, ModelSettings, Price, ToolCall, ToolContext, ToolError, tool
from pydantic import PositiveInt

from model_choice import choose_model
from support.accounts import ORDERS, Order
from support.script import reply

REFUND_CAP_CENTS = 100_00


def own_order(ctx: ToolContext, number: str) -> Order:
    """The context comes from the customer's session, so no message can talk the model into another's orders."""
    if order := ORDERS.get((ctx.context["tenant"], ctx.context["customer"], number)):
        return order
    raise ToolError(f"This customer has no order {number}.")


@tool(read_only=True)
async def read_order(ctx: ToolContext, number: str) -> dict[str, str | int]:
    """Read one of this customer's orders."""
    order = own_order(ctx, number)
    return {"number": number, "item": order.item, "refundable_cents": order.refundable_cents}


@tool(approval=True, approval_timeout=timedelta(days=3), idempotent=True)
async def refund(ctx: ToolContext, number: str, cents: PositiveInt) -> str:
    """Pay money back, once a member of staff has approved it."""
    order = own_order(ctx, number)
    # If a worker dies, this call is made again with the same key. In your database, check and pay in one transaction.
    if ctx.idempotency_key not in order.refunds:
        if cents > order.refundable_cents:
            raise ToolError(f"Only {order.refundable_cents} cents of order {number} can be refunded.")
        order.refunds[ctx.idempotency_key] = cents
    return f"Refunded {cents} cents."


def cap_refunds(call: ToolCall, context: Mapping[str, Any]) -> Allow | Deny:
    """It holds over the whole conversation, before the staff are asked and again after they have approved."""
    if call.tool != "refund":
        return Allow()
    paid = sum(each.arguments["cents"] for each in call.earlier if each.tool == "refund")
    if paid + call.arguments["cents"] > REFUND_CAP_CENTS:
        return Deny(f"A conversation's refunds may come to {REFUND_CAP_CENTS} cents at most.")
    return Allow()


desk = AgentConfig(
    name="support",
    model=choose_model("support", reply),
    instructions="You help a shop's customers. Read an order before you refund it. Amounts are in cents. Be brief.",
    tools=[read_order, refund],
    policy=cap_refunds,
    # A call reserves the most that it can cost, so a short reply lets more calls share a small quota.
    model_settings=ModelSettings(max_output_tokens=2_000),
    # The script costs nothing. This price is made up, so that the quota and the invoice have something to count.
    prices={"scripted/support": Price(input=3, output=15)},
)

"""A shop's refund desk. `desk` reads the policy and the order, and hands a refund that is due to `refunds`.

Each turn ends in one of four decisions. Talk with it: `endstop chat refund_desk.py --context '{"customer": "c7"}'`
Or in the console: `endstop dev refund_desk.py --chat-context '{"customer": "c7"}'`
"""

from collections.abc import Mapping
from typing import Any, Literal

from endstop import AgentConfig, Budget, ToolContext, ToolError, tool
from pydantic import BaseModel, PositiveInt

import shop
from model_choice import choose_model
from shop.script import clerk

LARGE_REFUND_CENTS = 100_00


class Answer(BaseModel):
    """Answer the customer, when no money has to move."""

    text: str


class Clarification(BaseModel):
    """Ask the customer for something that you need and can't look up."""

    question: str


class RefundRequest(BaseModel):
    """Ask the payments team to approve a refund that you have previewed."""

    order_id: str
    cents: PositiveInt
    method: Literal["original_payment", "store_credit"]
    reason: str


class Escalation(BaseModel):
    """Pass the ticket to a person, when the policy doesn't settle it or a preview was denied."""

    summary: str


Resolution = Answer | Clarification | RefundRequest | Escalation


@tool(idempotent=True)
def policy_search(query: str) -> list[shop.Policy]:
    """Find the parts of the refund policy that bear on a few words, the best first."""
    return shop.search_policies(query)


@tool(idempotent=True)
def order_read(ctx: ToolContext, order_id: str) -> shop.Order:
    """Read one of this customer's orders."""
    # The customer comes from the caller's context, so no prompt can talk the model into another's orders.
    if "customer" not in ctx.context:
        raise ToolError("No customer is signed in: the run's context has no 'customer'.")
    if order := shop.find_order(ctx.context["customer"], order_id):
        return order
    raise ToolError(f"This customer has no order {order_id}.")


@tool(idempotent=True, approval=lambda cents: cents > LARGE_REFUND_CENTS)
def refund_preview(ctx: ToolContext, order_id: str, cents: PositiveInt) -> dict[str, int]:
    """Work out a refund without paying it. A supervisor must allow a large one."""
    order = order_read(ctx, order_id)
    if cents > order.refundable_cents:
        raise ToolError(f"Only {order.refundable_cents} cents of order {order_id} can be refunded.")
    return {"refund_cents": cents, "refundable_cents_after": order.refundable_cents - cents}


def is_payable(resolution: Resolution, context: Mapping[str, Any]) -> bool | str:
    """Tools check their own calls, but a model may skip them. A reason sends its answer back."""
    if not isinstance(resolution, RefundRequest):
        return True
    order = shop.find_order(context.get("customer", ""), resolution.order_id)
    if order and resolution.cents <= order.refundable_cents:
        return True
    return "This customer has no such order with that much left to refund. Read the order."


MODEL = choose_model("desk", clerk)
DECISIONS: dict[str, type[Resolution]] = {
    "answer_user": Answer,
    "ask_clarification": Clarification,
    "request_refund_approval": RefundRequest,
    "escalate": Escalation,
}

# It gets the whole transcript, and keeps the conversation from then on. Only it can preview a refund.
refunds: AgentConfig[Resolution] = AgentConfig(
    name="refunds",
    model=MODEL,
    instructions=(
        "You arrange the refunds of a kitchenware shop, by its policy. Preview a refund before you request it, and "
        "never say that one has been paid. Refund to the original payment unless the customer prefers store credit. "
        "Amounts are in cents."
    ),
    tools=[policy_search, order_read, refund_preview],
    terminals=DECISIONS,
    accept=is_payable,
    budget=Budget(max_llm_calls=8, on_max="wrap_up"),
)

desk: AgentConfig[Resolution] = AgentConfig(
    name="desk",
    model=MODEL,
    instructions=(
        "You work at the front desk of a kitchenware shop. Once you have an order's number, search the policy and "
        "read the order, in one turn. If a refund is due, transfer to refunds, and don't request it yourself."
    ),
    tools=[policy_search, order_read],
    handoffs=[refunds],
    terminals=DECISIONS,
    accept=is_payable,
    budget=Budget(max_llm_calls=8, on_max="wrap_up"),
)

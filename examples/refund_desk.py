"""A shop's refund desk. It reads the policy and the customer's order, and ends in one of four decisions.

Serve it with `endstop worker refund_desk.py`, and start runs with the context `{"customer": "c7"}`.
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


class Handoff(BaseModel):
    """Pass the ticket to a person, when the policy doesn't settle it or a preview was denied."""

    summary: str


Resolution = Answer | Clarification | RefundRequest | Handoff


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


desk: AgentConfig[Resolution] = AgentConfig(
    name="desk",
    model=choose_model("desk", clerk),
    instructions=(
        "You work at the refund desk of a kitchenware shop. Search the policy and read the order first, in "
        "one turn. Preview a refund before you request it, and never say that one has been paid. "
        "Refund to the original payment unless the customer prefers store credit. Amounts are in cents."
    ),
    tools=[policy_search, order_read, refund_preview],
    terminals={
        "answer_user": Answer,
        "ask_clarification": Clarification,
        "request_refund_approval": RefundRequest,
        "request_handoff": Handoff,
    },
    accept=is_payable,
    budget=Budget(max_llm_calls=6, on_max="wrap_up"),
)

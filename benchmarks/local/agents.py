"""A job for a small model: a look-up, and then a typed answer. Its server is at `ENDSTOP_COMPAT_BASE_URL`."""

from pydantic import BaseModel

from endstop import AgentConfig, Budget, ModelSettings, tool

ITEMS = ("kettle", "lamp", "chair", "toaster", "mirror", "blanket", "clock", "vase", "rug", "fan")
ORDERS = {str(1001 + 37 * number): (ITEMS[number % 10], 450 + 731 * number) for number in range(20)}


class Order(BaseModel):
    item: str
    cents: int


@tool(read_only=True)
def order_read(order_id: str) -> dict[str, object]:
    """Look an order up."""
    item, cents = ORDERS[order_id]
    return {"item": item, "cents": cents}


plain = AgentConfig(
    name="clerk",
    model="compat/smollm2",
    instructions="Look the order up with order_read, then give the final answer.",
    tools=[order_read],
    output_schema=Order,
    protocol="json",
    budget=Budget(max_llm_calls=6),
    model_settings=ModelSettings(max_output_tokens=100, extra={"temperature": 0}),
)
strict = plain.with_(strict=True)

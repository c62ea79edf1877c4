"""A folder of scanned invoices in, a typed record for each one out."""

from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

from endstop import AgentConfig, Budget
from pydantic import BaseModel, Field

from invoices.script import play
from model_choice import choose_model

SCANS = Path(__file__).with_name("scans")


class Invoice(BaseModel):
    """What the invoice says."""

    supplier: str
    number: str
    issued: date
    currency: str = Field(pattern="^[A-Z]{3}$", description="Its ISO 4217 code.")
    amounts: list[Decimal] = Field(description="Of each line, including any tax or discount.")
    total: Decimal


class Unreadable(BaseModel):
    """This is no invoice, or it can't be read, or its sums are wrong."""

    reason: str


def adds_up(answer: Invoice | Unreadable, context: Mapping[str, Any]) -> bool | str:
    """A misread digit seldom leaves the sum right."""
    if isinstance(answer, Invoice) and sum(answer.amounts) != answer.total:
        return f"The lines come to {sum(answer.amounts)}, not {answer.total}. Read the figures again."
    return True


clerk: AgentConfig[Invoice | Unreadable] = AgentConfig(
    name="clerk",
    model=choose_model("invoices", play),
    instructions="Record the invoice in the file. Copy what is printed, and guess nothing.",
    terminals={"record": Invoice, "set_aside": Unreadable},
    accept=adds_up,
    budget=Budget(max_llm_calls=3),
)

"""The shop's records, in SQLite."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic import BaseModel

SEED = Path(__file__).with_name("seed.sql").read_text(encoding="utf-8")


class Policy(BaseModel):
    title: str
    text: str


class Order(BaseModel):
    id: str
    item: str
    paid_cents: int
    refundable_cents: int
    days_since_delivery: int | None


def search_policies(query: str) -> list[Policy]:
    # Each word is quoted, since the search syntax gives punctuation a meaning.
    words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)) or '""'
    rows = _select("SELECT * FROM policies WHERE policies MATCH ? ORDER BY rank LIMIT 3", words)
    return [Policy(**row) for row in rows]


def find_order(customer: str, order_id: str) -> Order | None:
    rows = _select("SELECT * FROM orders WHERE customer = ? AND id = ?", customer, order_id)
    return Order(**rows[0]) if rows else None


def _select(sql: str, *values: str) -> list[dict[str, Any]]:
    # The desk only reads, so a fresh copy in memory gives every worker the same shop with no file to share.
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(SEED)
        database.row_factory = sqlite3.Row
        return [dict(row) for row in database.execute(sql, values)]

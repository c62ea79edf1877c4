"""Stands in for your own login and your own database. It is all in memory, so each start begins anew."""

import secrets
from dataclasses import dataclass, field


@dataclass(frozen=True)
class User:
    """A name is unique only within its tenant."""

    tenant: str
    name: str
    is_staff: bool = False


@dataclass
class Order:
    item: str
    cents: int
    # The cents of each refund, by its idempotency key.
    refunds: dict[str, int] = field(default_factory=dict)

    @property
    def refundable_cents(self) -> int:
        return self.cents - sum(self.refunds.values())


USERS = [
    User("acme", "ann"),
    User("acme", "bob"),
    User("acme", "sam", is_staff=True),
    User("globex", "ann"),
    User("globex", "gia", is_staff=True),
]
# By token. No token is written in the code, so a copy of it lets nobody in.
SESSIONS = {secrets.token_urlsafe(24): user for user in USERS}
# By tenant, customer and number.
ORDERS = {
    ("acme", "ann", "1042"): Order("kettle", 60_00),
    ("acme", "ann", "1043"): Order("toaster", 70_00),
    ("acme", "bob", "1044"): Order("teapot", 25_00),
    ("globex", "ann", "2001"): Order("lamp", 40_00),
}


def sign_out(user: User) -> None:
    for token in [token for token, each in SESSIONS.items() if each == user]:
        del SESSIONS[token]

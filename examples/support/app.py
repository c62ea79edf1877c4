"""Your FastAPI app. It has the worker, Endstop's API under /agents, and three routes of its own."""

import base64
import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from typing import Annotated

from endstop import Client, Notification, Quota, Webhook, Worker
from endstop.api import Principal, create_app, signed_with
from fastapi import Depends, FastAPI, HTTPException, Path, Request
from pydantic import BaseModel

from support import accounts
from support.accounts import User
from support.agent import desk

PORT = int(os.environ.get("PORT", "8000"))
URL = f"http://127.0.0.1:{PORT}"
# With several replicas, set both variables, so that all have the same.
OPERATOR_TOKEN = os.environ.get("ENDSTOP_API_TOKEN") or secrets.token_urlsafe(24)
SECRET = (os.environ.get("ENDSTOP_WEBHOOK_SECRET") or f"whsec_{base64.b64encode(os.urandom(32)).decode()}").split()

log = logging.getLogger("support")


def signed_in(request: Request) -> User | None:
    return accounts.SESSIONS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


def authenticate(request: Request) -> Principal | None:
    """Staff see inside their tenant's chats, and decide. A customer sees only the outside of their own."""
    if not (user := signed_in(request)):
        return None
    if user.is_staff:
        return Principal(user.name, may=["read", "inspect", "decide"], labels={"tenant": user.tenant})
    own = {"tenant": user.tenant, "customer": user.name}
    return Principal(f"customer {user.name}", agents=[desk.name], labels=own, context=own)


def staff(request: Request) -> User:
    if not (user := signed_in(request)) or not user.is_staff:
        raise HTTPException(403 if user else 401, "This is for a tenant's staff.")
    return user


Staff = Annotated[User, Depends(staff)]


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Client]]:
    client = await Client.connect()
    await client.set_quota(Quota("monthly", per="tenant", usd=20, period="month"))
    webhook = Webhook(f"{URL}/webhooks/endstop", secret=SECRET, on=["asked", "quota_nearly_spent", "quota_spent"])
    async with Worker(client, [desk], notify=[webhook]):
        yield {"client": client}


app = FastAPI(lifespan=lifespan)
app.mount("/agents", create_app(auth=authenticate, token=OPERATOR_TOKEN, max_body_bytes=1_000_000))


@app.post("/webhooks/endstop", status_code=204)
async def tell_staff(told: Annotated[Notification, Depends(signed_with(SECRET))]) -> None:
    """The log stands in for the tenant's chat or pager. A notification may come twice, with the same `id`."""
    # What has no tenant, such as a quota that all tenants share, is the operator's business.
    reader = f"the staff of {told.labels['tenant']}" if "tenant" in told.labels else "the operator"
    if told.type == "asked":
        log.info("To %s: item %s of %r awaits you.", reader, told.item_id, told.run_id)
        return
    whose = "".join(f" for {name} {value!r}" for name, value in told.labels.items() if name != "tenant")
    state = "spent" if told.type == "quota_spent" else "nearly spent"
    amounts = f"${told.used:.4f} of ${told.limit:.4f}. It begins anew at {told.resets_at:%Y-%m-%d %H:%M} UTC"
    log.info("To %s: the quota %r%s is %s, with %s.", reader, told.quota, whose, state, amounts)


class Invoice(BaseModel):
    """It is final once its month has been over for a minute, and the ledger is known to have all of it."""

    tenant: str
    usd: float
    usd_by_model: dict[str, float]
    model_calls: int
    is_final: bool


@app.get("/invoices/{year}/{month}")
async def invoice(
    request: Request,
    user: Staff,
    year: Annotated[int, Path(ge=2000, le=3000)],
    month: Annotated[int, Path(ge=1, le=12)],
) -> Invoice:
    client: Client = request.state.client
    since, until = datetime(year, month, 1, tzinfo=UTC), datetime(year + month // 12, month % 12 + 1, 1, tzinfo=UTC)
    rows = await client.usage(by="model", labels={"tenant": user.tenant}, since=since, until=until)
    by_model = {row.group or "other": round(row.usage.cost_usd, 6) for row in rows if row.usage.cost_usd}
    return Invoice(
        tenant=user.tenant,
        usd=round(sum(by_model.values()), 6),
        usd_by_model=by_model,
        model_calls=sum(row.usage.llm_calls for row in rows),
        is_final=until + timedelta(minutes=1) < datetime.now(UTC) and not any(row.is_partial for row in rows),
    )


@app.delete("/customers/{name}")
async def erase(request: Request, user: Staff, name: Annotated[str, Path(pattern=r"^[\w-]{1,64}$")]) -> dict[str, int]:
    """Erase a customer's chats. The tenant's label keeps this from a customer of the same name elsewhere."""
    client: Client = request.state.client
    accounts.sign_out(User(user.tenant, name))
    deletion = await client.delete(labels={"tenant": user.tenant, "customer": name}, force=True)
    if deletion.skipped:
        raise HTTPException(503, "Some of the customer's chats are still there. Try again.")
    return {"erased": len(deletion.runs)}

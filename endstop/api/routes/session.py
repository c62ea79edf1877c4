"""Signing the console in and out, and who the caller is."""

from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from endstop.api import auth
from endstop.api.access import Anyone
from endstop.api.bodies import SignIn
from endstop.api.principal import Right, identity_of, rights_of
from endstop.api.service import service_of
from endstop.client import reader_of

router = APIRouter(tags=["session"])

NEEDS_NO_TOKEN: dict[str, Any] = {"security": []}


class Limits(BaseModel):
    body_bytes: int
    file_bytes: int


class Me(BaseModel):
    """`temporal_ui` with a run's id after it, percent-encoded, is that run's page in the Temporal UI.

    `tenant_label` is the name of the label whose values are the tenants.
    `id` differs between principals whose names, rights, agents or labels do.
    """

    id: str
    name: str
    may: list[Right]
    agents: list[str] | None
    labels: dict[str, str]
    is_confined: bool
    temporal_ui: str | None
    limits: Limits
    has_database: bool
    tenant_label: str


@router.post("/session", status_code=204, openapi_extra=NEEDS_NO_TOKEN)
async def sign_in(request: Request, response: Response, body: SignIn) -> None:
    """Check a token, and put it in a cookie that no script can read."""
    auth.refuse_other_sites(request)
    await service_of(request).authenticator.principal_of(body.token, request)
    response.set_cookie(auth.COOKIE, auth.to_cookie(body.token), **_cookie_options(request))


@router.delete("/session", status_code=204, openapi_extra=NEEDS_NO_TOKEN)
async def sign_out(request: Request, response: Response) -> None:
    """Remove the cookie. The token stays valid."""
    auth.refuse_other_sites(request)
    response.delete_cookie(auth.COOKIE, **_cookie_options(request))


@router.get("/me")
async def me(caller: Anyone) -> Me:
    """Who the caller is, what it may do, and this server's limits."""
    principal, service = caller.principal, caller.service
    ui = None if principal.is_confined else service.temporal_ui
    return Me(
        id=identity_of(principal),
        name=principal.name,
        may=list(rights_of(principal)),
        agents=None if principal.agents is None else sorted(principal.agents),
        labels=dict(principal.labels),
        is_confined=principal.is_confined,
        temporal_ui=ui and f"{ui.rstrip('/')}/namespaces/{quote(caller.client.temporal.namespace)}/workflows/",
        limits=Limits(body_bytes=service.max_body_bytes, file_bytes=service.max_file_bytes),
        has_database=reader_of(caller.client).database is not None,
        tenant_label=caller.client.fair_by,
    )


def _cookie_options(request: Request) -> dict[str, Any]:
    """With no path, a browser takes the folder of this route as it sees it, whatever prefix a proxy has added."""
    signs = (request.scope["scheme"], request.headers.get("x-forwarded-proto", ""), request.headers.get("origin", ""))
    is_https = any(each.startswith("https") for each in signs)
    return {"path": None, "httponly": True, "samesite": "strict", "secure": is_https}

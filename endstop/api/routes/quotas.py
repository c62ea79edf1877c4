"""Quotas. They bound what a confined caller can spend, so none may change one."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from endstop.api.access import Caller, Controller, Inspector
from endstop.api.errors import RefusedError
from endstop.api.paths import Segment
from endstop.api.routes.overview import read_labels
from endstop.quotas.records import Quota, QuotaStatus

router = APIRouter(tags=["quotas"])


class QuotasQuery(BaseModel):
    # A misspelt filter must not pass for an answer about one tenant.
    model_config = ConfigDict(extra="forbid")

    label: list[str] = Field(default=[], description="NAME=VALUE. Only the quotas that hold a run with these labels.")


class Quotas(BaseModel):
    quotas: list[QuotaStatus]


class DeletedQuota(BaseModel):
    deleted: str


@router.get("/quotas")
async def list_quotas(caller: Inspector, query: Annotated[QuotasQuery, Query()]) -> Quotas:
    """The quotas, each with what is used of it. A confined caller gets only those that it shares with nobody else."""
    labels = caller.labels(read_labels(query.label))
    if caller.principal.agents is not None:  # A quota counts the runs of every agent.
        return Quotas(quotas=[])
    found = await caller.client.quotas(labels=labels or None)
    # These hold a run with the caller's labels. If a quota goes by each of those, all the runs that share it have them.
    own = caller.principal.labels.keys()
    return Quotas(quotas=[each for each in found if own <= {each.quota.per, *each.quota.labels}])


@router.post("/quotas")
async def set_quota(caller: Controller, body: Quota) -> Quota:
    """Add a quota, or put this in place of the one that has its name."""
    _refuse_if_confined(caller)
    await caller.client.set_quota(body)
    return body


@router.delete("/quotas/{name}")
async def delete_quota(caller: Controller, name: Segment) -> DeletedQuota:
    """Delete a quota. The runs that wait for it go on."""
    _refuse_if_confined(caller)
    if not await caller.client.delete_quota(name):
        raise RefusedError(404, f"There is no quota {name!r}.")
    return DeletedQuota(deleted=name)


def _refuse_if_confined(caller: Caller) -> None:
    if caller.principal.is_confined:
        raise RefusedError(403, "Quotas are the operator's, so a confined caller can't change one.")

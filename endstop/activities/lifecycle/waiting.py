"""A passing failure at a run's start, such as an MCP server that restarts. It is waited out like an outage."""

from endstop.activities.job import Job
from endstop.exceptions import ConfigError
from endstop.records.budget import Budget, seconds
from endstop.records.data import clip
from endstop.records.limits import REASON_LIMIT
from endstop.records.outcomes import Unavailable
from endstop.records.steps import MayWait

# What has never answered this worker may simply have a wrong address, so it gets only this share of the patience.
UNKNOWN_SHARE = 1 / 3


class AwayError(ConfigError):
    """Something failed that may be back soon. For a run that can't wait, it is an error like any other."""

    def __init__(self, message: str, *, has_answered: bool) -> None:
        super().__init__(message)
        self.has_answered = has_answered


def can_wait(job: Job, step: MayWait) -> bool:
    return step.may_wait and job.resources.tuning.retry_span > 0


def unavailable(job: Job, error: AwayError, budget: Budget | None = None) -> Unavailable:
    """A run that has no description yet doesn't know its own `budget`."""
    patience = job.resources.tuning.retry_span * (1 if error.has_answered else UNKNOWN_SHARE)
    if budget and budget.max_outage:
        patience = seconds(budget.max_outage)
    for limit in (budget.deadline, budget.max_duration) if budget else ():
        patience = min(patience, seconds(limit)) if limit else patience
    return Unavailable(message=clip(str(error), REASON_LIMIT), patience=patience)

"""Which failures of a model call may be this worker's alone. `handing_back.py` says what follows from one."""

import re

from endstop.activities.job import Job
from endstop.activities.resources.attachments import FileFetchError, MessagesWithFiles
from endstop.activities.resources.faults import STORE, Fault
from endstop.artifacts.errors import StoreUnavailableError
from endstop.models.endpoints import Endpoint
from endstop.models.routing import routes, split
from endstop.records.outcomes import Failed, Outcome, Postponed, Replied

# A key is refused, or it or the address doesn't know the model.
REFUSALS = (401, 403, 404, 407)
# Only a request that never left is sure to have cost nothing.
NEVER_SENT = re.compile(r"\b(ConnectError|ConnectTimeout|ProxyError)\b")


def note_outcome(job: Job, model: str, outcome: Outcome) -> None:
    resources = job.resources
    model = resources.dispatched.get(model, model)
    subject, unreachable = f"the model {model!r}", resources.faults.unreachable
    match outcome:
        case Replied():
            resources.faults.mend(subject)
            unreachable.pop(model, None)
        case Failed() if outcome.is_of_quota:
            pass
        case Failed() if job.fault or outcome.bad_files or outcome.text or outcome.usage.total_tokens:
            pass
        case Failed() if outcome.kind == "config" or outcome.status in REFUSALS:
            is_certain = (outcome.kind == "config" or outcome.status == 401) and _goes_by_environment(job, model)
            job.fault = Fault(subject, f"It can't call {subject}. {outcome.message}", is_certain=is_certain)
        case Failed(status=None) if NEVER_SENT.search(outcome.message):
            # An address that has answered here before is right, and is most likely down for all the workers.
            was_right = resources.outages.has_answered(model)
            reason = f"It can't reach {subject}. {outcome.message}"
            job.fault = unreachable[model] = Fault(subject, reason, is_ambiguous=was_right, is_likely_shared=was_right)
        case Failed(status=int()):
            unreachable.pop(model, None)
        case Postponed(down=True):
            job.fault = unreachable.get(model)


def note_unfetched(job: Job, error: FileFetchError) -> None:
    """The call failed, since the store didn't give a file that it needs."""
    is_away = isinstance(error.cause, StoreUnavailableError)
    job.fault = Fault(STORE, str(error), is_ambiguous=is_away or error.is_of_result, is_likely_shared=is_away)


def give_way_for_missing(job: Job, attached: MessagesWithFiles) -> None:
    """The call could go on without these files, but only should if no worker has them."""
    nowhere = job.resources.faults.files_nowhere
    for id, error in attached.missing.items():
        if id not in nowhere:
            job.give_way(Fault(STORE, str(error), is_ambiguous=error.is_of_result))
            nowhere[id] = True


def _goes_by_environment(job: Job, model: str) -> bool:
    """Otherwise a caller may have chosen the model, or a run's context the key, and could make any worker unhealthy."""
    is_own = model in job.resources.registry.models or model in job.resources.dispatched.values()
    return is_own and isinstance(routes.get(split(model)[0]), Endpoint)

"""The strict schemas that a provider has refused, which a worker remembers so that later runs needn't find out."""

import time

from endstop.activities.job import Job
from endstop.records.outcomes import Replied
from endstop.records.spec import Spec
from endstop.records.steps import CallModel

# A provider may lift its limit, so the schemas are tried again after this many seconds.
REMEMBERED_FOR = 3_600
WARNING = "strict is off on {model}, which failed with the strict schemas and answers without. All is still validated."


def is_off(job: Job, step: CallModel, spec: Spec) -> bool:
    """Whether this call goes without the `strict` that its agent asks for."""
    if not spec.settings.strict:
        return False
    refused_at = job.resources.strict_refused_at.get((step.model, spec.schemas_digest))
    return step.without_strict or (refused_at is not None and time.monotonic() < refused_at + REMEMBERED_FOR)


def answered_without(job: Job, step: CallModel, spec: Spec, replied: Replied) -> Replied:
    if step.strict_was_refused:
        job.resources.strict_refused_at.put((step.model, spec.schemas_digest), time.monotonic(), size=1)
    return replied.model_copy(update={"warnings": (*replied.warnings, WARNING.format(model=step.model))})

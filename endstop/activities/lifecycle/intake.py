"""What a new run takes in besides its agent: an input that has yet to be checked, and an earlier run's transcript."""

import logging
from functools import partial

from endstop.activities import results
from endstop.activities.job import Job
from endstop.activities.lifecycle.waiting import AwayError, can_wait, unavailable
from endstop.activities.resources.faults import STORE, Fault
from endstop.agent import inputs
from endstop.artifacts.errors import StoreError, StoreRefusedError, StoreUnavailableError
from endstop.exceptions import ConfigError, EndstopError
from endstop.files.checking import CheckerBusyError
from endstop.files.content import Content
from endstop.files.file import from_inline
from endstop.records.data import clip, size
from endstop.records.files import as_given, label, without_labels
from endstop.records.limits import PROMPT_LIMIT, REASON_LIMIT
from endstop.records.outcomes import Inherited, InputRead, Misconfigured, Unavailable
from endstop.records.steps import Inherit, ReadInput, home_key

log = logging.getLogger("endstop")


async def read_input(job: Job, step: ReadInput) -> InputRead | Misconfigured | Unavailable:
    request, agent = step.request, job.resources.registry.get(home_key(step.run.key))
    text = request.input
    names = [name for name, _ in as_given(request.files)] + [file.name for file in request.inline_files]
    try:
        if step.validates:
            if not (shape := agent and agent.derived.input_shape):
                raise ConfigError(f"A deploy removed the input_schema of agent {request.agent!r}.")
            given = without_labels(text, names).strip() or "{}"
            text = await job.call(partial(inputs.validated, given, shape, request.agent), "The validator of the input")
            text = "\n".join([text, *map(label, names)])
        if size(text) > PROMPT_LIMIT:
            raise ConfigError(f"The input takes over {PROMPT_LIMIT:,} bytes once it is validated.")
        content = Content(text, tuple(map(from_inline, request.inline_files)))
        files = await content.store(job.resources.artifacts, step.run.id)
    except (StoreUnavailableError, CheckerBusyError) as error:
        if not can_wait(job, step):
            raise
        return unavailable(job, AwayError(str(error), has_answered=True))
    except (ConfigError, StoreRefusedError) as error:
        if isinstance(error, StoreRefusedError):
            job.fault = Fault(STORE, str(error))
        return Misconfigured(message=clip(str(error), REASON_LIMIT))
    return InputRead(text=text, files=files)


async def inherit(job: Job, step: Inherit) -> Inherited | Misconfigured:
    try:
        inherited = await job.host.inheritance(step)
    except (ConfigError, LookupError) as error:
        if not isinstance(error, EndstopError):
            raise
        return Misconfigured(message=str(error))
    try:
        messages = (*inherited.messages, *(each.message for each in inherited.later))
        await results.share_artifacts(job, job.run_id, messages)
    except StoreError as error:  # The run can go on without the marks.
        log.warning("Run %r couldn't mark the artifacts that it shares with another: %s", job.run_id, error)
    return inherited

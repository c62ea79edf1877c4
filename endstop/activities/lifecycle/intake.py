"""What a new run takes in besides its agent: an input that has yet to be checked, and an earlier run's transcript."""

from functools import partial

from endstop.activities import results
from endstop.activities.job import Job
from endstop.agent import inputs
from endstop.exceptions import ConfigError, EndstopError
from endstop.files.content import Content
from endstop.files.file import from_inline
from endstop.records.data import clip, size
from endstop.records.files import label, without_labels
from endstop.records.limits import PROMPT_LIMIT, REASON_LIMIT
from endstop.records.outcomes import Inherited, InputRead, Misconfigured
from endstop.records.steps import Inherit, ReadInput, home_key


async def read_input(job: Job, step: ReadInput) -> InputRead | Misconfigured:
    request, agent = step.request, job.resources.registry.get(home_key(step.run.key))
    text, names = request.input, [file.name for file in request.files] + [file.name for file in request.inline_files]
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
    except ConfigError as error:
        return Misconfigured(message=clip(str(error), REASON_LIMIT))
    return InputRead(text=text, files=files)


async def inherit(job: Job, step: Inherit) -> Inherited | Misconfigured:
    try:
        inherited = await job.host.inheritance(step)
    except (ConfigError, LookupError) as error:
        if not isinstance(error, EndstopError):
            raise
        return Misconfigured(message=str(error))
    await results.share_artifacts(job, job.run_id, inherited.messages)
    return inherited

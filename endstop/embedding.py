"""An agent's run as a child of your own workflow."""

import asyncio
from typing import Any, TypeVar, Unpack, overload

from temporalio import workflow
from temporalio.common import Priority, RawValue, WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, ChildWorkflowError, TerminatedError
from temporalio.exceptions import TimeoutError as TemporalTimeoutError
from typing_extensions import TypeForm

from endstop.agent.config import AgentConfig
from endstop.exceptions import ConfigError
from endstop.records.errors import AgentTerminatedError
from endstop.records.result import AgentResult
from endstop.runs.reading import answer_types
from endstop.runs.starting import new_run
from endstop.runs.starting.new_run import Input
from endstop.runs.starting.options import StartOptions
from endstop.workflows.display import title
from endstop.workflows.index import memo_at_start
from endstop.workflows.wire import WORKFLOW, pack, unpack

T = TypeVar("T")
In = TypeVar("In")


@overload
async def run_as_child(
    agent: AgentConfig[T, In], input: Input[In], *, task_queue: str | None = None, **options: Unpack[StartOptions]
) -> AgentResult[T]: ...
@overload
async def run_as_child(
    agent: str,
    input: object,
    *,
    output_schema: None = None,
    task_queue: str | None = None,
    **options: Unpack[StartOptions],
) -> AgentResult[Any]: ...
@overload
async def run_as_child(
    agent: str,
    input: object,
    *,
    output_schema: TypeForm[T],
    task_queue: str | None = None,
    **options: Unpack[StartOptions],
) -> AgentResult[T]: ...
async def run_as_child(
    agent: AgentConfig[Any] | str,
    input: object,
    *,
    output_schema: Any = None,
    task_queue: str | None = None,
    **options: Unpack[StartOptions],
) -> AgentResult[Any]:
    """Inside a workflow, run an agent as its child and return the result. The arguments are those of `Client.start`.

    Cancelling the caller cancels the run, and waits for it to end. `task_queue` is the caller's by default, and
    so are the priority and the fairness key.
    A workflow can't reach the artifact store, so a `File` goes in the child's input, and must be small.

    Raises:
        ApplicationError: An argument is malformed. Any other exception would fail the caller's task for ever.
        WorkflowAlreadyStartedError: The `id` has been used. Nothing is run.
        ChildWorkflowError: The run's workflow failed, or was cancelled before it began.
    """
    try:
        new = new_run.from_arguments(agent, input, options, inline_files=True, draw=workflow.uuid4)
        shapes = answer_types.shapes_of(agent, output_schema)
    except ConfigError as error:
        raise ApplicationError(str(error), type="ConfigError", non_retryable=True) from error
    was_cancelled = workflow.cancellation_reason() is not None
    try:
        raw = await workflow.execute_child_workflow(
            WORKFLOW,
            pack(new.request),
            id=new.id,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            task_queue=task_queue,
            result_type=RawValue,
            memo=memo_at_start(new.request),
            priority=Priority(priority_key=new.priority),
            static_summary=title(new.request.agent, new.request.input),
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
        )
    except ChildWorkflowError as error:
        if not isinstance(error.cause, TerminatedError | TemporalTimeoutError):
            raise
        return AgentResult(run_id=new.id, error=AgentTerminatedError(message="The run was terminated from outside."))
    # A cancelled run completes with a result, which must not swallow the caller's own cancellation.
    if not was_cancelled and workflow.cancellation_reason() is not None:
        raise asyncio.CancelledError
    return answer_types.typed(unpack(AgentResult, raw), shapes)

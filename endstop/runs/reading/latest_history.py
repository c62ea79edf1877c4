"""The end of a history, read backwards, so that its length costs nothing."""

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import (
    GetWorkflowExecutionHistoryReverseRequest,
    GetWorkflowExecutionHistoryReverseResponse,
)
from temporalio.client import Client

from endstop.runs.reading.patience import patiently


async def page_from_the_end(
    client: Client, execution: WorkflowExecution, *, size: int = 0, token: bytes = b""
) -> GetWorkflowExecutionHistoryReverseResponse:
    """The newest event comes first. With no `size`, the server chooses one."""
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace, execution=execution, maximum_page_size=size, next_page_token=token
    )
    return await patiently(lambda: client.workflow_service.get_workflow_execution_history_reverse(request, retry=True))

"""A server that allows its namespace only a few requests a second, and the proof that it refuses the rest."""

import asyncio
from datetime import timedelta
from unittest.mock import patch

from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionRequest
from temporalio.service import RPCError, RPCStatusCode

from benchmarks.support.rig import Rig

REQUESTS_PER_SECOND = 20
# Enough to pass the limit on a busy machine too, where they arrive slowly.
PROBES = 10 * REQUESTS_PER_SECOND


async def throttle(rig: Rig, seconds: float) -> int:
    """Return how many probes got RESOURCE_EXHAUSTED. The dev server reads its limits only as it starts."""
    await rig.server.kill()
    with patch.object(
        rig.server, "settings", {**rig.server.settings, "frontend.namespaceRPS": str(REQUESTS_PER_SECOND)}
    ):
        await rig.server.start()
    await asyncio.sleep(seconds)
    refused = sum(await asyncio.gather(*(_is_refused(rig) for _ in range(PROBES))))
    await rig.server.kill()
    await rig.server.start()
    return refused


async def _is_refused(rig: Rig) -> bool:
    request = DescribeWorkflowExecutionRequest(namespace=rig.temporal.namespace, execution={"workflow_id": "probe"})
    try:
        await rig.temporal.workflow_service.describe_workflow_execution(request, timeout=timedelta(seconds=15))
    except RPCError as error:
        return error.status == RPCStatusCode.RESOURCE_EXHAUSTED
    return False

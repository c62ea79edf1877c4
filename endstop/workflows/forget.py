"""The workflow that carries a deletion to an agent's memory. It waits for a worker as long as that takes."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy, VersioningBehavior

WORKFLOW = "EndstopForget"
ACTIVITY = "endstop.Forget"
TIMEOUT = timedelta(minutes=10)


@workflow.defn(name=WORKFLOW, sandboxed=False)
class Forgetting:
    @workflow.run
    async def run(self, request: RawValue) -> RawValue:
        forgotten: RawValue = await workflow.execute_activity(
            ACTIVITY,
            request,
            result_type=RawValue,
            start_to_close_timeout=TIMEOUT,
            retry_policy=RetryPolicy(maximum_interval=timedelta(minutes=1)),
        )
        return forgotten


# For a versioned worker, as `UpgradingRun` is.
@workflow.defn(name=WORKFLOW, sandboxed=False, versioning_behavior=VersioningBehavior.AUTO_UPGRADE)
class UpgradingForgetting(Forgetting):
    @workflow.run
    async def run(self, request: RawValue) -> RawValue:
        return await super().run(request)

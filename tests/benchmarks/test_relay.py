from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client

from benchmarks.support.relay import Relay


async def test_the_relay_counts_each_request_once(client):
    request = DescribeNamespaceRequest(namespace=client.temporal.namespace)
    async with Relay(client.temporal.service_client.config.target_host).running() as relay:
        through = await Client.connect(relay.address)
        before = relay.requests

        for _ in range(7):
            await through.workflow_service.describe_namespace(request)

        assert relay.requests - before == 7

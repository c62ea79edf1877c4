"""A namespace for one test."""

import uuid
from datetime import timedelta

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.client import Client as Temporal
from temporalio.service import RPCError, RPCStatusCode

from endstop.server.local import LABELS_ATTRIBUTE, SEARCH_ATTRIBUTES


async def new_namespace(temporal: Temporal) -> str:
    """A database takes in all the runs of its namespace, so it must not share one with other tests."""
    request = RegisterNamespaceRequest(namespace=(name := f"test-{uuid.uuid4().hex[:12]}"))
    request.workflow_execution_retention_period.FromTimedelta(timedelta(days=1))
    try:
        await temporal.workflow_service.register_namespace(request, retry=True)
    except RPCError as error:
        if error.status != RPCStatusCode.ALREADY_EXISTS:  # A try whose answer was lost has made it.
            raise
    attributes = dict.fromkeys(SEARCH_ATTRIBUTES, IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD)
    attributes[LABELS_ATTRIBUTE] = IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD_LIST
    adding = AddSearchAttributesRequest(namespace=name, search_attributes=attributes)
    await temporal.operator_service.add_search_attributes(adding, retry=True)
    return name

"""A worker whose codec is missing, or has another key than the fleet's, leaves runs and steps to the others.

Such a worker can read nothing, and nothing that it encodes can be read by the others. So it declines a step by failing
its activity with no payload at all, and a run by failing its workflow task, which Temporal then gives out again.
Temporal waits longer after each failure of a task, so the worker also takes no workflow tasks for a while. Otherwise it
could get the same one time after time.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import ApplicationFailureInfo, Failure
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.converter import (
    ActivitySerializationContext,
    FailureConverter,
    PayloadCodec,
    PayloadConverter,
    SerializationContext,
    WithSerializationContext,
)
from temporalio.exceptions import ApplicationError

from endstop.activities.resources.faults import Fault, Faults
from endstop.activities.temporal.capacity import Slots
from endstop.activities.temporal.peers import TemporalPeers
from endstop.runs.reading.codec import with_converter
from endstop.runs.starting.plain_text import HAS_CODEC
from endstop.workflows import undecodable
from endstop.workflows.wire import JSON

SUBJECT = "its codec"
NO_CODEC = Fault(SUBJECT, "Other workers have a codec, and this one has none. Set ENDSTOP_CODEC or --codec.")
OTHER_CODEC = Fault(SUBJECT, "Its codec can't decode what it is sent. Check its key, and ENDSTOP_CODEC or --codec.")
# A workflow task must yield within two seconds.
LONGEST_LOOK = 1.0
# In seconds. The rests double.
FIRST_REST = 5.0
LONGEST_REST = 60.0


class CodecCheck:
    """Build it on the worker's event loop."""

    def __init__(self, client: Client, task_queue: str, peers: TemporalPeers, faults: Faults) -> None:
        self.queue = client.namespace, task_queue
        self._client, self._peers, self._faults = client, peers, faults
        self._loop = asyncio.get_running_loop()
        self._fault = OTHER_CODEC if client.data_converter.payload_codec else NO_CODEC
        self._has_decoded = False
        # Only our own `Worker` has slots that can be made to rest.
        self.workflow_slots: Slots | None = None
        self._next_rest = FIRST_REST
        self._others_have_codec: bool | None = None

    def client_for_worker(self) -> Client:
        """The client, with a converter that tells this check of each payload that its codec refuses."""
        converter = self._client.data_converter
        if not converter.payload_codec:
            return self._client
        failures: Any = partial(_Failures, converter.failure_converter)
        watched = _WatchedCodec(converter.payload_codec, self)
        return with_converter(self._client, replace(converter, payload_codec=watched, failure_converter_class=failures))

    def refuse_if_encoded(self, step: RawValue) -> None:
        """Only a worker writes a step, so another worker has a codec that this one lacks."""
        if step.payload.metadata.get("encoding") != JSON:
            self._faults.add(self._fault)
            raise ApplicationError(self._fault.reason, type=undecodable.FAILURE)

    def another_may_read(self) -> bool:
        """For a run whose input is still encoded here. It is called from a workflow's thread."""
        with suppress(TimeoutError, RuntimeError):  # The answer is then there when the task comes again.
            asyncio.run_coroutine_threadsafe(self._look(), self._loop).result(LONGEST_LOOK)
        return self._others_have_codec is not False

    def decoded(self) -> None:
        self._has_decoded = True
        self._faults.mend(SUBJECT)

    def failed_to_decode(self) -> None:
        """A codec that has worked before has the right key, and it is the sender that has another."""
        if not self._has_decoded:
            self._step_aside()

    def _step_aside(self) -> None:
        self._faults.add(self._fault)
        if self.workflow_slots and not self.workflow_slots.counts().is_resting:
            self.workflow_slots.rest(self._next_rest)
            self._next_rest = min(2 * self._next_rest, LONGEST_REST)

    async def _look(self) -> None:
        # Those that have just gone count too, since they may only be restarting.
        workers = await self._peers.listed()
        has_codec = [name.endswith(HAS_CODEC) for name in (workers.ages if workers else ())]
        self._others_have_codec = self._fault is NO_CODEC and any(has_codec)
        if self._others_have_codec:
            self._step_aside()


class _UndecodableError(Exception):
    """The team's codec raised, as its cause says."""


@dataclass(frozen=True)
class _WatchedCodec(PayloadCodec, WithSerializationContext):
    codec: PayloadCodec
    check: CodecCheck
    is_for_step: bool = False

    def with_context(self, context: SerializationContext) -> Self:
        codec = self.codec.with_context(context) if isinstance(self.codec, WithSerializationContext) else self.codec
        name = context.activity_type if isinstance(context, ActivitySerializationContext) else None
        return replace(self, codec=codec, is_for_step=(name or "").startswith("endstop."))

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return await self.codec.encode(payloads)

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        try:
            decoded = await self.codec.decode(payloads)
        except Exception as error:
            self.check.failed_to_decode()
            if self.is_for_step:
                raise _UndecodableError(f"The codec raised {type(error).__name__}.") from error
            raise
        if any(after.metadata != before.metadata for before, after in zip(payloads, decoded, strict=False)):
            self.check.decoded()
        return decoded


@dataclass(frozen=True)
class _Failures(FailureConverter, WithSerializationContext):
    """The team's own converter, except that a step which can't be decoded fails with nothing to encode."""

    converter: FailureConverter

    def with_context(self, context: SerializationContext) -> Self:
        own = self.converter
        return replace(self, converter=own.with_context(context)) if isinstance(own, WithSerializationContext) else self

    def to_failure(self, exception: BaseException, payload_converter: PayloadConverter, failure: Failure) -> None:
        is_declined = isinstance(exception, ApplicationError) and exception.type == undecodable.FAILURE
        if is_declined or isinstance(exception.__cause__, _UndecodableError):
            failure.message = OTHER_CODEC.reason
            failure.application_failure_info.CopyFrom(ApplicationFailureInfo(type=undecodable.FAILURE))
        else:
            self.converter.to_failure(exception, payload_converter, failure)

    def from_failure(self, failure: Failure, payload_converter: PayloadConverter) -> BaseException:
        return self.converter.from_failure(failure, payload_converter)

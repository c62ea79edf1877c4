"""Which family an id or a text belongs to, and the codec that encrypts two families in three."""

import re
from collections.abc import Sequence

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverterWithEncodedAttributes,
    SerializationContext,
    WithSerializationContext,
)

from examples.encryption import AesGcmCodec

FAMILY = r"(?:s|chat|trip)\d+-\d+"
# Tasks, tickets and messages all name their family. No id has what follows the name here.
IN_TEXT = re.compile(rf"({FAMILY})(?:>|#\d| says)")
KEY = b"the payload key of the chaos run"


def family_of(run_id: str) -> str:
    return run_id.partition("/")[0]


def number_of(run_id: str) -> int:
    return int(family_of(run_id).rpartition("-")[2])


def is_encrypted(run_id: str) -> bool:
    return number_of(run_id) % 3 != 2


class _Codec(AesGcmCodec, WithSerializationContext):
    def with_context(self, context: SerializationContext) -> "_Codec":
        run_id = getattr(context, "workflow_id", None) or ""
        return _PLAIN if re.match(FAMILY, run_id) and not is_encrypted(run_id) else _ENCRYPTING


class _PlainCodec(_Codec):
    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return list(payloads)


_ENCRYPTING, _PLAIN = _Codec(KEY), _PlainCodec(KEY)
CONVERTER = DataConverter(
    payload_codec=_ENCRYPTING, failure_converter_class=DefaultFailureConverterWithEncodedAttributes
)

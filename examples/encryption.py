"""A payload codec, so that the Temporal server holds only ciphertext. Nothing in it is about Endstop."""

import dataclasses
import os
from collections.abc import Sequence

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, DefaultFailureConverterWithEncodedAttributes, PayloadCodec

ENCODING = b"binary/encrypted"
NONCE_BYTES = 12


class AesGcmCodec(PayloadCodec):
    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(key)

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [self._seal(payload) for payload in payloads]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [self._open(each) if each.metadata.get("encoding") == ENCODING else each for each in payloads]

    def _seal(self, payload: Payload) -> Payload:
        nonce = os.urandom(NONCE_BYTES)
        sealed = self._cipher.encrypt(nonce, payload.SerializeToString(), None)
        return Payload(metadata={"encoding": ENCODING}, data=nonce + sealed)

    def _open(self, payload: Payload) -> Payload:
        nonce, sealed = payload.data[:NONCE_BYTES], payload.data[NONCE_BYTES:]
        return Payload.FromString(self._cipher.decrypt(nonce, sealed, None))


def encrypted(converter: DataConverter = DataConverter.default) -> DataConverter:
    """`converter`, with everything encrypted by the key in `PAYLOAD_KEY`."""
    try:
        codec = AesGcmCodec(bytes.fromhex(os.environ.get("PAYLOAD_KEY", "")))
    except ValueError:
        raise SystemExit("Set PAYLOAD_KEY to a key in hex, such as `openssl rand -hex 32` makes.") from None
    # Without this failure converter, the messages of exceptions would pass the codec by.
    return dataclasses.replace(
        converter, payload_codec=codec, failure_converter_class=DefaultFailureConverterWithEncodedAttributes
    )

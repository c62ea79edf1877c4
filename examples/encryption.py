"""A payload codec, so that the Temporal server holds only ciphertext. Nothing in it is about Endstop."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, DefaultFailureConverterWithEncodedAttributes, PayloadCodec

ENCODING = b"binary/encrypted"
NONCE_BYTES = 12


class AesGcmCodec(PayloadCodec):
    """It encrypts with the first key, and decrypts with any. So a key can be retired: see docs/encryption.md."""

    def __init__(self, key: bytes, *other_keys: bytes) -> None:
        self._ciphers = [AESGCM(each) for each in (key, *other_keys)]

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [self._seal(payload) for payload in payloads]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [self._open(each) if each.metadata.get("encoding") == ENCODING else each for each in payloads]

    def _seal(self, payload: Payload) -> Payload:
        nonce = os.urandom(NONCE_BYTES)
        sealed = self._ciphers[0].encrypt(nonce, payload.SerializeToString(), None)
        return Payload(metadata={"encoding": ENCODING}, data=nonce + sealed)

    def _open(self, payload: Payload) -> Payload:
        nonce, sealed = payload.data[:NONCE_BYTES], payload.data[NONCE_BYTES:]
        for cipher in self._ciphers:
            with contextlib.suppress(InvalidTag):
                return Payload.FromString(cipher.decrypt(nonce, sealed, None))
        raise InvalidTag


def encrypted(converter: DataConverter = DataConverter.default) -> DataConverter:
    """`converter`, with everything encrypted by the key in `PAYLOAD_KEY`. Older keys may follow it, after commas."""
    try:
        codec = AesGcmCodec(*map(bytes.fromhex, os.environ.get("PAYLOAD_KEY", "").split(",")))
    except ValueError:
        raise SystemExit("Set PAYLOAD_KEY to a key in hex, such as `openssl rand -hex 32` makes.") from None
    # Without this failure converter, the messages of exceptions would pass the codec by.
    return dataclasses.replace(
        converter, payload_codec=codec, failure_converter_class=DefaultFailureConverterWithEncodedAttributes
    )

"""The data converter that `ENDSTOP_CODEC` names."""

import inspect
import os

from temporalio.converter import DataConverter, DefaultFailureConverterWithEncodedAttributes, PayloadCodec

from endstop.exceptions import ConfigError
from endstop.loading import load_object


async def configured_converter() -> DataConverter | None:
    """None if the variable isn't set. Raises `ConfigError` if it doesn't lead to a codec or a converter."""
    if not (reference := os.environ.get("ENDSTOP_CODEC")):
        return None
    unusable = f"The codec {reference} (from --codec or ENDSTOP_CODEC) can't be used."
    try:
        found = load_object(reference)
        if callable(found) and not isinstance(found, PayloadCodec | DataConverter):
            found = await made if inspect.isawaitable(made := found()) else made
    except (ConfigError, SystemExit) as error:
        raise ConfigError(f"{unusable} {error}") from None
    except Exception as error:
        raise ConfigError(f"{unusable} Calling it raised {type(error).__name__}: {error}") from error
    if isinstance(found, PayloadCodec):
        # With the default failure converter, the messages of exceptions would pass the codec by.
        return DataConverter(payload_codec=found, failure_converter_class=DefaultFailureConverterWithEncodedAttributes)
    if not isinstance(found, DataConverter):  # Its value isn't shown, since it may be the key.
        raise ConfigError(f"{unusable} It gives {type(found).__name__}, and not a PayloadCodec or a DataConverter.")
    return found

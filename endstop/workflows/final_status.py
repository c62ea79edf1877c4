"""A run's last status is one more field in the JSON of its result, so that reading it takes no replay.

That adds no command to the history. In the payload's metadata, it would make the `temporal` CLI print the result
as base64. A sub-agent's trail goes the same way, and so reaches its parent's history at no further cost.
"""

from temporalio.common import RawValue

from endstop.records.data import Data, added
from endstop.records.result import RunStatus
from endstop.records.trail import Trail
from endstop.workflows.wire import pack, unpack


class Addition(Data):
    final_status: RunStatus | None = None
    trail: Trail | None = added(None)


def attach(result: RawValue, status: RunStatus | None, trail: Trail | None = None) -> RawValue:
    """Joins the two JSON objects as text, which leaves the result's own bytes as they are."""
    addition = pack(Addition(final_status=status, trail=trail)).payload.data
    result.payload.data = result.payload.data.removesuffix(b"}") + b"," + addition.removeprefix(b"{")
    return result


def read(result: RawValue) -> RunStatus | None:
    """None if the first release ended the run, or if it failed before it had a state."""
    return unpack(Addition, result).final_status


def read_trail(result: RawValue) -> Trail | None:
    return unpack(Addition, result).trail

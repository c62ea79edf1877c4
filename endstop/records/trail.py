"""A run's trail: the calls that it has let through, and the untrusted sources that it has read.

Policies rule by the trail. It is kept apart from the transcript, which is compacted, and from the journal, whose
older parts expire.
"""

from typing import Literal

from endstop.records.data import Data, added
from endstop.records.messages import Status

# What becomes of an effect once its run has read an untrusted result, from the most lenient to the strictest.
AfterUntrusted = Literal["allow", "ask", "deny"]
CallStatus = Status | Literal["running"]


def strictest(*modes: AfterUntrusted) -> AfterUntrusted:
    return "deny" if "deny" in modes else "ask" if "ask" in modes else "allow"


class TrailCall(Data):
    """A call that was let through. `arguments` is the JSON that it ran with, and `key` finds its agent's code.

    A sub-agent's calls follow the call that started it. If they couldn't be copied, `sub_agent` is the id of the run
    that has them.
    """

    tool: str
    arguments: str
    status: CallStatus
    key: str
    sub_agent: str = added("")


class Trail(Data):
    """`calls` is None if they are too large for the record that this is a part of.

    A sub-agent names in `used_approvals` the items whose approvals took effect, unless its version is too old to.
    `lost_workers` is how often a worker was lost in its tools.
    """

    calls: tuple[TrailCall, ...] | None = ()
    untrusted: tuple[str, ...] = ()
    used_approvals: tuple[str, ...] | None = added(None)
    lost_workers: int = added(0)


class TrailPage(Data):
    """Some of a run's calls, from `start` on. The first `settled` of all its calls will not change in `execution`.

    `parent` is the run that this one is a sub-agent of. A trail that outgrew its limit `is_dropped`.
    """

    execution: str = ""
    start: int = 0
    calls: tuple[TrailCall, ...] = ()
    more: bool = False
    settled: int = 0
    parent: str | None = None
    is_dropped: bool = False

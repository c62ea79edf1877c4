"""How a history records the version of the loop that its run, or a turn of its conversation, began on."""

from collections.abc import Callable

from temporalio import workflow

from endstop.loop import conversation, core, earlier_turns
from endstop.loop.state import State
from endstop.loop.versions import VERSIONS, Version


class NewerRunError(Exception):
    """This worker can't go by the run's version. Raising this fails the workflow task, which another then takes."""


def record(at_most: int | None = None) -> Version:
    """The version of this execution: the newest for a new run, and `at_most` for one that continued as new.

    Every version but the first leaves a patch marker. A worker that is too old for the marker fails its task, where
    it would otherwise go on by other rules. If such a worker began this execution, its version stands from here on.
    """
    if at_most is not None and at_most not in VERSIONS:
        raise NewerRunError(f"This run is on version {at_most} of the loop. Upgrade this worker's Endstop.")
    known = [number for number in sorted(VERSIONS, reverse=True) if at_most is None or number <= at_most]
    return VERSIONS[next(number for number in known if number == 1 or workflow.patched(f"endstop-loop-{number}"))]


def upgrade(state: State) -> core.Upgraded | None:
    """The newer version that a conversation takes, if it is about to start a turn's first step and there is one.

    The marker goes into the history just before that step, so every replay upgrades at the same turn. Its id names the
    turn because the SDK remembers its first answer for an id: asked while an old turn was replayed, that is "no".
    """
    if not conversation.is_at_start_of_turn(state):
        return None
    return _newest(state, f"after-{state.chat.began_after}")


def upgrade_for(state: State, fact: core.Fact) -> core.Upgraded | None:
    """The newer version that an idle conversation takes in order to understand this signal, if it needs one."""
    return _newest(state, f"idle-at-{state.journal.cursor}") if earlier_turns.needs_newer_version(state, fact) else None


def was_found(state: State, place: str, look: Callable[[], bool]) -> bool:
    """What `look` says of this worker, or in a replay what it said then. Only a "yes" adds to the history."""
    marker = f"endstop-loop-{state.version}-{place}"
    if workflow.unsafe.is_replaying():
        return workflow.patched(marker)
    if (is_found := look()) and not workflow.patched(marker):
        raise NewerRunError(f"This worker's patch_activation_callback must accept {marker!r}.")
    return is_found


def _newest(state: State, place: str) -> core.Upgraded | None:
    for number in sorted((number for number in VERSIONS if number > state.version), reverse=True):
        if workflow.patched(f"endstop-loop-{number}-{place}"):
            return core.Upgraded(number)
    return None

"""How a history records the version of the loop that its run began on."""

from temporalio import workflow

from endstop.loop.versions import VERSIONS, Version


class NewerRunError(Exception):
    """The run began on a newer Endstop. Raising this fails the workflow task, which a newer worker then takes."""


def record(at_most: int | None = None) -> Version:
    """The version of this execution: the newest for a new run, and `at_most` for one that continued as new.

    Every version but the first leaves a patch marker. A worker that is too old for the marker fails its task, where
    it would otherwise go on by other rules. If such a worker began this execution, its version stands from here on.
    """
    if at_most is not None and at_most not in VERSIONS:
        raise NewerRunError(f"This run is on version {at_most} of the loop. Upgrade this worker's Endstop.")
    known = [number for number in sorted(VERSIONS, reverse=True) if at_most is None or number <= at_most]
    return VERSIONS[next(number for number in known if number == 1 or workflow.patched(f"endstop-loop-{number}"))]

"""A run's place in its task queue: Temporal's priority, and its fairness key."""

import os
from collections.abc import Mapping

from temporalio.common import Priority

from endstop.exceptions import ConfigError
from endstop.records.data import digest
from endstop.records.labels import NAME

# A batch gives way to other runs, which have Temporal's default of 3.
BATCH = 4
FAIR_BY = "tenant"
# In bytes. Temporal refuses a longer fairness key.
LONGEST_KEY = 64


def fair_label(given: str | None) -> str:
    name = given or os.environ.get("ENDSTOP_FAIR_BY") or FAIR_BY
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise ConfigError(f"fair_by and ENDSTOP_FAIR_BY are the name of a label, such as 'tenant', not {name!r:.80}.")
    return name


def check(priority: object) -> int:
    if type(priority) is not int or not 1 <= priority <= 5:
        raise ConfigError(f"A priority is a whole number from 1, which goes first, to 5: not {priority!r:.80}.")
    return priority


def of(priority: int | None, labels: Mapping[str, str], fair_by: str) -> Priority:
    """Runs with the same value of the label `fair_by` share a fairness key, and the keys take turns."""
    if (key := labels.get(fair_by)) and len(key.encode()) > LONGEST_KEY:
        key = digest(key)
    return Priority(priority_key=priority, fairness_key=key)

"""Labels: plain text by which runs are found, counted and kept apart. The loop reads an input by these rules."""

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import AfterValidator

from endstop.exceptions import ConfigError

NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,62}")
MOST_LABELS = 16
LONGEST_VALUE = 200
# Temporal refuses a search attribute of 2 KB.
LARGEST = 1_000
# The runs of an eval have this one.
EVAL_LABEL = "endstop.eval"


class ConfinedLabels(dict[str, str]):
    """The labels of what a confined caller starts. Its principal has `fixed` some, and it chose the others itself."""

    def __init__(self, chosen: Mapping[str, str], fixed: Mapping[str, str]) -> None:
        super().__init__({**chosen, **fixed})
        self.fixed = dict(fixed)


def fixed_among(labels: object) -> dict[str, str] | None:
    """Return a run's `fixed_labels`, given the labels that it is started with."""
    return labels.fixed if isinstance(labels, ConfinedLabels) and labels != labels.fixed else None


def _fault(labels: object) -> str | None:
    if not isinstance(labels, Mapping):
        return f'Labels are a dict, such as {{"tenant": "acme"}}, not {labels!r:.80}.'
    for name, value in labels.items():
        if not (isinstance(name, str) and NAME.fullmatch(name)):
            return f"A label's name is a letter and then up to 62 letters, digits, dots, _ or -, not {name!r:.80}."
        if not (isinstance(value, str) and value.isprintable() and value.strip() and len(value) <= LONGEST_VALUE):
            return f"The label {name!r} must be 1 to {LONGEST_VALUE} characters of printable text, not {value!r:.80}."
    if len(labels) > MOST_LABELS or len(ascii(list(labels.items()))) > LARGEST:
        return f"A run may have {MOST_LABELS} labels, of about {LARGEST:,} bytes in all."
    return None


def check_labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    if labels is not None and (fault := _fault(labels)):
        raise ConfigError(fault)
    return dict(labels or {})


def _validated(labels: dict[str, str]) -> dict[str, str]:
    if fault := _fault(labels):
        raise ValueError(fault)
    return labels


Labels = Annotated[dict[str, str], AfterValidator(_validated)]

"""A figure beside what it must be."""

from dataclasses import dataclass

from benchmarks.support.report import figure, progress


@dataclass(frozen=True)
class Finding:
    what: str
    found: str
    target: str
    is_met: bool

    def __post_init__(self) -> None:
        progress(f"{self.what}: {self.found}{'' if self.is_met else ' (MISS)'}")


def at_most(what: str, value: float, most: float, unit: str) -> Finding:
    return Finding(what, f"{figure(value)} {unit}", f"at most {most:,g} {unit}", value <= most)


def exactly(what: str, value: object, wanted: object) -> Finding:
    return Finding(what, str(value), str(wanted), value == wanted)

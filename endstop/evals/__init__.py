"""How well an agent does on a set of cases, over several models or variants."""

from endstop.evals.cases import Case, read_cases
from endstop.evals.report import Change, Report, Trial, VariantReport
from endstop.evals.running import evaluate

__all__ = ["Case", "Change", "Report", "Trial", "VariantReport", "evaluate", "read_cases"]

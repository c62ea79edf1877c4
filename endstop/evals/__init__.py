"""How well an agent does on a set of cases or on real traffic, over several models or variants."""

from endstop.evals.cases import Case, read_cases, write_cases
from endstop.evals.comparing import ComparedCall, Comparison, ComparisonTotals
from endstop.evals.picking import cases_from_runs
from endstop.evals.report import Change, Report, Trial, VariantReport
from endstop.evals.running import evaluate

__all__ = [
    "Case",
    "Change",
    "ComparedCall",
    "Comparison",
    "ComparisonTotals",
    "Report",
    "Trial",
    "VariantReport",
    "cases_from_runs",
    "evaluate",
    "read_cases",
    "write_cases",
]

"""The metrics. None is labelled with a run's id, so their number stays small."""

from typing import Any

from opentelemetry import metrics

from endstop.records.result import AgentResult
from endstop.records.usage import Usage

SECONDS = [0.01 * 2**power for power in range(20)]
TOKENS = [4.0**power for power in range(12)]

_meter = metrics.get_meter("endstop")


def _histogram(name: str, unit: str, description: str, buckets: list[float]) -> metrics.Histogram:
    return _meter.create_histogram(name, unit, description, explicit_bucket_boundaries_advisory=buckets)


_runs = _meter.create_counter("endstop.runs", "{run}", "Runs that ended")
_run_time = _histogram("endstop.run.duration", "s", "From a run's start to its end", SECONDS)
_tool_time = _histogram("endstop.tool.duration", "s", "Tool calls", SECONDS)
_model_time = _histogram("gen_ai.client.operation.duration", "s", "Model calls", SECONDS)
_tokens = _histogram("gen_ai.client.token.usage", "{token}", "Tokens of each model call", TOKENS)
_cost = _meter.create_counter("endstop.cost", "{USD}", "Cost of the model calls whose price is known")
_failures = _meter.create_counter("endstop.model.failures", "{call}", "Model calls that gave no turn")


def run_ended(agent: str, result: AgentResult[Any]) -> None:
    labels = {"gen_ai.agent.name": agent, "endstop.ending": result.ending}
    _runs.add(1, labels)
    _run_time.record(result.duration_ms / 1000, labels)


def model_ended(about: dict[str, Any], usage: Usage, seconds: float, error: str | None) -> None:
    labels = {name: value for name, value in about.items() if name != "gen_ai.conversation.id"}
    _model_time.record(seconds, labels | ({"error.type": error} if error else {}))
    if error:
        _failures.add(1, labels | {"error.type": error})
    if usage.total_tokens:
        _tokens.record(usage.input_tokens, labels | {"gen_ai.token.type": "input"})
        _tokens.record(usage.output_tokens, labels | {"gen_ai.token.type": "output"})
    if usage.cost_usd:
        _cost.add(usage.cost_usd, labels)


def tool_ended(agent: str, tool: str, status: str, seconds: float) -> None:
    _tool_time.record(seconds, {"gen_ai.agent.name": agent, "gen_ai.tool.name": tool, "endstop.tool.status": status})

"""The metrics. None is labelled with a run's id, so their number stays small."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry import metrics

from endstop.models.routing import split
from endstop.records.result import AgentResult
from endstop.records.usage import Usage

SECONDS = [0.01 * 2**power for power in range(20)]
TOKENS = [4.0**power for power in range(12)]

_meter = metrics.get_meter("endstop")


def _histogram(name: str, unit: str, description: str, buckets: list[float]) -> metrics.Histogram:
    return _meter.create_histogram(name, unit, description, explicit_bucket_boundaries_advisory=buckets)


class Gauge:
    """Seconds that are read when the metrics are collected, for each value of one label.

    If several workers in this process give one, the largest counts.
    """

    def __init__(self, name: str, label: str, description: str) -> None:
        self._label = label
        self._sources: list[Callable[[], Mapping[str, float]]] = []
        _meter.create_observable_gauge(name, [self._observe], "s", description)

    @contextmanager
    def read_from(self, source: Callable[[], Mapping[str, float]]) -> Iterator[None]:
        """`source` is called from another thread."""
        self._sources.append(source)
        try:
            yield
        finally:
            self._sources.remove(source)

    def _observe(self, _: metrics.CallbackOptions) -> list[metrics.Observation]:
        largest = dict(sorted(reading for source in list(self._sources) for reading in source().items()))
        return [metrics.Observation(seconds, {self._label: value}) for value, seconds in largest.items()]


_runs = _meter.create_counter("endstop.runs", "{run}", "Runs that ended")
_run_time = _histogram("endstop.run.duration", "s", "From a run's start to its end", SECONDS)
_tool_time = _histogram("endstop.tool.duration", "s", "Tool calls", SECONDS)
_model_time = _histogram("gen_ai.client.operation.duration", "s", "Model calls", SECONDS)
_tokens = _histogram("gen_ai.client.token.usage", "{token}", "Tokens of each model call", TOKENS)
_cost = _meter.create_counter("endstop.cost", "{USD}", "Cost of the model calls whose price is known")
_failures = _meter.create_counter("endstop.model.failures", "{call}", "Model calls that gave no turn")
_step_delay = _histogram("endstop.step.delay", "s", "How long a step waited in its task queue for a worker", SECONDS)
_model_wait = _histogram("endstop.model.wait", "s", "Each stretch for which a model call was held back", SECONDS)
_notifications = _meter.create_counter("endstop.notifications", "{notification}", "What became of notifications")
DATABASE_LAG = Gauge("endstop.database.lag", "endstop.cause", "How far the database is behind Temporal")
NOTIFICATION_DELAY = Gauge(
    "endstop.notification.delay", "endstop.receiver", "How long the oldest undelivered notification has waited"
)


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


def step_began(activity: str, task_queue: str, delay: float) -> None:
    labels = {"endstop.step": activity.removeprefix("endstop."), "endstop.task_queue": task_queue}
    _step_delay.record(max(delay, 0), labels)


def model_waited(model: str, cause: str, seconds: float) -> None:
    _model_wait.record(seconds, {"gen_ai.request.model": split(model)[1], "endstop.cause": cause})


class ModelWait:
    """Times the waits of one call on its worker. Each ends when the next begins, if not before."""

    def __init__(self, model: str) -> None:
        self._model, self._cause, self._began = model, "", 0.0

    def begin(self, cause: str) -> None:
        self.end()
        self._cause, self._began = cause, time.monotonic()

    def end(self) -> None:
        if self._cause:
            model_waited(self._model, self._cause, time.monotonic() - self._began)
        self._cause = ""


def notifications_ended(receiver: str, counts: Mapping[str, int]) -> None:
    for outcome, count in counts.items():
        _notifications.add(count, {"endstop.receiver": receiver, "endstop.outcome": outcome})

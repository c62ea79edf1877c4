"""The limits of a run."""

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Literal, get_args

from pydantic import ConfigDict, Field, with_config

from endstop.exceptions import ConfigError

Duration = float | timedelta

LONGEST_DURATION = timedelta(days=36_500).total_seconds()

# The limits for which `on_max="ask"` holds a run, and those of them that it shares with its sub-agents.
Limit = Literal["max_llm_calls", "max_tool_calls", "max_tokens", "max_cost_usd", "max_duration"]
LIMITS: tuple[Limit, ...] = get_args(Limit)
SHARED_LIMITS: tuple[Limit, ...] = ("max_tokens", "max_cost_usd", "max_duration")
Amounts = dict[Limit, int | float]


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, kw_only=True)
class Budget:
    """What a run may spend. Durations are seconds or timedeltas.

    Args:
        max_llm_calls: Model calls, including failed, lost, summary and wrap-up calls.
        max_tool_calls: Calls to tools other than terminals. After that many, the model is asked for its answer.
        max_llm_retries: The number of provider failures in a row at which the run gives a model up.
        max_parse_retries: How often the model is corrected after a bad turn. One more bad turn ends the run.
        max_rejections: Answers that `accept` may send back.
        max_tokens: Input and output tokens, with those of sub-agents. Checked between steps.
        max_cost_usd: Cost in US dollars, counted like `max_tokens`, for models whose price is known.
        max_duration: Working time, without pauses, sleeps and waits. Checked between steps.
        deadline: All time since the start, including waits. It interrupts whatever is running.
        on_max: With "wrap_up", the last call that the budget allows asks for the answer. With "ask", a run that
            runs out of calls, tool calls, tokens, cost or working time is held, and a person may give it more.
        max_outage: How long to wait for the last model while its provider says "later". The calls that it refuses
            then count in neither `max_llm_retries` nor `max_llm_calls`.
        max_handoffs: How often the run may pass to another agent. After that, the one that has it must finish.
        approval_timeout: How long `on_max="ask"` waits for a person. After that, it is as if they had said no.

    Raises:
        ConfigError: A limit has the wrong type or is out of range, or `on_max` is unknown.
    """

    max_llm_calls: int = 50
    max_tool_calls: int = 10
    max_llm_retries: int = 3
    max_parse_retries: int = 2
    max_rejections: int = 2
    max_tokens: int | None = None
    max_cost_usd: float | None = None
    max_duration: Duration | None = None
    deadline: Duration | None = None
    on_max: Literal["stop", "wrap_up", "ask"] = "stop"
    max_outage: Annotated[Duration | None, Field(exclude_if=lambda value: value is None)] = None
    max_handoffs: Annotated[int, Field(exclude_if=lambda value: value == 5)] = 5
    approval_timeout: Annotated[Duration | None, Field(exclude_if=lambda value: value is None)] = None

    def __post_init__(self) -> None:
        for name in ("max_llm_calls", "max_tool_calls", "max_llm_retries"):
            count(getattr(self, name), f"Budget.{name}")
        for name in ("max_parse_retries", "max_rejections", "max_handoffs"):
            count(getattr(self, name), f"Budget.{name}", least=0)
        if self.max_tokens is not None:
            count(self.max_tokens, "Budget.max_tokens")
        if (cost := self.max_cost_usd) is not None and not (_is_positive(cost) and math.isfinite(cost)):
            raise ConfigError(f"Budget.max_cost_usd must be a positive number or None, not {cost!r}.")
        for name in ("max_duration", "deadline", "max_outage", "approval_timeout"):
            if (duration := getattr(self, name)) is not None:
                object.__setattr__(self, name, seconds(duration, f"Budget.{name}"))
        if self.on_max not in ("stop", "wrap_up", "ask"):
            raise ConfigError(f'Budget.on_max must be "stop", "wrap_up" or "ask", not {self.on_max!r}.')


def amount_of(limits: object, limit: Limit) -> float | None:
    """One limit of a budget or of a sub-agent's share, as a number. None if it has no such limit."""
    amount: Duration | None = getattr(limits, limit, None)
    return amount.total_seconds() if isinstance(amount, timedelta) else amount


def count(value: object, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ConfigError(f"{what} must be a whole number, {least} or more, not {value!r}.")
    return value


def seconds(duration: object, what: str = "A duration") -> float:
    """A positive duration, given in seconds or as a timedelta."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(value, int | float) or not _is_positive(value):
        raise ConfigError(f"{what} must be a positive number of seconds or a timedelta, not {duration!r}.")
    return float(min(value, LONGEST_DURATION))


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0

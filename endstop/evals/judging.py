"""Whether a result passes, and whether a rehearsal did worse or better than its original."""

import inspect
import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from pydantic_core import from_json, to_json

from endstop.agent.config import AgentConfig
from endstop.batch.faults import is_suspect
from endstop.evals.cases import Case, mismatch
from endstop.exceptions import ConfigError
from endstop.records.result import AgentResult
from endstop.runs.reading import answer_types
from endstop.tools.values import as_data

Grader = Callable[[Case, AgentResult[Any]], bool | str | Awaitable[bool | str]]
Verdict = Literal["worse", "better", "changed", "same"]

# A rehearsal meets no person, waits for nothing and runs few tools. So it earns nothing by avoiding these endings.
NOT_THE_AGENTS_DOING = frozenset(
    {"cancelled", "terminated", "rejected", "deadline", "max_duration", "tool_crashed", "internal_error"}
)
UNGRADED = "A quota was spent before its run was graded. Once there is money, evaluate it anew in another folder."
GRADER_REFUSED = re.compile(r"The quota '[\w.-]+' is spent")


def is_ungraded(result: AgentResult[Any]) -> bool:
    """Whether a quota kept its model grader from being called. That is no fault of the answer's."""
    return not (result.error or result.scores) and any(map(GRADER_REFUSED.search, result.warnings))


class Judge:
    """For one variant. The eval's grader is asked only once about each result, since it may call a model."""

    def __init__(self, agent: AgentConfig[Any], grader: Grader | None, min_score: float) -> None:
        self._agent, self._grader, self._min_score = agent, grader, min_score
        self._shapes = answer_types.shapes_of(agent)
        self._said: dict[tuple[str, str], str | None] = {}

    async def fault(self, case: Case, result: AgentResult[Any]) -> str | None:
        """Return why the result doesn't pass, or None if it does."""
        if result.error:
            return result.ending
        if why := _unexpected(case, result):
            return why
        if self._agent.grader and not result.scores:
            return "its grader gave no score"
        for name, score in result.scores.items():
            if score < self._min_score:
                return f"{name} is {score:g}, under {self._min_score:g}"
        return await self._graded(case, result)

    async def verdict(self, case: Case, before: AgentResult[Any], after: AgentResult[Any]) -> Verdict:
        """For a rehearsal that differs from its original. Only a test that both of them have had can rank the two."""
        if before.error or after.error:
            if not before.error:
                return "worse"
            is_earned = not (after.error or before.ending in NOT_THE_AGENTS_DOING or is_suspect(before))
            return "better" if is_earned else "changed"
        least, scored = self._min_score, before.scores.keys() & after.scores.keys()
        passes = {(not _unexpected(case, before), not _unexpected(case, after))}
        passes |= {(before.scores[name] >= least, after.scores[name] >= least) for name in scored}
        # The grader takes today's type of answer, which the original's may not fit.
        if before.parsed != after.parsed and not answer_types.typed(before, self._shapes).error:
            passes.add((not await self._graded(case, before), not await self._graded(case, after)))
        return "worse" if (True, False) in passes else "better" if (False, True) in passes else "changed"

    async def _graded(self, case: Case, result: AgentResult[Any]) -> str | None:
        if not self._grader:
            return None
        if (key := (case.id, result.run_id)) not in self._said:
            said = self._grader(case, answer_types.typed(result, self._shapes))
            said = await said if inspect.isawaitable(said) else said
            if not isinstance(said, bool | str):
                raise ConfigError(f"An eval's grader returns True, False or a reason, not {said!r:.80}.")
            self._said[key] = None if said is True else said or "the grader failed it"
        return self._said[key]


def _unexpected(case: Case, result: AgentResult[Any]) -> str | None:
    return None if case.expected is None else mismatch(from_json(to_json(as_data(case.expected))), result.parsed)

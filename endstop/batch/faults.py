"""Endings that may be no fault of their row's, such as credit that has run out."""

import re
from dataclasses import dataclass
from typing import Any

from endstop.batch.items import Item
from endstop.models.errors import SPENT
from endstop.records.errors import AgentInvalidConfigError, AgentLLMPermanentError, AgentMaxLLMRetriesError
from endstop.records.result import AgentResult

# A bad key, no credit, no access, no such model and a spent quota: none need depend on the input.
ACCOUNT_STATUSES = (401, 402, 403, 404, 429)
# Gemini and xAI refuse a key with a 400.
BAD_KEY = re.compile(r"api[ _]key[ _](not valid|invalid|expired)|(valid|incorrect) api[ _]key")
# How a worker refuses an input, which a batch can't check if it has only the agent's name.
MISFIT = "The input doesn't fit the input_schema"


@dataclass
class Attempt:
    """The runs that an item has had, in order. `is_retry` says that others worked after its last one failed."""

    item: Item
    results: list[AgentResult[Any]]
    is_retry: bool = False

    @property
    def result(self) -> AgentResult[Any]:
        """The last run's, with what they all spent."""
        *earlier, last = self.results
        return last.model_copy(update={"usage": sum((each.usage for each in earlier), last.usage)})

    @property
    def after(self) -> str | None:
        """The run to go on from. A new start would repeat whatever its tools did."""
        return next((each.run_id for each in reversed(self.results) if each.usage.tool_calls), None)


def is_suspect(result: AgentResult[Any]) -> bool:
    match result.error:
        case AgentInvalidConfigError(message=message):
            return MISFIT not in message
        case AgentMaxLLMRetriesError():
            return True
        case AgentLLMPermanentError(status=status, message=message):
            return status in ACCOUNT_STATUSES or any(words.search(message.lower()) for words in (SPENT, BAD_KEY))
        case _:
            return False

"""A model as the grader of an agent's answers."""

from collections.abc import Mapping
from dataclasses import dataclass

from endstop.exceptions import ConfigError
from endstop.models.routing import check_model, split
from endstop.records.models import DISPATCH


@dataclass(frozen=True)
class ModelGrader:
    """Has `model` give a score from 0 to 1 for each criterion, in one call that is charged to the run.

    Args:
        criteria: Each score's name, and what it measures.

    Raises:
        ConfigError: The model is unknown or dispatched, or there are no criteria.
    """

    model: str
    criteria: Mapping[str, str]

    def __post_init__(self) -> None:
        check_model(self.model)
        if split(self.model)[0] == DISPATCH:
            raise ConfigError("A grader runs on the agent's worker. Give it a model that isn't dispatched.")
        if not isinstance(self.criteria, Mapping) or not self.criteria:
            raise ConfigError('A ModelGrader needs criteria, such as {"accuracy": "Every claim is true."}.')

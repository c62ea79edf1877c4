"""Finding the agents in the user's files and modules."""

from collections.abc import Sequence
from typing import Any

from endstop.agent.config import AgentConfig
from endstop.exceptions import ConfigError
from endstop.loading import load_module


def load_agents(sources: Sequence[str]) -> list[AgentConfig[Any]]:
    """Every module-level `AgentConfig` of these files and modules."""
    return list(dict.fromkeys(agent for source in sources for agent in _agents(source).values()))


def load_agent(reference: str) -> AgentConfig[Any]:
    """The agent that FILE_OR_MODULE[:NAME] means. NAME is its variable's name, or else its own."""
    source, colon, name = reference.rpartition(":")
    if not colon or "/" in name or "\\" in name:
        source, name = reference, ""
    agents = _agents(source)
    if name in agents:
        return agents[name]
    fitting = list(dict.fromkeys(agent for agent in agents.values() if name in ("", agent.name)))
    if not name:  # An agent that another hands off to is that one's colleague, and not where a run begins.
        colleagues = [target for agent in fitting for target in agent.handoffs]
        fitting = [agent for agent in fitting if agent not in colleagues]
    originals = [agent for agent in fitting if agent.derived.origin is agent]
    if len(chosen := originals if name and originals else fitting) == 1:
        return chosen[0]
    fault = "has several agents" if chosen else f"has no agent {name!r}"
    raise ConfigError(f"{source} {fault}. Write {source}:NAME with one of: {', '.join(agents)}.")


def _agents(source: str) -> dict[str, AgentConfig[Any]]:
    found = {name: each for name, each in vars(load_module(source)).items() if isinstance(each, AgentConfig)}
    if not found:
        raise ConfigError(f"{source} has no agents. Assign an AgentConfig to a variable at its top level.")
    return found

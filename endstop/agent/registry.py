"""The agents that a worker serves."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from endstop.agent import variants
from endstop.agent.config import AgentConfig
from endstop.agent.subagent import AgentTool
from endstop.exceptions import ConfigError
from endstop.tools.base import Toolset


class Registry:
    """Finds an agent's code by its key. A sub-agent's key is its parent's, then the name of its tool."""

    def __init__(self, agents: Iterable[AgentConfig[Any]]) -> None:
        if isinstance(agents, AgentConfig):
            raise ConfigError(f"Give the agents as a list: [{agents.name}].")
        roots: dict[str, AgentConfig[Any]] = {}
        for agent in agents:
            if not isinstance(agent, AgentConfig):
                raise ConfigError(f"A worker serves AgentConfig objects, and {agent!r:.80} isn't one.")
            first = roots.setdefault(key := variants.key(agent), agent)
            if not variants.agree(first, agent):
                raise ConfigError(f"Two different agents are named {agent.name!r}. Give one a name of its own.")
            # A variant's data comes with its runs, so the original is the one to keep.
            if agent.derived.origin is agent or len(agent.tools) > len(first.tools):
                roots[key] = agent
        roots = {agent.name: agent for agent in roots.values()} | roots  # A lone variant is found by name too.
        self.names = sorted({agent.name for agent in roots.values()})
        self._agents = {key: agent for name, root in roots.items() for key, agent in _family(name, root)}

    def get(self, key: str) -> AgentConfig[Any] | None:
        return self._agents.get(key)

    def tool_names(self, key: str) -> set[str] | None:
        """The tools of an agent and of all below it, or None if some are only known at run time."""
        tools = [tool for _, agent in _family(key, self._agents[key]) for tool in agent.tools]
        return None if any(isinstance(tool, Toolset) for tool in tools) else {tool.name for tool in tools}

    @property
    def models(self) -> set[str]:
        agents = self._agents.values()
        return {name for a in agents for name in (a.model, *a.fallbacks, a.summary_model) if name}

    @property
    def deps(self) -> dict[Callable[[], Any], str]:
        """Each function that opens deps, and an agent that has it."""
        return {agent.deps: agent.name for agent in self._agents.values() if agent.deps}

    @property
    def toolsets(self) -> list[Toolset]:
        return [tool for agent in self._agents.values() for tool in agent.tools if isinstance(tool, Toolset)]


def child_key(parent_key: str, tool: str) -> str:
    return f"{parent_key}/{tool}"


def _family(key: str, agent: AgentConfig[Any]) -> Iterator[tuple[str, AgentConfig[Any]]]:
    yield key, agent
    for tool in agent.tools:
        if isinstance(tool, AgentTool):
            yield from _family(child_key(key, tool.name), tool.agent)

"""The agents that a worker serves."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from endstop.agent import handoff, variants
from endstop.agent.checks import MOST_DEPTH
from endstop.agent.config import AgentConfig
from endstop.agent.subagent import AgentTool
from endstop.exceptions import ConfigError
from endstop.records.findings import WEB_SEARCH
from endstop.records.steps import handoff_key
from endstop.tools.base import Tool, Toolset


class Registry:
    """Finds an agent's code by its key. A sub-agent's key is its parent's, then the name of its tool.

    See `handoff_key` for that of an agent which a run is handed to.
    """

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
            if agent.derived.origin is agent or len(agent.derived.tools) > len(first.derived.tools):
                roots[key] = agent
        roots = {agent.name: agent for agent in roots.values()} | roots  # A lone variant is found by name too.
        self.names = sorted({agent.name for agent in roots.values()})
        self._roots = roots
        self._agents = {key: agent for name, root in roots.items() for key, agent in self._family(name, root)}

    @property
    def all_names(self) -> set[str]:
        """With those of sub-agents, and with the aliases of their tools, which are by default named after them."""
        agents = self._agents.values()
        delegating = [tool for agent in agents for tool in agent.tools if isinstance(tool, AgentTool)]
        return {agent.name for agent in agents} | {alias for tool in delegating for alias in tool.aliases}

    def get(self, key: str) -> AgentConfig[Any] | None:
        return self._agents.get(key)

    def tool_names(self, key: str) -> dict[str, str] | None:
        """Today's name for each name or alias of a tool, in an agent and all below it.

        It is None if some tools are only known at run time.
        """
        family = [agent.derived for _, agent in self._family(key, self._agents[key])]
        sources = [tool for derived in family for tool in derived.tools]
        tools = [each for each in sources if isinstance(each, Tool)]
        names = {name: tool.name for tool in tools for name in tool.names}
        if any(derived.settings.web_search for derived in family):
            names[WEB_SEARCH] = WEB_SEARCH
        return names if len(tools) == len(sources) else None

    def current_names(self, key: str, tools: Sequence[str]) -> tuple[str, ...]:
        """Today's names for tools that may belong to any agent under the same root as `key`."""
        if not tools:
            return ()
        root = key.partition("/")[0]
        family = [agent.derived for own, agent in self._agents.items() if own.partition("/")[0] == root]
        in_use = {tool.name for derived in family for tool in derived.tools}
        renamed = {old: new for derived in family for old, new in derived.renamed.items() if old not in in_use}
        return tuple(dict.fromkeys(renamed.get(name, name) for name in tools))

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

    def _family(self, key: str, home: AgentConfig[Any], depth: int = 0) -> Iterator[tuple[str, AgentConfig[Any]]]:
        if depth > MOST_DEPTH:
            raise ConfigError(f"With their handoffs, sub-agents nest more than {MOST_DEPTH} deep at {key!r}.")
        for agent in self.team(home):
            yield (own := key if agent is home else handoff_key(key, agent.name)), agent
            for tool in agent.tools:
                if isinstance(tool, AgentTool):
                    for name in tool.names:  # A run that began before a rename has the old name in its key.
                        yield from self._family(child_key(own, name), tool.agent, depth + 1)

    def team(self, home: AgentConfig[Any]) -> Iterable[AgentConfig[Any]]:
        """`home`, and all that its run can be handed to. A name is looked for among those, then among all."""
        team, edges = {home.name: home}, [(home, target) for target in home.handoffs]
        while edges:
            agent, target = edges.pop(next((at for at, edge in enumerate(edges) if not isinstance(edge[1], str)), 0))
            found = team.get(target) or self._roots.get(target) if isinstance(target, str) else target
            if not found:
                raise ConfigError(
                    f"Agent {agent.name!r} hands off to {target!r}, which isn't served here. Serve it too."
                )
            if found.name not in team:
                team[found.name] = found
                edges += [(found, each) for each in found.handoffs]
            if team[found.name].derived.origin is not found.derived.origin:
                raise ConfigError(f"Two different agents are named {found.name!r}. Give one a name of its own.")
            handoff.check_answers(agent, team[found.name])
        return team.values()


def child_key(parent_key: str, tool: str) -> str:
    return f"{parent_key}/{tool}"

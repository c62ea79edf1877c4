"""`call.earlier`: the trails of a run and of the runs above it, as a policy reads them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, overload

from endstop.activities.job import Job
from endstop.agent.authority import EarlierCall
from endstop.exceptions import EndstopError
from endstop.records.steps import CallStep, Verify
from endstop.records.trail import TrailCall
from endstop.tools.arguments import decode_arguments
from endstop.tools.base import Tool

TOO_LARGE = "This run has made too many calls, or too large ones, for `call.earlier` to hold them all."


class EarlierCalls(Sequence[EarlierCall]):
    """It notes whether it `was_read`, since only then must the ruling keep its place among the others.

    If the calls couldn't be fetched, only a policy that reads them gets the error.
    """

    def __init__(self, calls: Sequence[TrailCall] | EndstopError, tools: "_Tools") -> None:
        self._stored, self._tools, self.was_read = calls, tools, False

    @cached_property
    def _calls(self) -> tuple[EarlierCall, ...]:
        self.was_read = True
        if isinstance(self._stored, EndstopError):
            raise self._stored
        return tuple(
            EarlierCall(tool=self._tools.name_of(call), arguments=_Arguments(self._tools, call), status=call.status)
            for call in self._stored
        )

    @overload
    def __getitem__(self, index: int) -> EarlierCall: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[EarlierCall]: ...
    def __getitem__(self, index: int | slice) -> EarlierCall | Sequence[EarlierCall]:
        return self._calls[index]

    def __iter__(self) -> Iterator[EarlierCall]:
        return iter(self._calls)

    def __len__(self) -> int:
        return len(self._calls)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._calls == tuple(other)

    __hash__ = None  # type: ignore[assignment]  # As for a list.

    def __repr__(self) -> str:
        """A policy that only logs its call doesn't rule by the earlier ones, so this is no reading."""
        return "<unknown calls>" if isinstance(self._stored, EndstopError) else f"<{len(self._stored)} calls>"


async def earlier_calls(job: Job, step: CallStep | Verify, tool: Tool) -> EarlierCalls:
    tools = _Tools(job, step.run.key, tool)
    try:
        page = await job.host.trail(step.run.id, step.run.uid, step.progress)
        pages = [page]
        while page.parent:
            pages.insert(0, page := await job.host.trail(page.parent))
        if any(page.is_dropped for page in pages):
            raise EndstopError(TOO_LARGE)
        return EarlierCalls([call for page in pages for call in await _with_sub_agents(job, page.calls)], tools)
    except EndstopError as error:
        return EarlierCalls(error, tools)


async def _with_sub_agents(job: Job, calls: Sequence[TrailCall]) -> Sequence[TrailCall]:
    """With the calls of each sub-agent that didn't hand them over, from its own history."""
    whole: list[TrailCall] = []
    for call in calls:
        whole.append(call)
        if call.sub_agent:
            if (below := (await job.host.final_trail(call.sub_agent)).calls) is None:
                raise EndstopError(TOO_LARGE)
            whole += await _with_sub_agents(job, below)
    return whole


class _Tools:
    """Finds the tool of an earlier call without asking a toolset, which would take a request for each."""

    def __init__(self, job: Job, key: str, current: Tool) -> None:
        self._registry, self._key, self._current = job.resources.registry, key, current

    def of(self, call: TrailCall) -> Tool | None:
        if call.key == self._key and call.tool in self._current.names:
            return self._current
        return agent.derived.tool(call.tool) if (agent := self._registry.get(call.key)) else None

    def name_of(self, call: TrailCall) -> str:
        """Today's name, so that a cap also counts the calls from before a rename."""
        return agent.derived.renamed.get(call.tool, call.tool) if (agent := self._registry.get(call.key)) else call.tool


class _Arguments(Mapping[str, Any]):
    """Validated on first use, so that they have the types and the defaults that `call.arguments` has.

    Where the tool is gone, or no longer takes them, they are the JSON data that it ran with.
    """

    def __init__(self, tools: _Tools, call: TrailCall) -> None:
        self._find_tool, self._text = partial(tools.of, call), call.arguments

    @cached_property
    def _values(self) -> dict[str, Any]:
        if tool := self._find_tool():
            with suppress(Exception):
                return tool.validate(decode_arguments(self._text, tool.exact_schema))
        return decode_arguments(self._text, {})

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)

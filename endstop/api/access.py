"""`Caller`: what one request's principal may see and do. Every route reaches runs through it."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from pydantic import BaseModel

from endstop.api.errors import Problem, RefusedError
from endstop.api.outside import View
from endstop.api.principal import Principal, Right, rights_of
from endstop.api.service import Service, service_of
from endstop.api.streams import EventStream, error_frame
from endstop.client import Client
from endstop.exceptions import ConfigError, RunNotFoundError
from endstop.records import ids
from endstop.records.data import digest
from endstop.records.labels import ConfinedLabels
from endstop.records.result import Pending
from endstop.runs.finding.summaries import RunSummary
from endstop.runs.handles.conversation import run_or_turn
from endstop.runs.handles.handle import RunHandle
from endstop.runs.reading.askers import ASKER
from endstop.runs.starting.options import RunOptions

DEFAULT_PRIORITY = 3
# A sub-agent's or a retry's id adds to that of its run, and so passes the limit on an id that is given.
LONGEST_ID = 1_000
# A caller that has all of these may decide in another's name alone.
FULL_RIGHTS: tuple[Right, ...] = ("read", "start", "control", "decide")


@dataclass(frozen=True)
class Caller:
    principal: Principal
    service: Service
    client: Client

    @property
    def confinement(self) -> str:
        """The same for all who see the same runs, and empty for those who see them all."""
        agents, labels = self.principal.agents, self.principal.labels
        if agents is None and not labels:
            return ""
        return digest([None if agents is None else sorted(agents), sorted(labels.items())])

    @cached_property
    def view(self) -> View:
        return View(self.principal)

    def may(self, *rights: Right) -> bool:
        return set(rights) <= set(rights_of(self.principal))

    def require(self, *rights: Right) -> None:
        if missing := [right for right in rights if not self.may(right)]:
            raise RefusedError(403, f"This takes the right to {missing[0]}, which {self.principal.name!r} lacks.")

    def require_unless_user(self, right: Right) -> None:
        """For what a run's user may do without this right: answer a question, or stop a turn."""
        if not self.may("read", "start"):
            self.require(right)

    def check_may_settle(self, item: Pending) -> None:
        if item.kind == "question":
            self.require_unless_user("decide")
        else:
            self.require("decide")

    def refuse_if_confined(self, **fields: object) -> None:
        """For the fields that would widen a caller's authority. None stands for one that wasn't given."""
        if self.principal.is_confined and (given := [name for name, value in fields.items() if value is not None]):
            raise RefusedError(403, f"A confined caller can't set `{given[0]}`.")

    def check_agent(self, agent: str) -> None:
        if self.principal.agents is not None and agent not in self.principal.agents:
            raise RefusedError(403, f"The agent {agent!r:.80} isn't one of yours.")

    def labels(self, given: Mapping[str, str] | None) -> dict[str, str]:
        """Those given, with the principal's own."""
        for key, value in self.principal.labels.items():
            if (given or {}).get(key, value) != value:
                raise RefusedError(403, f"Your label {key!r} is {value!r}, and can't be another.")
        return {**(given or {}), **self.principal.labels}

    def options(self, agent: str, body: BaseModel | None = None) -> dict[str, Any]:
        """The `RunOptions` that this body asks for, with the principal's own, if it may start this agent so."""
        options = {name: getattr(body, name, None) for name in RunOptions.__annotations__}
        self.require("start")
        self.check_agent(agent)
        self.refuse_if_confined(context=options["context"])
        if self.principal.is_confined:
            if (options["priority"] or DEFAULT_PRIORITY) < DEFAULT_PRIORITY:
                raise RefusedError(403, f"A confined caller's `priority` is {DEFAULT_PRIORITY} or a later one.")
            # With none, a turn would have the context of whoever sent the message before it.
            options["context"] = self.principal.context or {}
            return options | {"labels": ConfinedLabels(self.labels(options["labels"]), self.principal.labels)}
        return options | {"labels": self.labels(options["labels"])}

    def decider(self, by: str | None = None) -> str:
        """A caller that holds only some rights is named too, so that it can't pass for another."""
        self.refuse_if_confined(by=by)
        if not by or by == self.principal.name:
            return self.principal.name
        return by if self.may(*FULL_RIGHTS) else f"{by} (through {self.principal.name})"

    async def find(self, id: str) -> RunSummary:
        """The run that the caller means by `id`. Another's raises exactly what an unknown one does."""
        for candidate in ids.confined_meanings(id, self.confinement) if self.confinement else [id]:
            if (run := await self._summary(candidate)) and await self.sees(run):
                return run
        raise RunNotFoundError(f"There is no run {id!r:.300}.")

    async def run(self, id: str, message_id: str | None = None) -> RunHandle[Any]:
        """The handle of what `find` finds, or of the turn that answers one of its messages."""
        return run_or_turn(self.client.get((await self.find(id)).id), message_id)

    async def claim(self, id: str) -> str:
        """The id under which to start what the caller calls `id`: that of its run, if it has one already.

        A confined caller's new ids all get its own ending, so that it can't tell whether another has taken one.
        """
        if ids.check_id(id) in (".", ".."):
            raise ConfigError(f"The id {id!r} can't be part of a URL. Use another.")
        if self.view.has_inside and not self.confinement:
            return id
        with suppress(RunNotFoundError):
            return (await self.find(id)).id
        own = ids.confined_id(id, self.confinement) if self.confinement else id
        if (excess := len(own.encode()) - ids.LONGEST_ID) > 0:
            raise ConfigError(f"Your ids may have {len(id.encode()) - excess} bytes. Shorten this one.")
        # Only a caller that sees every run can have put one here.
        if (run := await self._summary(own)) and not await self.sees(run):
            raise RefusedError(409, f"The id {id!r} can't be used. Use another.")
        return own

    async def sees(self, run: RunSummary) -> bool:
        """A sub-agent's run, and an undo, belong to the agent of the run at the top."""
        if not (self.principal.labels.items() <= run.labels.items() and self.view.shows(run)):
            return False
        if self.principal.agents is None:
            return True
        above = ids.id_above(run.id) if run.kind == "undo" else run.parent_id
        if above and (parent := await self._summary(above)):
            return await self.sees(parent)
        return run.agent in self.principal.agents

    def respond(self, body: BaseModel, status: int = 200) -> Response:
        """A response with as much of `body` as the caller may see."""
        return Response(self.view.json(body), status, media_type="application/json")

    def stream(
        self, frames: AsyncGenerator[str, None], on_error: Callable[[Problem], str] = error_frame
    ) -> EventStream:
        """A response that sends these, within the server's limits on streams."""
        return EventStream(frames, self.service.streams, self.confinement, self.principal, on_error)

    async def _summary(self, id: str) -> RunSummary | None:
        if id and id.isprintable() and len(id.encode()) <= LONGEST_ID:
            with suppress(RunNotFoundError):
                return await self.client.get(id).summary()
        return None


def may(*rights: Right) -> Any:
    """The dependency that gives a route its `Caller`, who must have these rights."""

    async def caller(request: Request) -> Caller:
        service = service_of(request)
        found = Caller(request.scope["endstop.principal"], service, await service.connected())
        found.require(*rights)
        ASKER.set(found.confinement)
        return found

    return Depends(caller)


Anyone = Annotated[Caller, may()]
Reader = Annotated[Caller, may("read")]
Inspector = Annotated[Caller, may("read", "inspect")]
Starter = Annotated[Caller, may("start")]
Controller = Annotated[Caller, may("control")]
Decider = Annotated[Caller, may("decide")]

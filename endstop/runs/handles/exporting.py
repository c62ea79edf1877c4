"""A run or a turn as a file. `testing/recording.py` replays it as a test."""

import os
from pathlib import Path
from typing import Any, Literal

from endstop.exceptions import ConfigError, ControlError
from endstop.records import events as on
from endstop.records.data import Data, added
from endstop.records.errors import AgentError
from endstop.records.ids import is_about_budget
from endstop.records.messages import ToolResult, Turn
from endstop.records.result import Pending
from endstop.records.trail import Trail
from endstop.runs.handles.handle import RunHandle, outline_of, past_of
from endstop.runs.starting import retry_fork


class RecordedRound(Data):
    """`asked` has the ids of the calls that went before a person, and `steering` what came while the model wrote."""

    turn: Turn
    kind: on.TurnKind
    results: tuple[ToolResult, ...] = ()
    asked: tuple[str, ...] = ()
    # By the call's id, the arguments that a person was shown, or that a policy put in place of the model's.
    arguments: dict[str, Any] = {}  # noqa: RUF012
    confirmation: on.Decided | None = None
    steering: tuple[str, ...] = ()
    # The untrusted sources that the model had read by way of a sub-agent, memory or another run. No replay has those.
    untrusted: tuple[str, ...] = added(())


class Recording(Data):
    """An exported run or turn. `path` and `earlier` are the handoffs and the trail that it began with."""

    format: Literal[1]
    run_id: str
    agent: str
    input: str
    context: dict[str, Any]
    allowed_tools: tuple[str, ...] | None
    rounds: tuple[RecordedRound, ...]
    answer: Any
    error: AgentError | None
    message_id: str = added("")
    path: tuple[str, ...] = added(())
    earlier: Trail = added(Trail())


async def export(run: RunHandle[Any], path: str | os.PathLike[str]) -> None:
    """Save an ended run or turn as a file for `replay`. It holds the input, the context, and every reply and result.

    A turn's also has the calls of the turns before it, since a policy may rule by those.

    Raises:
        ControlError: It hasn't ended, never began, is a whole conversation, or has lost events to retention.
        ConfigError: The file can't be written.
    """
    text = (await recording_of(run)).model_dump_json(indent=1)
    try:
        Path(path).write_text(text + "\n", encoding="utf-8")
    except OSError as failure:
        raise ConfigError(f"Can't write {path}: {failure.strerror}.") from None


async def recording_of(run: RunHandle[Any]) -> Recording:
    retry_fork.check_ended(outline := await outline_of(run), "exported")
    assert outline.result
    past = past_of(run)
    events = [event async for event in past.events(run.id, outline.after)]
    if not (began := next((event for event in events if isinstance(event, on.RunStarted)), None)):
        if (error := outline.result.error) and not outline.has_task:
            raise ControlError(
                f"{outline.name} ended as {error.category} before any model call, so there is nothing to replay. "
                f"{error.message}"
            )
        raise ControlError(f"{outline.name} can't be exported, since its first events are no longer kept.")
    rounds = _rounds(events)
    steps = [event.step for event in events if isinstance(event, on.ModelReplied) and event.kind != "summary"]
    start: dict[str, Any] = {}
    if steps and (outline.turn or outline.request.resumes):
        first = await past.moment(outline, steps[0])
        start = {"path": first.path, "earlier": first.trail}
    own_tools = {call.name for each in rounds for call in each.turn.calls} - {"read_artifact"}
    if steps and (indirect := set((await past.moment(outline, steps[-1])).trail.untrusted) - own_tools):
        for index, step in enumerate(steps):
            read = tuple(name for name in (await past.moment(outline, step)).trail.untrusted if name in indirect)
            rounds[index] = rounds[index].model_copy(update={"untrusted": read})
    return Recording(
        format=1,
        run_id=run.id,
        message_id=outline.turn.message_id if outline.turn else "",
        agent=began.agent,
        input=began.input,
        context=outline.run.context,
        allowed_tools=outline.request.allowed_tools,
        rounds=tuple(rounds),
        answer=outline.result.parsed,
        error=outline.result.error,
        **start,
    )


def _rounds(events: list[on.Event]) -> list[RecordedRound]:
    rounds: list[dict[str, Any]] = []
    early: list[str] = []
    for event in events:
        match event:
            case on.ModelStarted():
                early = []
            case on.ModelReplied() if event.kind != "summary":
                turn = event.turn.model_copy(update={"native": None})
                rounds.append(
                    {"turn": turn, "kind": event.kind, "results": [], "asked": [], "arguments": {}, "steering": early}
                )
            case on.Steered():
                early.append(event.text)
            case on.ToolEnded():
                rounds[-1]["results"].append(event.result)
                if event.rewritten is not None:
                    rounds[-1]["arguments"].setdefault(event.result.call_id, event.rewritten)
            case on.Asked(pending=Pending(kind="approval")):
                rounds[-1]["asked"].append(event.pending.call_id)
                rounds[-1]["arguments"].setdefault(event.pending.call_id, event.pending.arguments)
            case on.WaitStarted() if event.rewritten is not None:
                rounds[-1]["arguments"].setdefault(event.wait.call_id, event.rewritten)
            case on.Decided() if is_about_budget(event.id):
                pass
            case on.Decided(decision="approved" | "denied") if rounds[-1]["kind"] == "answer":
                rounds[-1]["confirmation"] = event
    return [RecordedRound(**each) for each in rounds]

"""Controlling a run in flight. Each control also works with no worker up, and then waits for one."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from endstop.cli.connection import connect
from endstop.cli.display.lines import awaited, plural
from endstop.cli.display.output import note, print_json, say
from endstop.cli.options import Files, Json, RunId, read_json, read_labels, read_object, read_parts, read_text, user
from endstop.exceptions import CodecError, ConfigError, ControlError

if TYPE_CHECKING:
    from endstop.runs.handles.handle import RunHandle

Item = Annotated[
    str | None, typer.Argument(metavar="ITEM", help="The pending item. Leave it out if there is only one.")
]


async def steer(
    id: RunId,
    text: Annotated[str | None, typer.Argument(metavar="TEXT", help="The message, or - to read it from stdin.")] = None,
    file: Files = None,
    message_id: Annotated[
        str | None, typer.Option("--id", metavar="TEXT", help="The message's id, which makes it safe to send again.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Give the model a message before its next call."""
    message = read_parts(text, file, "TEXT")

    async def send(run: "RunHandle[Any]") -> str:
        await run.steer(message, id=message_id)
        return "The model gets the message before its next call."

    await _control(id, send, as_json)


async def pause(id: RunId, as_json: Json = False) -> None:
    """Start no further step. What is in flight goes on to its end."""

    async def send(run: "RunHandle[Any]") -> str:
        await run.pause()
        return f"Paused {id}."

    await _control(id, send, as_json)


async def resume(id: RunId, as_json: Json = False) -> None:
    """Let a paused run go on."""

    async def send(run: "RunHandle[Any]") -> str:
        await run.resume()
        return f"Resumed {id}."

    await _control(id, send, as_json)


async def cancel(
    id: Annotated[str | None, typer.Argument(metavar="ID", help="The run's id.")] = None,
    label: Annotated[
        list[str] | None,
        typer.Option("--label", metavar="NAME=VALUE", help="In place of ID: every run with this label. Repeatable."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Stop what is in flight, and end the run, or a conversation's turn, as cancelled."""
    if (id is None) == (not label):
        raise ConfigError("Give either a run's ID or --label NAME=VALUE.")
    if id is None:
        labels = read_labels(label)
        ids = await (await connect()).cancel(labels=labels)
        if as_json:
            print_json({"cancelled": ids})
        else:
            for each in ids:
                say(each)
            note(f"Cancelling {plural(len(ids), 'run')}.", "dim")
        return

    async def send(run: "RunHandle[Any]") -> str:
        await run.cancel()
        try:
            status = await run.status()
        except CodecError as error:
            return f"Sent the cancel, which needs no codec, but can't say what became of it. {error}"
        if status.state == "idle":
            return f"No turn of {id} is running now. The conversation stays open."
        return f"{id} has ended as {status.ending}." if status.ending else f"Cancelling {id}."

    await _control(id, send, as_json)


async def approve(
    id: RunId,
    item: Item = None,
    arguments: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="All the arguments to use instead, or the new limits: an object, or @FILE."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Let a call run, confirm an answer, or raise a budget."""
    edited = read_object(arguments, "--arguments")

    async def send(run: "RunHandle[Any]") -> str:
        chosen = item or await _only_item(run)
        if await run.approve(chosen, edited, by=user()):
            return f"Approved {chosen}."
        return f"Sent the approval of {chosen}. It holds only if a worker finds the arguments valid."

    await _control(id, send, as_json)


async def deny(
    id: RunId,
    item: Item = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="The model reads it.")] = "",
    as_json: Json = False,
) -> None:
    """Refuse a call, a question, an answer or more budget."""

    async def send(run: "RunHandle[Any]") -> str:
        chosen = item or await _only_item(run)
        await run.deny(chosen, reason, by=user())
        return f"Denied {chosen}."

    await _control(id, send, as_json)


async def answer(
    id: RunId,
    words: Annotated[
        list[str],
        typer.Argument(metavar="[ITEM] TEXT", help="The item if several are pending, and the answer or -."),
    ],
    as_json: Json = False,
) -> None:
    """Answer the model's question."""
    if len(words) > 2:
        raise ConfigError('Put the answer in quotes: endstop answer ID [ITEM] "TEXT"')
    text = read_text(words[-1])

    async def send(run: "RunHandle[Any]") -> str:
        chosen = words[0] if len(words) == 2 else await _only_item(run)
        if words == [chosen]:
            raise ConfigError(f"{chosen} is the question's id. Give the answer after it.")
        await run.answer(chosen, text, by=user())
        return f"Answered {chosen}."

    await _control(id, send, as_json)


async def deliver(
    id: RunId,
    key: Annotated[str, typer.Argument(metavar="KEY", help="What a call waits for. `endstop show` has it.")],
    payload: Annotated[
        str | None, typer.Argument(metavar="PAYLOAD", help="The call's result, or - to read it from stdin.")
    ] = None,
    parse: Annotated[bool, typer.Option("--parse", help="PAYLOAD is JSON, or @FILE with JSON in it.")] = False,
    as_json: Json = False,
) -> None:
    """Give a waiting call its result."""
    if parse and payload is None:
        raise ConfigError("--parse needs a PAYLOAD.")
    given = None if payload is None else read_text(payload)
    value = read_json(given, "PAYLOAD") if parse and given is not None else given

    async def send(run: "RunHandle[Any]") -> str:
        keys = [wait.key for wait in (await run.status()).waits if wait.key]
        await run.deliver(key, value)
        if key in keys:
            return f"Delivered {key!r}."
        others = f" The run waits for {', '.join(map(repr, keys))}." if keys else ""
        return f"No call waits for {key!r} now. Its first delivery is kept for one that does.{others}"

    await _control(id, send, as_json)


async def _control(id: str, send: Callable[["RunHandle[Any]"], Awaitable[str]], as_json: bool) -> None:
    from endstop.cli.pollers import absence

    client = await connect()
    outcome = await send(run := client.get(id))
    if as_json:
        try:
            print_json(await run.status())
        except CodecError as error:
            raise CodecError(f"This was sent, since it needs no codec, but the status can't be read. {error}") from None
    else:
        say(outcome)
    if notice := await absence(client, id):
        note(notice)


async def _only_item(run: "RunHandle[Any]") -> str:
    match await run.pending():
        case [item]:
            return item.id
        case []:
            raise ControlError(f"Run {run.id!r} awaits nothing.")
        case items:
            listed = "".join(f"\n  {awaited(item)}" for item in items)
            raise ControlError(f"Run {run.id!r} awaits several things. Name one after its id:{listed}")

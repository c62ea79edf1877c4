"""The child's side: run one handler, and report in lines of JSON."""

import asyncio
import faulthandler
import inspect
import json
import pickle
import socket
import threading
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from endstop.activities.processes.packing import PackedCall, unpack
from endstop.activities.results import UnfinishedError, as_content, unshowable
from endstop.activities.usercode import exits
from endstop.activities.usercode.running import describe
from endstop.files.file import to_inline
from endstop.tools.base import OutcomeUnknownError, ToolError
from endstop.tools.context import checkpoint_json
from endstop.tools.waiting import as_outcome


def main(descriptor: int) -> None:
    faulthandler.enable()
    worker, lock = socket.socket(fileno=descriptor), threading.Lock()
    worker.set_inheritable(False)

    def send(kind: str, text: str, trace: str = "") -> None:
        with lock:
            worker.sendall(json.dumps([kind, text, trace]).encode() + b"\n")

    with worker.makefile("rb") as incoming:
        packed = pickle.load(incoming)
    send(*_run(packed, send))
    # Leave the socket open, so that it closes only when this process exits.
    worker.detach()


def _run(packed: PackedCall, send: Callable[[str, str], None]) -> tuple[str, str, str]:
    try:
        handler = unpack(
            packed, lambda text: send("write", str(text)), lambda data: send("checkpoint", checkpoint_json(data))
        )
    except BaseException as error:
        return "not_run", f"Its process couldn't load the tool or its arguments. {describe(error)}", _trace()
    try:
        value = handler()
        if inspect.isawaitable(value):  # An async function behind a sync decorator.
            value = asyncio.run(_awaited(value))
    except OutcomeUnknownError as error:
        return "outcome_unknown", str(error), ""
    except ToolError as error:
        return "failed", str(error) or describe(error), ""
    except BaseException as error:
        shown = error if isinstance(error, Exception) else exits.as_error(packed.name, error)
        return "failed", describe(shown), _trace()
    if wait := as_outcome(value):
        return "wait", wait.model_dump_json(), ""
    try:
        text, files = as_content(value)
        for file in files:
            send("file", to_inline(file).model_dump_json())
        return "ok", text, ""
    except UnfinishedError as error:
        return "failed", str(error), ""
    except Exception as error:
        return "ok", unshowable(error), ""


def _trace() -> str:
    return traceback.format_exc().rstrip()


async def _awaited(value: Awaitable[Any]) -> Any:
    return await value

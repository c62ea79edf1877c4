"""An agent whose tools run in child processes."""

import ctypes
import os
import signal
import subprocess
import sys
import threading

from pydantic import BaseModel

from endstop import AgentConfig, ToolContext, ToolError, tool
from tests.workflows.durable_agents import log

UNPICKLABLE = threading.Lock()


class Order(BaseModel):
    cents: int


@tool(process=True)
def facts(ctx: ToolContext, order: Order) -> list:
    with UNPICKLABLE:
        return [os.getppid(), ctx.run_id, ctx.context, ctx.idempotency_key, isinstance(order, Order), order]


def misbehave(ctx: ToolContext, how: str) -> object:
    ctx.write("halfway")
    match how:
        case "tool_error":
            raise ToolError("No such order.")
        case "error":
            raise KeyError("cents")
        case "sys_exit":
            sys.exit(3)
        case "os_exit":
            os._exit(7)
        case "signal":
            if not os.fork():  # It keeps the line to the worker open.
                signal.pause()
            os.kill(os.getpid(), signal.SIGKILL)
    return b"\xff"


def spin(ctx: ToolContext) -> None:
    helper = subprocess.Popen([sys.executable, "-Sc", "import signal; signal.pause()"])
    ctx.write("halfway")
    log(f"spin {os.getpid()} {helper.pid}")
    # Like a long call into C, it keeps the GIL and runs no signal handler, but it leaves the CPU to other tests.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.PyDLL(None).sleep(3_600)


def locked(lock):
    return tool(name="locked", process=True)(lambda: lock.locked())


agent = AgentConfig(
    name="processes",
    model="compat/local",
    tools=[
        facts,
        locked(UNPICKLABLE),
        tool(name="here")(misbehave),
        tool(name="there", process=True)(misbehave),
        tool(process=True)(spin),
        tool(name="brief", process=True, timeout=15)(spin),
        tool(name="impatient", process=True, timeout=0.2)(spin),
    ],
)

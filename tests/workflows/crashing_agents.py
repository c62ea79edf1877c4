"""An agent with a tool that ends its worker."""

import ctypes
import os
import resource
import signal

from endstop import AgentConfig, tool
from tests.workflows.durable_agents import charge, note


@tool
def die(how: str) -> None:
    if how == "segfault":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(7)


agent = AgentConfig(name="crashing", model="compat/local", tools=[charge, note, die])

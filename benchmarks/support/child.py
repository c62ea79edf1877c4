"""A process's own side of `Process`. The peers import this too, so it needs only the standard library."""

import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any


def ready(greeting: Any = None, answer: Callable[[Any], Any] = lambda question: None) -> None:
    """Tell the benchmark that this process is up, answer its questions, and exit if it goes away."""
    channel = socket.socket(fileno=os.dup(sys.stdin.fileno()))

    def say(value: Any) -> None:
        channel.sendall(f"{json.dumps(value)}\n".encode())

    def converse() -> None:
        try:
            for line in channel.makefile():
                say(answer(json.loads(line)))
        finally:
            os._exit(1)

    say(greeting)
    threading.Thread(target=converse, daemon=True).start()

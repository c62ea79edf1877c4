"""Choosing ports on loopback."""

import os
import random
import socket
from collections.abc import Container

HOST = "127.0.0.1"

# Below the range that systems give to outgoing connections, so that none takes a port during a restart.
SPARE_PORTS = range(20_000, 32_000)


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        if os.name == "posix":  # As the server does, ignore closed connections left by its last start.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    with socket.socket() as probe:  # Some systems let that bind shadow a listener on all interfaces.
        probe.settimeout(0.2)
        return probe.connect_ex((HOST, port)) != 0


def free_port(*preferred: int, avoid: Container[int | None] = ()) -> int:
    """The first of `preferred` that is free, else any. A 0 among them is passed over."""
    candidates = (*preferred, *random.SystemRandom().sample(SPARE_PORTS, 200))
    return next(port for port in candidates if port and port not in avoid and is_free(port))

"""A process that imports packages once, and forks a child for each request. `forked.py` is the other end.

Its stdin is a socket. A request is four descriptors: a socket of its own, and the child's standard streams. The child
reads its orders from that socket, and the server writes there first the child's id and then its exit status.

The fork server of `multiprocessing` won't do, since its children skip `atexit` and the rest of Python's usual exit.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading
from contextlib import suppress

LIBRARIES = list(sys.path)


def serve(packages):
    """It returns only in a child, with that child's orders."""
    gc.disable()
    for name in packages:
        importlib.import_module(name)
    assert threading.active_count() == 1, "A fork would lose the thread that an import has started."
    gc.freeze()  # Or each child would copy all of this memory, in its first collection.
    gc.enable()
    lines = {}

    def tell(line, number):
        with suppress(ConnectionError):
            line.sendall(b"%d\n" % number)

    def reap(*_):
        for pid in list(lines):
            with suppress(ChildProcessError):  # A handler that interrupted this one has reaped it.
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    with lines.pop(pid) as line:
                        tell(line, os.waitstatus_to_exitcode(status))

    signal.signal(signal.SIGCHLD, reap)
    with socket.socket(fileno=os.dup(0)) as requests:
        while descriptors := socket.recv_fds(requests, 1, 4)[1]:
            line, streams = socket.socket(fileno=descriptors[0]), descriptors[1:]
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
            if pid := os.fork():
                lines[pid] = line
                tell(line, pid)
            else:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                while lines:
                    lines.popitem()[1].close()
                for number, stream in enumerate(streams):
                    os.dup2(stream, number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
            for stream in streams:
                os.close(stream)
            if not pid:
                with line, line.makefile() as orders:
                    return json.loads(orders.readline())
    os.killpg(0, signal.SIGKILL)  # The tests' process has gone, and may have left forks running.
    return None


def settle(orders):
    """Take on what a new interpreter would have been started with."""
    os.chdir(orders["cwd"])
    os.environ.clear()
    os.environ.update(orders["env"])
    sys.path[:] = [*orders["path"], *LIBRARIES]
    importlib.invalidate_caches()
    # Python's objects for the streams remember whether those could seek, and were terminals.
    text = {"encoding": "utf-8", "closefd": False}
    sys.stdin = sys.__stdin__ = os.fdopen(0, **text)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", **text)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, errors="backslashreplace", **text)


if __name__ == "__main__":
    settle(orders := serve(sys.argv[1:]))
    while orders["is_server"]:
        settle(orders := serve(orders["arguments"]))
    sys.argv = orders["arguments"]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)

"""The HTTP API as a process, of today's code or of a release. Each token is a tenant's name, or `operator`."""

import threading
from pathlib import Path
from typing import Any

import endstop
from benchmarks.support import child
from endstop.api import Principal, create_app, serving
from endstop.api.principal import RIGHTS

OPERATOR = "operator"


async def auth(request: Any) -> Principal:
    name = request.headers["authorization"].removeprefix("Bearer ")
    return Principal(name, may=RIGHTS, labels={} if name == OPERATOR else {"tenant": name})


if __name__ == "__main__":
    with serving.listen("127.0.0.1", 0) as listener, serving.served(create_app(auth=auth), listener):
        child.ready({"url": serving.url_of(listener), "code": str(Path(endstop.__file__).parent)})
        threading.Event().wait()

"""What holds no data, and so needs no token: the console's files, and the health check."""

import asyncio
from contextlib import suppress
from pathlib import Path

from fastapi import APIRouter, Request, Response

from endstop.api.errors import RefusedError
from endstop.api.service import service_of
from endstop.exceptions import ServerError
from endstop.runs.reading.patience import is_reachable

router = APIRouter(include_in_schema=False)

CONSOLE = Path(__file__).parents[2] / "console"
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob: data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# Written out, since the machine's own table may be wrong, and a browser runs no module of another type.
TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


@router.api_route("/", methods=["GET", "HEAD"])
async def index() -> Response:
    return await console_file("index.html")


@router.api_route("/console/{name:path}", methods=["GET", "HEAD"])
async def console_file(name: str) -> Response:
    return await asyncio.to_thread(_read, name)


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> dict[str, str]:
    with suppress(ServerError):
        if await is_reachable((await service_of(request).connected()).temporal):
            return {"state": "serving"}
    raise RefusedError(503, "The Temporal server can't be reached.")


def _read(name: str) -> Response:
    """The name is looked up among the files, and never joined to a path."""
    files = {file.relative_to(CONSOLE).as_posix(): file for file in CONSOLE.rglob("*") if file.suffix in TYPES}
    if name not in files:
        raise RefusedError(404, "The console has no such file.")
    file = files[name]
    return Response(file.read_bytes(), media_type=TYPES[file.suffix], headers={"Content-Security-Policy": POLICY})

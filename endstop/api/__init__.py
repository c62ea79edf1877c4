"""The HTTP API and the console, as an ASGI app. It needs the extra `serve`."""

from importlib.util import find_spec

from endstop import exceptions

if not all(map(find_spec, ("fastapi", "uvicorn", "ag_ui"))):
    raise ModuleNotFoundError(f"The HTTP API needs more packages. {exceptions.how_to_install('serve')}")

from endstop.api.app import create_app
from endstop.api.principal import Principal
from endstop.api.webhooks import signed_with

__all__ = ["Principal", "create_app", "signed_with"]

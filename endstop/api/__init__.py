"""The HTTP API and the console, as an ASGI app. It needs an extra: `pip install 'endstop[serve]'`."""

from importlib.util import find_spec

if not all(map(find_spec, ("fastapi", "uvicorn", "ag_ui"))):
    raise ModuleNotFoundError("The HTTP API needs an extra: pip install 'endstop[serve]'")

from endstop.api.app import create_app
from endstop.api.principal import Principal
from endstop.api.webhooks import signed_with

__all__ = ["Principal", "create_app", "signed_with"]

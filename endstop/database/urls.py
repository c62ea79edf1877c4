"""Which database a process has."""

import os
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from temporalio.client import Client

from endstop.exceptions import ConfigError, how_to_install
from endstop.server.connection import local_folder

VARIABLE = "ENDSTOP_DATABASE_URL"
SQLITE = "sqlite:///"
POSTGRES = "postgresql+psycopg"
FORMS = "postgresql://USER:PASSWORD@HOST/NAME or sqlite:///PATH"


def chosen(client: Client, given: str | None) -> str | None:
    """Return the URL as SQLAlchemy takes it, or None if there is no database.

    Only the local server has a default. With any other, each machine would get a file of its own.
    """
    if url := configured(given):
        return url
    return SQLITE + str(folder / "endstop.db") if (folder := local_folder(client)) else None


def configured(given: str | None) -> str | None:
    """Return the URL that was given, or else the variable's. A malformed one raises a `ConfigError`."""
    if given is not None and not isinstance(given, str):
        raise ConfigError(f"A database is given as a URL, {FORMS}, and not as a {type(given).__name__}.")
    if url := (given or os.environ.get(VARIABLE, "")).strip():
        return _checked(url, "The database's URL" if given else VARIABLE)
    return None


def name_of(url: str) -> str:
    """Return what a message may say of it. A password can stand before the host, or in the query."""
    if url.startswith(SQLITE):
        return url
    parts = urlsplit(url)
    return f"postgresql://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _checked(url: str, source: str) -> str:
    scheme, _, rest = url.partition("://")
    if url.startswith(SQLITE) and (path := url.removeprefix(SQLITE)) not in ("", ":memory:"):
        return SQLITE + str(Path(path).expanduser().absolute())
    if scheme not in ("postgresql", "postgres", POSTGRES):  # It isn't quoted, since it may hold a password.
        raise ConfigError(f"{source} must be like {FORMS}.")
    try:
        parts = urlsplit(url)
        is_sound = "@" not in parts.path + parts.fragment and ("," in parts.netloc or parts.port != 0)
    except ValueError:
        is_sound = False
    if not is_sound:
        raise ConfigError(f"{source} is malformed. In a password, write / as %2F, ? as %3F, # as %23 and @ as %40.")
    if not find_spec("psycopg"):
        raise ConfigError(f"{source} names PostgreSQL. {how_to_install('postgres')}")
    return f"{POSTGRES}://{rest}"

"""Importing the user's files and modules."""

import importlib
import importlib.util
import sys
import sysconfig
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from endstop.exceptions import ConfigError
from endstop.records.data import digest

# The line to show is the user's own, not the one in a library that it called.
LIBRARIES = (str(Path(__file__).parent), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")


def load_object(reference: str) -> object:
    """What MODULE_OR_FILE:NAME means. Raises `ConfigError` if it can't be imported, or has no such name."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise ConfigError(f"{reference!r} names no object. Write MODULE:NAME or FILE.py:NAME.")
    try:
        return getattr(load_module(source), name)
    except AttributeError:
        raise ConfigError(f"{source} has nothing called {name!r} at its top level.") from None


def load_module(source: str) -> ModuleType:
    """The module of a file or a dotted name. Raises `ConfigError` if there is none, or it fails to import."""
    is_module = not source.endswith(".py") and all(part.isidentifier() for part in source.split("."))
    if not is_module and not Path(source).is_file():
        raise ConfigError(f"There is no file {source!r}. Give a Python file, or a module's dotted name.")
    _make_importable(Path.cwd())
    try:
        return importlib.import_module(source) if is_module else _load_file(Path(source).resolve())
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise ConfigError(f"There is no module {source!r}. A file's name must end in .py.") from None
        raise ConfigError(f"{source} failed to import{_place(error)}: {_cause(error)}") from None


def _load_file(file: Path) -> ModuleType:
    """Under the name by which its neighbours import it, so that it runs once and its agents exist once."""
    if (file.parent / "__init__.py").exists() and file.stem.isidentifier():
        root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
        _make_importable(file.parent, last=True)
        name = ".".join(file.relative_to(root).with_suffix("").parts)
    else:
        root, name = file.parent, file.stem
    _make_importable(root)
    if _finds(name, file):
        return importlib.import_module(name)
    # Its name is another module's, or no name at all.
    loader = SourceFileLoader(f"endstop_agents_{digest(ascii(file))}", str(file))
    if loader.name not in sys.modules:
        spec = importlib.util.spec_from_file_location(loader.name, file, loader=loader)
        assert spec
        sys.modules[loader.name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[loader.name])
    return sys.modules[loader.name]


def _finds(name: str, file: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ModuleNotFoundError, ValueError):
        return False
    return bool(spec and spec.origin and Path(spec.origin).resolve() == file)


def _make_importable(folder: Path, *, last: bool = False) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(len(sys.path) if last else 0, str(folder))


def _place(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f" at {error.filename}, line {error.lineno}"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(LIBRARIES)]
    return f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""


def _cause(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return 'it exits. Put the code that runs it as a script under `if __name__ == "__main__":`.'
    return f"{type(error).__name__}: {error.msg if isinstance(error, SyntaxError) else error}"

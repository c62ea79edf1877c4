"""A forked child's own copy of the native library inside Temporal's SDK.

That library keeps one table of its sleeping threads for the whole process, which points into those threads' memory. A
fork copies the table but not the threads, so a runtime that the child starts sometimes follows a stale pointer and
crashes. Nothing can empty the table. But a library that is loaded again, from another file, has a table of its own.
"""

import shutil
import sys
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from endstop import forks

NAME = "temporalio.bridge.temporal_sdk_bridge"
_loading = forks.Lock()


def renew_before_next_runtime() -> None:
    """Call it in a child whose parent had a runtime. The copy takes 40 MB, so it is made only when it is needed."""
    names = vars(sys.modules[NAME])
    inherited = names["init_runtime"]
    if sys.platform != "linux" or inherited.__module__ == __name__:
        return

    def init_runtime(options: Any) -> Any:
        with _loading:
            if names["init_runtime"] is init_runtime:
                # Where the copy can't be written or run, the inherited library still works most of the time.
                fresh = {"init_runtime": inherited}
                with suppress(OSError, ImportError):
                    fresh = vars(_load_copy(sys.modules[NAME]))
                _replace(names, fresh)
        return names["init_runtime"](options)

    names["init_runtime"] = init_runtime


def _load_copy(module: ModuleType) -> ModuleType:
    with TemporaryDirectory(prefix="endstop-core-") as folder:  # A library that is loaded outlives its file.
        path = shutil.copy(str(module.__file__), folder)
        loader = ExtensionFileLoader(NAME, path)
        try:
            fresh = module_from_spec(ModuleSpec(NAME, loader, origin=path))
            loader.exec_module(fresh)
        finally:
            sys.modules[NAME] = module
    return fresh


def _replace(names: dict[str, Any], fresh: dict[str, Any]) -> None:
    """The SDK's modules import some of the library's classes by name, such as the errors that they catch."""
    successors = {id(names[name]): new for name, new in fresh.items() if name in names and not name.startswith("__")}
    for name, module in list(sys.modules.items()):
        if name.startswith("temporalio."):
            held = vars(module)
            held.update({key: successors[id(value)] for key, value in list(held.items()) if id(value) in successors})

"""How a handler and its arguments cross to a child process. Only JSON comes back."""

import importlib
import importlib.util
import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import FunctionType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from endstop.tools.context import ToolContext
from endstop.tools.function import FunctionTool


@dataclass(frozen=True)
class PackedCall:
    name: str
    argv: list[str]
    # The file of each module that `call` names, since one that was loaded by its path can't be found by its name.
    files: dict[str, str]
    call: bytes


def pack(name: str, handler: Callable[[], Any], ctx: ToolContext) -> bytes:
    pickler = _Pickler(call := io.BytesIO(), ctx)
    pickler.dump(
        {
            "run_id": ctx.run_id,
            "idempotency_key": ctx.idempotency_key,
            "context": dict(ctx.context),
            "last_checkpoint": ctx.last_checkpoint,
        }
    )
    pickler.dump(handler)
    return pickle.dumps(PackedCall(name, sys.argv, pickler.files, call.getvalue()))


def unpack(packed: PackedCall, write: Callable[[str], None], checkpoint: Callable[[Any], None]) -> Callable[[], Any]:
    sys.argv = packed.argv
    sys.meta_path.append(_Finder(packed.files))
    unpickler = _Unpickler(io.BytesIO(packed.call))
    unpickler.ctx = ToolContext(**unpickler.load(), write=write, checkpoint=checkpoint)
    handler: Callable[[], Any] = unpickler.load()
    return handler


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """What a module defines goes by name, so that the child makes its own locks and clients. The rest is copied."""

    def __init__(self, file: io.BytesIO, ctx: ToolContext) -> None:
        super().__init__(file)
        self._ctx = ctx
        self.files: dict[str, str] = {}

    def persistent_id(self, value: object) -> str | None:
        return "ctx" if value is self._ctx else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type) and value.__module__ != "__main__":
            module = sys.modules.get(value.__module__)
            if file := getattr(module, "__file__", None):
                self.files[value.__module__] = file
                # The decorator has put the tool under its function's name, where pickle would look for the function.
                named = getattr(module, value.__qualname__, None)
                if isinstance(named, FunctionTool) and named.function is value:
                    return _function_of, (value.__module__, value.__qualname__)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    ctx: ToolContext

    def persistent_load(self, pid: object) -> ToolContext:
        return self.ctx


@dataclass(frozen=True)
class _Finder:
    files: dict[str, str]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (file := self.files.get(name)):
            return None
        return importlib.util.spec_from_file_location(name, file, loader=SourceFileLoader(name, file))


def _function_of(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name).function

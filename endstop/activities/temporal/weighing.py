"""How much memory a value takes, and giving back what is no longer used.

A value's JSON is a poor guide. A string takes up to four bytes for each character, and more once it has been encoded.
A small record takes many times its JSON, and a text that the transcript and the journal share is there only once.
"""

import asyncio
import ctypes
import gc
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType

# These belong to the program and not to the value, and everything else can be reached from them.
SHARED = (type, ModuleType, FunctionType, BuiltinFunctionType)
# The allocator rounds each object up, by this much on average.
PADDING = 8
# About a millisecond of work.
OBJECTS_AT_A_TIME = 1_000


async def weigh(*values: object) -> int:
    """The bytes of all the objects that `values` lead to. It lets the event loop run meanwhile."""
    waiting, total = list(values), 0
    # It holds the objects too, since the id of one that was freed could be given to another.
    seen: dict[int, object] = {}
    while waiting:
        if id(value := waiting.pop()) in seen or isinstance(value, SHARED):
            continue
        seen[id(value)] = value
        total += sys.getsizeof(value) + PADDING
        # The collector leaves out a dictionary's keys if they are all strings.
        waiting += [*value, *value.values()] if type(value) is dict else gc.get_referents(value)
        if len(seen) % OBJECTS_AT_A_TIME == 0:
            await asyncio.sleep(0)
    return total


def give_back_memory() -> None:
    """Collect garbage. glibc would keep what that frees, in an arena for each thread, so it is told to return it."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

"""Whatever is public and can be called says what it does."""

import inspect

from tests.surface.package import INTERNAL, exports
from tests.surface.python import members


def callables():
    for name, value in exports().items():
        if inspect.isclass(value) or inspect.isfunction(value):
            yield name, value
        for member_name, member in members(value).items() if inspect.isclass(value) else ():
            if inspect.isroutine(member) or isinstance(member, property):
                yield f"{name}.{member_name}", member


def has_docstring(value):
    """A dataclass that has none gets its signature as one."""
    doc = (value.__doc__ or "").strip()
    return bool(doc) and not (inspect.isclass(value) and doc.startswith(f"{value.__name__}("))


def test_every_public_class_function_method_and_property_has_a_docstring():
    public = {name: value for name, value in callables() if not INTERNAL.match(name)}
    assert "endstop.SyncClient.connect" in public
    assert [name for name, value in public.items() if not has_docstring(value)] == []

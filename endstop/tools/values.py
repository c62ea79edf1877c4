"""Validated values as JSON data, with nothing masked, left out or reworded.

Pydantic's own dump is for showing a value to others. It hides secrets and excluded fields, and runs serialisers.
"""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal, get_args, get_origin

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from endstop.files.file import File
from endstop.records.data import clean

SECRETS = (Secret, SecretStr, SecretBytes)
SEQUENCES = (list, tuple, deque, Iterator)


def as_data(value: Any) -> Any:
    """`value` as a model would have to write it: each field under the name by which it is validated."""
    return _walk(value, typed=False)


def as_given(value: Any) -> Any:
    """As `as_data`, but that a model's unset fields are left out, so that they are still unset once it is validated.

    A default that is computed, such as a time or a uuid, is written all the same. It would otherwise be made anew.
    """
    return _walk(value, typed=False, keeps_unset=True)


def fields_as_given(arguments: Any) -> dict[str, Any]:
    """A call's own parameters are all written, since a handler can't tell which of them were given."""
    return {key: as_given(item) for key, item in (_entries(arguments) or {}).items()}


def essence(value: Any) -> Any:
    """Equal for two values only if they have the same types and the same data throughout."""
    return _walk(value, typed=True)


def _walk(value: Any, *, typed: bool, keeps_unset: bool = False) -> Any:
    data: Any
    walk = partial(_walk, typed=typed, keeps_unset=keeps_unset)
    if isinstance(value, SECRETS):
        data = walk(value.get_secret_value())
    elif isinstance(value, RootModel):
        data = walk(value.root)
    elif (named := _entries(value)) is not None:
        left_out = _unset_keys(value) if keeps_unset and isinstance(value, BaseModel) else ()
        data = {key: walk(item) for key, item in named.items() if key not in left_out}
    elif isinstance(value, SEQUENCES):
        data = [walk(item) for item in value]
    elif isinstance(value, set | frozenset):
        data = sorted(map(walk, value), key=repr)
    else:
        data = _leaf(value)
    return (type(value).__qualname__, data) if typed else data


def _unset_keys(model: BaseModel) -> set[str]:
    unset = {name: info for name, info in type(model).model_fields.items() if name not in model.model_fields_set}
    return {key_of(name, info) for name, info in unset.items() if _is_implied(getattr(model, name), info)}


def _is_implied(value: Any, info: FieldInfo) -> bool:
    """Whether a field that is left out gets this value whenever it is validated."""
    if get_origin(info.annotation) is Literal and len(get_args(info.annotation)) == 1:
        return False  # It may be the tag that tells the members of a union apart.
    if info.default_factory is None:
        return (value == info.default) is True
    code = getattr(info.default_factory, "__code__", None)
    is_constant = code and not (code.co_names or code.co_freevars or code.co_argcount)
    if info.default_factory_takes_validated_data or not (is_constant or as_given(value) in ({}, [], "")):
        return False
    return (value == info.get_default(call_default_factory=True)) is True


def _entries(value: Any) -> dict[str, Any] | None:
    """The parts of a value that JSON holds as an object."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {key_of(name, info): getattr(value, name) for name, info in fields.items()} | (value.model_extra or {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        known = getattr(value, "__pydantic_fields__", {})
        given = [field for field in dataclasses.fields(value) if field.init]
        return {key_of(field.name, known.get(field.name)): getattr(value, field.name) for field in given}
    if isinstance(value, Mapping):
        return {key if type(key) is str else _key(key): item for key, item in value.items()}
    return None


def key_of(name: str, info: FieldInfo | None) -> str:
    """The key under which a field is validated."""
    alias = info and info.validation_alias
    for choice in alias.choices if isinstance(alias, AliasChoices) else [alias]:
        if isinstance(choice, str):
            return choice
        if isinstance(choice, AliasPath) and len(choice.path) == 1:
            return str(choice.path[0])
    return name


def _key(key: Any) -> str:
    [text] = to_jsonable_python({key: None}, fallback=str)
    return str(text)


def _leaf(value: Any) -> Any:
    try:
        data = to_jsonable_python(value, fallback=_describe)
    except ValueError:  # Bytes that aren't text, or half a surrogate pair.
        return clean(repr(value))
    return str(data) if isinstance(data, float) and data - data != 0 else data


def _describe(value: Any) -> Any:
    """An object that only its own validator knows. The default repr has an address, which differs each time."""
    if type(value).__str__ is object.__str__ and type(value).__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
        return {name: str(item) for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return clean(str(value))


def with_generated(given: Any, value: Any, again: Any) -> Any:
    """`given`, with what two validations of it made differently written in, as `value` has it."""
    if isinstance(value, RootModel) and isinstance(again, RootModel):
        return with_generated(given, value.root, again.root)
    ours, theirs = _entries(value), _entries(again)
    if isinstance(given, dict) and ours is not None and theirs is not None:
        filled = dict(given)
        for key, item in ours.items():
            if essence(item) != essence(other := theirs.get(key)):
                filled[key] = with_generated(given[key], item, other) if key in given else as_data(item)
        return filled
    lists = (given, value, again)
    if all(isinstance(each, list | tuple | deque) for each in lists) and len({*map(len, lists)}) == 1:
        return [with_generated(*parts) for parts in zip(*lists, strict=True)]
    return given if essence(value) == essence(again) else as_data(value)


def first_difference(one: Any, other: Any) -> str:
    """The path to where two results of `as_data` differ."""
    if isinstance(one, list) and isinstance(other, list):
        one, other = dict(enumerate(one)), dict(enumerate(other))
    if isinstance(one, dict) and isinstance(other, dict):
        for key, item in one.items():
            if item != other.get(key):
                return f"{key}.{first_difference(item, other.get(key))}".removesuffix(".")
    return ""


def lost_in_json(value: Any, path: str) -> str | None:
    """Why JSON wouldn't hold some part of `value`, if so. Pydantic would write it all the same."""
    if isinstance(value, SECRETS):
        return f"{path} is a secret, which would arrive as asterisks"
    if isinstance(value, File):
        return f"{path} is a File, which must stand beside the object, as in [ticket, File(...)]"
    if isinstance(value, bytes | bytearray) and (b"\0" in value or value.decode(errors="ignore").encode() != value):
        return f"{path} has bytes that aren't text. A file goes beside the object, as in [ticket, File(data=...)]"
    if isinstance(value, Mapping) and len(_entries(value) or ()) < len(value):
        return f"{path} has two keys that are the same as text"
    if isinstance(value, list | tuple | deque | set | frozenset):
        parts: Mapping[Any, Any] = dict(enumerate(value))
    else:
        parts = _entries(value) or {}
    return next(filter(None, (lost_in_json(item, f"{path}[{key!r}]") for key, item in parts.items())), None)

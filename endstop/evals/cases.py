"""An eval's cases, from Python or from a file, and whether an answer is the expected one."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from endstop.batch import formats, reading
from endstop.batch.text import decode
from endstop.exceptions import ConfigError
from endstop.files.content import as_parts
from endstop.files.file import File
from endstop.records.lines import on_one_line
from endstop.tools.values import as_data

COLUMNS = ("id", "input", "expected", "context", "run", "step", "message_id", "run_uid")


@dataclass(frozen=True, kw_only=True)
class Case:
    """One job for an eval: an `input` with its `context`, or else a past `run`, which is forked at `step`.

    An answer must match `expected`, unless that is None. Of an object, only the fields that it names are compared.

    Attributes:
        message_id: If `run` is a conversation, the message whose turn is meant.
        run_uid: `cases_from_runs` sets it, to tell this run from a later one with its id. If the run has gone, a case
            that has it is skipped, and one that lacks it is an error.

    Raises:
        ConfigError: It has both an input and a run, or neither, or a field that is only for the other of the two.
    """

    id: str
    input: Any = None
    expected: Any = None
    context: Mapping[str, Any] = field(default_factory=dict)
    run: str | None = None
    step: int = 1
    message_id: str | None = None
    run_uid: str | None = None

    def __post_init__(self) -> None:
        if (self.input is None) == (self.run is None):
            raise ConfigError(f"Case {self.id!r:.80} needs either an input or a past run's id.")
        if self.run is not None and self.context:
            raise ConfigError(f"Case {self.id!r:.80} is a past run, which has its own context.")
        for name, value in (("message_id", self.message_id), ("run_uid", self.run_uid)):
            if value is not None and (self.run is None or not isinstance(value, str)):
                raise ConfigError(f"The {name} of case {self.id!r:.80} is text, and goes with a past run's id.")


def read_cases(path: str | os.PathLike[str], *, encoding: str | None = None) -> list[Case]:
    """Return the cases in a JSON Lines or CSV file, whose keys or columns are a `Case`'s fields.

    Without ids, a case's id is its position. In a CSV, an `expected` object or list is written as JSON.

    Raises:
        ConfigError: The file can't be read, is empty or is malformed. The message names the line and the cause.
    """
    try:
        text = decode(Path(path).read_bytes(), encoding)
        is_json = formats.looks_like_json(text) or reading.SUFFIXES.get(Path(path).suffix.lower()) == "jsonl"
        records = (
            formats.json_objects(text) if is_json else formats.whole_table(text, lambda name: _key(name) in COLUMNS)
        )
        if not text.strip() or not (found := list(records)):
            raise ConfigError("The file has no cases.")
        return [_case(record, str(position), is_json) for position, record in enumerate(found, 1)]
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from error
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def write_cases(cases: Iterable[Case], path: str | os.PathLike[str]) -> None:
    """Save cases as JSON Lines, in place of any file that is there. Of a past run, the file has only the ids.

    Raises:
        ConfigError: A case's input has a file, `path` is named as another format, or it can't be written.
    """
    if reading.SUFFIXES.get(Path(path).suffix.lower(), "jsonl") != "jsonl":
        raise ConfigError(f"Cases are saved as JSON Lines, so give {path} the ending .jsonl.")
    lines = "".join(map(_line, cases))
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(lines, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Can't write {path}: {error.strerror}.") from error


def _line(case: Case) -> str:
    if not isinstance(case, Case):
        raise ConfigError(f"Give a list of `Case`s, not of {case!r:.80}.")
    if any(isinstance(part, File | Path) for part in as_parts(case.input)):
        raise ConfigError(f"Case {case.id!r:.80} has a file, which a file of cases can't hold.")
    fields = {name: getattr(case, name) for name in COLUMNS}
    fields |= {"context": dict(case.context) or None, "step": None if case.step == 1 else case.step}
    given = {name: as_data(value) for name, value in fields.items() if value is not None}
    return on_one_line(to_json(given).decode()) + "\n"


def mismatch(expected: Any, answer: Any, place: str = "the answer") -> str | None:
    """The first way in which JSON data differs from what was expected. Text may differ in case and outer spaces."""
    if isinstance(expected, dict) and isinstance(answer, dict):
        found = (
            mismatch(value, answer[key], f"{place}'s {key}") if key in answer else f"{place} has no {key}"
            for key, value in expected.items()
        )
        return next(filter(None, found), None)
    if isinstance(expected, list) and isinstance(answer, list) and len(expected) == len(answer):
        found = (mismatch(*pair, f"{place}[{at}]") for at, pair in enumerate(zip(expected, answer, strict=True)))
        return next(filter(None, found), None)
    if _plain(expected) == _plain(answer) or _are_one_number(expected, answer):
        return None
    return (
        f"{place} is {json.dumps(answer, ensure_ascii=False):.200}, not {json.dumps(expected, ensure_ascii=False):.200}"
    )


def _plain(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value)).strip().casefold()


def _are_one_number(one: Any, other: Any) -> bool:
    """A `Decimal` comes as text, and so does a CSV's cell. A leading zero marks a code, and not a number."""
    texts = [_plain(one), _plain(other)]
    with suppress(ArithmeticError):
        return not any(text[:1] == "0" and text[1:2].isdigit() for text in texts) and Decimal(texts[0]) == Decimal(
            texts[1]
        )
    return False


def _key(name: str) -> str:
    return name.strip().lower()


def _case(record: formats.Record, position: str, is_json: bool) -> Case:
    place = f"line {record.line}"
    for name in map(_key, record.fields):
        # With a misspelt `expected`, every answer would pass.
        if name not in COLUMNS and (
            name.startswith("expect") or difflib.get_close_matches(name, ["expected"], cutoff=0.7)
        ):
            raise ConfigError(f"{place}: {name!r} is no field of a case. Did you mean 'expected'?")
        # With a misnamed `run`, its input would be run for real.
        if name not in COLUMNS and re.fullmatch(r"(past.?)?run.?id|past.?run", name):
            raise ConfigError(
                f"{place}: {name!r} is no field of a case. Name it 'run' to rehearse that run, or drop it."
            )
    fields = {_key(name): value for name, value in record.fields.items() if _key(name) in COLUMNS and value != ""}
    expected, step = fields.get("expected"), str(fields.get("step") or 1).removesuffix(".0")
    if not is_json and isinstance(expected, str) and expected.lstrip().startswith(("{", "[")):
        try:
            expected = json.loads(expected)
        except ValueError as error:
            raise ConfigError(f"{place}: The expected answer isn't JSON: {error}.") from None
    if not step.isdecimal():
        raise ConfigError(f"{place}: A step is a whole number, not {step!r:.40}.")
    id = reading.read_id(place, fields["id"]) if fields.get("id") is not None else position
    context = reading.read_context(place, fields.get("context"))
    try:
        run = str(fields["run"]) if fields.get("run") else None
        # Beside an input, these are only columns of the file's own.
        past = {name: str(fields[name]) for name in ("message_id", "run_uid") if run and fields.get(name) is not None}
        input = fields.get("input")
        return Case(id=id, input=input, expected=expected, context=context, run=run, step=int(step), **past)
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None

"""Text with files in it: what an input, a steering message and a tool's result all come down to."""

from collections.abc import Sequence
from typing import NamedTuple

from endstop.artifacts import Artifacts
from endstop.artifacts.errors import StoreError
from endstop.exceptions import ConfigError
from endstop.files.checking import Fitted
from endstop.files.file import File, fitted, fitted_now
from endstop.records.files import TEXT, FileRef
from endstop.records.limits import MOST_FILES

Parts = str | File | Sequence[str | File]


class Content(NamedTuple):
    """`text` has each file's label where the file stands."""

    text: str
    files: tuple[File, ...] = ()

    def refs(self) -> tuple[FileRef, ...]:
        """Raises `ConfigError` if a file is unfit. It blocks, unless `check` has been awaited."""
        _check_count(self.files)
        return _refs([part for file in self.files for part in fitted_now(file)])

    async def check(self) -> tuple[FileRef, ...]:
        return _refs(await self._parts())

    async def store(self, artifacts: Artifacts, holder: str) -> tuple[FileRef, ...]:
        """`holder` is the id of the run that they are for. Deleting it deletes them.

        Raises what `check` does, or a `StoreError`.
        """
        refs = _refs(parts := await self._parts())
        await store(parts, artifacts, holder)
        return refs

    async def _parts(self) -> list[Fitted]:
        """One file at a time, so that a message with many leaves turns for others."""
        _check_count(self.files)
        parts: list[Fitted] = []
        for file in self.files:
            if len(parts := parts + await fitted(file)) > MOST_FILES:
                break
        return parts


async def store(parts: Sequence[Fitted], artifacts: Artifacts, holder: str) -> None:
    for ref, data in parts:
        try:
            await artifacts.holds.take(holder, ref.id)
            await artifacts.put_file(ref.id, data)
        except StoreError as error:
            raise type(error)(f"The file {ref.name!r} couldn't be put in the artifact store. {error}") from error


def _refs(parts: Sequence[Fitted]) -> tuple[FileRef, ...]:
    if len(parts) > MOST_FILES:
        counted = "each attachment, page of a TIFF and piece of a long picture"
        raise ConfigError(f"A message may have {MOST_FILES} files, and this one has more if {counted} is counted.")
    return tuple(part.ref for part in parts)


def _check_count(files: Sequence[File]) -> None:
    if len(files) > MOST_FILES:
        raise ConfigError(f"A message may have {MOST_FILES} files, and this one has {len(files):,}.")


def opened(file: File) -> list[str | File]:
    """A document's text and then the files within it, or any other file as it is. This blocks, and raises as `refs`."""
    first, *rest = fitted_now(file)
    if first.ref.media_type != TEXT:
        return [file]
    return [first.data.decode(), *(File(data=data, name=ref.name) for ref, data in rest)]


def joined(parts: Sequence[str | File]) -> Content:
    return Content("\n".join(map(str, parts)), tuple(part for part in parts if isinstance(part, File)))


def as_parts(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]

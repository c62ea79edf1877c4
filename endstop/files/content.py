"""Text with files in it: what an input, a steering message and a tool's result all come down to."""

from collections.abc import Sequence
from typing import NamedTuple

from endstop.artifacts import Artifacts
from endstop.artifacts.errors import StoreError
from endstop.exceptions import ConfigError
from endstop.files.file import File, checked_ref, ref_of
from endstop.records.files import FileRef
from endstop.records.limits import MOST_FILES

Parts = str | File | Sequence[str | File]


class Content(NamedTuple):
    """`text` has each file's label where the file stands."""

    text: str
    files: tuple[File, ...] = ()

    def refs(self) -> tuple[FileRef, ...]:
        """Raises `ConfigError` if a file is unfit. It blocks, unless `check` has been awaited."""
        self._check_count()
        return tuple(map(ref_of, self.files))

    async def check(self) -> tuple[FileRef, ...]:
        """One file at a time, so that a message with many leaves turns for others."""
        self._check_count()
        return tuple([await checked_ref(file) for file in self.files])

    async def store(self, artifacts: Artifacts, holder: str) -> tuple[FileRef, ...]:
        """`holder` is the id of the run that they are for. Deleting it deletes them.

        Raises what `check` does, or a `StoreError`.
        """
        for ref, file in zip(refs := await self.check(), self.files, strict=True):
            try:
                await artifacts.holds.take(holder, ref.id)
                await artifacts.put_file(ref.id, file.data)
            except StoreError as error:
                raise type(error)(f"The file {ref.name!r} couldn't be put in the artifact store. {error}") from error
        return refs

    def _check_count(self) -> None:
        if len(self.files) > MOST_FILES:
            raise ConfigError(f"A message may have {MOST_FILES} files, and this one has {len(self.files):,}.")


def joined(parts: Sequence[str | File]) -> Content:
    return Content("\n".join(map(str, parts)), tuple(part for part in parts if isinstance(part, File)))


def as_parts(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]

import re

import pytest

from endstop.artifacts import Artifacts, open_store
from endstop.records.data import size
from endstop.tools.artifact import artifact_reader
from endstop.tools.base import InvalidArgumentsError, ToolError
from tests.support.calls import call

KEY = "ab" * 16


@pytest.fixture
def reader_of(tmp_path):
    async def make(text):
        store = Artifacts(open_store(str(tmp_path)))
        await store.put_text(KEY, text)
        return artifact_reader(store)

    return make


async def pages(reader, **arguments):
    offset = 0
    while offset is not None:
        page = await call(reader, artifact=KEY, offset=offset, **arguments)
        assert size(page) < 12_200
        header, _, body = page.partition("\n")
        yield body
        offset = int(onward[1]) if (onward := re.search(r"Next offset: (\d+)", header)) else None


@pytest.mark.parametrize("unit", ["plain ", "🙂", "\0", '"\r\n'])
async def test_pages_are_bounded_and_add_up_to_the_whole(reader_of, unit):
    text = unit * 9_000 + "end"
    assert "".join([page async for page in pages(await reader_of(text))]) == text


async def test_a_search_gives_every_hit_once_with_its_offset(reader_of):
    reader = await reader_of("".join("🙂" * 495 + "A.(b)" for _ in range(50)))
    found = "\n".join([page async for page in pages(reader, search="a.(B)")])
    assert [int(offset) for offset in re.findall(r"offset (\d+): 🙂+A", found)] == list(range(495, 25_000, 500))
    assert await call(reader, artifact=KEY, search="A.*") == "[No hits in characters 0 to 25000.]"


async def test_mistakes_are_explained(reader_of):
    reader = await reader_of("short")
    assert reader.idempotent
    with pytest.raises(ToolError, match="32 hex digits"):
        await call(reader, artifact="../passwords")
    with pytest.raises(ToolError, match="no artifact"):
        await call(reader, artifact="0" * 32)
    with pytest.raises(ToolError, match="has 5 characters"):
        await call(reader, artifact=KEY, offset=5)
    with pytest.raises(InvalidArgumentsError, match="offset"):
        await call(reader, artifact=KEY, offset=-1)

import asyncio
import errno
import os
import random
import re
import sys
import uuid
from datetime import timedelta

import pytest

from endstop.artifacts import Artifacts, open_store, progress, s3
from endstop.artifacts.errors import StoreRefusedError, StoreUnavailableError
from endstop.artifacts.holding import Holds
from endstop.exceptions import ConfigError
from endstop.server.ports import free_port
from tests.support.s3 import Link, aimed_at, running_s3

KEY, OTHER = "a" * 32, "b" * 32


@pytest.fixture(scope="module")
def s3_port():
    with running_s3() as port:
        yield port


@pytest.fixture
def aim_at(monkeypatch):
    def aim(port):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in aimed_at(port).items():
            monkeypatch.setenv(name, value)

    return aim


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def location(request, tmp_path, aim_at):
    if request.param == "folder":
        return str(tmp_path / "artifacts")
    aim_at(request.getfixturevalue("s3_port"))
    return f"s3://bucket/{uuid.uuid4().hex}/"


async def test_another_worker_reads_exactly_what_was_stored(location):
    text = "line\r\n\0é🙂" * 300_000
    await Artifacts(open_store(location)).put_text(KEY, "an earlier attempt")
    await Artifacts(open_store(location)).put_text(KEY, text)
    await Artifacts(open_store(location)).put_text(OTHER, "half a pair: \ud83d")
    store = Artifacts(open_store(location))
    assert await store.get_text(KEY) == text
    assert await store.get_text(OTHER) == "half a pair: \ufffd"
    assert await store.get_text("c" * 32) is None


async def test_any_other_key_is_refused(location):
    store = open_store(location)
    for key in ["", "../" + "a" * 29, "A" * 32, KEY + "\n", None]:
        with pytest.raises(ValueError, match="32 hex digits"):
            await store.put(key, b"text")
        with pytest.raises(ValueError, match="32 hex digits"):
            await store.get(key)


async def test_expiry_takes_only_this_stores_old_artifacts(location):
    store, nested = open_store(location), open_store(f"{location.rstrip('/')}/nested")
    assert await store.expire(timedelta(0)) == 0
    await asyncio.gather(store.put(KEY, b"one"), store.put(OTHER, b"two"), nested.put(KEY, b"kept"))
    assert await store.expire(timedelta(hours=1)) == await store.expire(timedelta.max) == 0
    assert await store.expire(timedelta(0)) == 2
    assert (await store.get(KEY), await nested.get(KEY)) == (None, b"kept")
    with pytest.raises(ConfigError, match="timedelta"):
        await store.expire(30)


async def test_expiry_spares_the_keys_to_keep_with_their_marks_and_the_marks_of_archives(location):
    holds = Holds(store := open_store(location), "ours")
    await asyncio.gather(holds.take("a", KEY), holds.take("b", OTHER), holds.note_archive("00ab" * 3))
    await asyncio.gather(store.put(KEY, b"one"), store.put(OTHER, b"two"))
    before = await store.paths()
    assert (len(before), await store.expire(timedelta(0), keep={KEY})) == (7, 1)
    assert sorted(await store.paths()) == sorted(path for path in before if OTHER not in path)
    assert await holds.archives() == {"00ab" * 3}


async def test_an_artifact_goes_with_its_last_holder_and_marks_expire(location):
    store = open_store(location)
    holds, elsewhere = Holds(store, "ours"), Holds(store, "theirs")
    await asyncio.gather(holds.take("a/../b", KEY), holds.take("c", KEY), elsewhere.take("c", KEY))
    await asyncio.gather(store.put(KEY, b"shared"), store.put(OTHER, b"of the first release"))
    await holds.share("c", [OTHER, "c" * 32])
    assert sorted(await holds.keys("c")) == [KEY, OTHER]
    assert await holds.release(["a/../b", "c"], KEY, as_maker=True) == "kept"
    assert [await elsewhere.release(["c"], KEY, as_maker=True) for _ in range(2)] == ["deleted", "missing"]
    assert await holds.release(["c"], OTHER, as_maker=False) == "kept"
    assert await holds.release(["its maker"], OTHER, as_maker=True) == "deleted"
    assert (await store.get(KEY), await store.get(OTHER), await holds.keys("c")) == (None, None, [])

    await holds.take("c", KEY)
    assert (await store.expire(timedelta(hours=1)), await holds.keys("c")) == (0, [KEY])
    assert (await store.expire(timedelta(0)), await holds.keys("c"), await store.marks(f"by-key/{KEY}")) == (0, [], [])


async def test_a_file_that_is_stored_while_it_is_being_deleted_stays(tmp_path, monkeypatch):
    holds = Holds(store := open_store(str(tmp_path)), "ours")
    await store.put(KEY, b"shared")
    delete = store.delete

    async def overtaken(key):
        await holds.take("new", key)
        await store.put(key, b"shared")
        await delete(key)

    monkeypatch.setattr(store, "delete", overtaken)
    assert (await holds.release(["old"], KEY, as_maker=True), await store.get(KEY)) == ("kept", b"shared")


async def test_files_are_private_and_never_seen_half_written(tmp_path):
    store, texts = open_store(str(tmp_path / "new")), [letter.encode() * 1_000_000 for letter in "abcd"]
    work = [step for text in texts for step in (store.put(KEY, text), store.get(KEY))]
    assert set(await asyncio.gather(*work)) <= {None, *texts}
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")}
    assert modes == {"new": 0o700, KEY: 0o600}


async def test_the_location_comes_from_the_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("ENDSTOP_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ENDSTOP_ARTIFACTS", "")
    await open_store().put(KEY, b"text")
    monkeypatch.setenv("ENDSTOP_ARTIFACTS", str(tmp_path / "shared"))
    await open_store().put(KEY, b"text")
    assert set(tmp_path.rglob(KEY)) == {tmp_path / "home/artifacts" / KEY, tmp_path / "shared" / KEY}


async def test_an_unreachable_bucket_fails_after_two_retries(aim_at):
    aim_at(free_port())
    with pytest.raises(StoreUnavailableError, match="after 2 retries"):
        await open_store("s3://bucket").put(KEY, b"text")


@pytest.mark.parametrize("location", ["gs://bucket", "s3://", "s3://me:password@bucket"])
def test_an_unknown_kind_of_location_is_refused(location):
    with pytest.raises(ConfigError, match="s3://bucket/prefix"):
        open_store(location)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(ConfigError, match=re.escape("pip install '.[s3]'")):
        open_store("s3://bucket/prefix")


async def test_a_missing_key_is_told_from_a_folder_that_is_refused_and_from_one_that_fails(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert (await open_store(str(tmp_path)).get(KEY), await open_store(str(tmp_path)).has(KEY)) == (None, False)
    with pytest.raises(StoreRefusedError, match="Not a directory"):
        await open_store(str(tmp_path / "file")).get(KEY)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StoreUnavailableError, match="No space left"):
        await open_store(str(tmp_path)).put(KEY, b"text")


@pytest.mark.slow
async def test_a_missing_key_is_told_from_a_bucket_that_is_refused_and_from_one_that_fails(s3_port, aim_at):
    aim_at(s3_port)
    assert (await open_store("s3://bucket").get(KEY), await open_store("s3://bucket").has(KEY)) == (None, False)
    with pytest.raises(StoreRefusedError, match="NoSuchBucket"):
        await open_store("s3://other").get(KEY)
    for status, error in ((403, StoreRefusedError), (400, StoreRefusedError), (503, StoreUnavailableError)):
        async with Link(s3_port, refuse=lambda data, status=status: status) as link:
            aim_at(link.port)
            for operation in (lambda store: store.get(KEY), lambda store: store.marks("by-key")):
                with pytest.raises(error, match=str(status)):
                    await operation(open_store("s3://bucket"))


@pytest.mark.slow
async def test_a_server_that_cant_delete_in_bulk_still_deletes_and_expires(s3_port, aim_at):
    async with Link(s3_port, refuse=lambda data: 501 if b"?delete" in data[:200] else None) as link:
        aim_at(link.port)
        store = open_store(f"s3://bucket/{uuid.uuid4().hex}")
        await asyncio.gather(store.put(KEY, b"one"), store.put(OTHER, b"two"))
        await store.delete(KEY)
        assert (await store.has(KEY), await store.expire(timedelta(0)), await store.has(OTHER)) == (False, 1, False)


@pytest.mark.slow
async def test_a_slow_link_carries_a_file_that_takes_longer_than_any_silence(s3_port, aim_at, monkeypatch):
    """Its first part alone takes longer."""
    monkeypatch.setattr(progress, "LONGEST_SILENCE", 4)
    monkeypatch.setattr(s3, "PROBE_EVERY", 0.3)
    data = random.randbytes(s3.PART + 100_000)
    aim_at(s3_port)
    await (direct := open_store(location := f"s3://bucket/{uuid.uuid4().hex}")).put(OTHER, data)
    async with Link(s3_port, rate=s3.PART / 4.5) as link:
        aim_at(link.port)
        _, fetched = await asyncio.gather(open_store(location).put(KEY, data), open_store(location).get(OTHER))
    assert fetched == await direct.get(KEY) == data


@pytest.mark.slow
async def test_a_link_that_dies_in_mid_file_fails_in_both_directions(s3_port, aim_at, monkeypatch):
    aim_at(s3_port)
    await open_store(location := f"s3://bucket/{uuid.uuid4().hex}").put(OTHER, data := bytes(s3.PART + 1))
    monkeypatch.setattr(progress, "LONGEST_SILENCE", 0.5)
    monkeypatch.setattr(s3, "PROBE_EVERY", 0.1)
    for operation in (lambda store: store.put(KEY, data), lambda store: store.get(OTHER)):
        async with Link(s3_port, dies_after=1_000_000) as link:
            aim_at(link.port)
            with pytest.raises(StoreUnavailableError, match=f"{location} was silent"):
                await operation(open_store(location))

import asyncio
import http.client
import os
import re
import socket
import subprocess
import sys
import uuid
from datetime import timedelta

import pytest

from endstop.artifacts import Artifacts, open_store
from endstop.artifacts.errors import StoreUnavailableError
from endstop.artifacts.holding import Holds
from endstop.exceptions import ConfigError
from endstop.server.ports import free_port

KEY, OTHER = "a" * 32, "b" * 32
MOTO = """
import logging, sys
from moto.server import create_backend_app
from werkzeug.serving import make_server
logging.disable()
make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True, fd=int(sys.argv[1])).serve_forever()
"""


@pytest.fixture(scope="module")
def s3_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        environment = {"AWS_EC2_METADATA_DISABLED": "true"}
        server = subprocess.Popen([sys.executable, "-c", MOTO, str(fd)], pass_fds=[fd], env=environment)
    try:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("PUT", "/bucket")
        assert connection.getresponse().status == 200
        connection.close()
        yield port
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def aim_at(monkeypatch):
    def aim(port):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")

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
    with pytest.raises(ConfigError, match=re.escape("endstop[s3]")):
        open_store("s3://bucket/prefix")

"""A file that is costly to open is checked in a process with limits, and holds up no other."""

import asyncio
import errno
import sys
import threading

import psutil
import pytest

from endstop import ConfigError, File
from endstop.files import checking, inspectors
from endstop.files.checking import BRIEF, THOROUGH, CheckerBusyError
from endstop.files.file import fitted
from tests.support import costly_files as costly
from tests.support.samples import image, word


async def check(data):
    [part] = await fitted(File(data=data, name="x"))
    return part.ref


def scrambled(webp):
    return webp[:-8] + b"\xff" * 8


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: costly.long_pdf(5_000), "has 5,000 pages"),
        (lambda: costly.long_pdf(5_000, is_packed=True), "has 5,000 pages"),
        (lambda: costly.long_pdf(700, stated=1), "over 600 pages"),
        (costly.doubling_pdf, "over 600 pages"),
        (lambda: costly.doubling_pdf(leaf=b"<< /Type /Pages /Kids [] >>"), "tree of pages has over"),
        (lambda: costly.expanding_pdf(5_000_000), "expands too far"),
        (lambda: costly.blank_webp(16_000), "16000 by 16000 pixels"),
        (lambda: costly.animated_gif(2, side=60_000), "can't be used"),
        (lambda: scrambled(costly.blank_webp(100)), "corrupt"),
        (lambda: image(format="GIF")[:20], "corrupt"),
    ],
)
async def test_what_expands_is_refused_with_its_cause_at_the_first_try(make, cause, monkeypatch):
    monkeypatch.setattr(THOROUGH, "ask", None)
    with pytest.raises(ConfigError, match=cause):
        await check(make())


async def test_what_is_within_the_limits_passes():
    assert [(await check(costly.long_pdf(600, is_packed=each))).pages for each in (False, True)] == [600, 600]
    assert (await check(costly.animated_gif(100_000))).side == 8_000


@pytest.mark.slow
async def test_a_large_webp_is_decoded_too():
    assert (await check(costly.blank_webp())).side == 8_000
    assert (await check(costly.animated_webp(1_000, side=3_000))).side == 3_000
    for data in (costly.blank_webp(3_000)[:-4], scrambled(costly.animated_webp(1, side=3_000))):
        with pytest.raises(ConfigError, match="corrupt or cut short"):
            await check(data)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux keeps to a limit on memory.")
async def test_a_file_that_takes_too_much_memory_gets_more_and_is_then_refused(monkeypatch):
    little = inspectors.Inspectors(1, 60_000_000, 10, 0, have_much_memory=False)
    monkeypatch.setattr(checking, "BRIEF", little)
    assert (await check(costly.progressive_jpeg(3_200))).side == 3_200
    monkeypatch.setattr(THOROUGH, "memory", little.memory)
    with pytest.raises(ConfigError, match="Opening it takes over 60 MB"):
        await check(costly.animated_gif(1))
    little._end_idle()


@pytest.mark.slow
async def test_a_decoder_that_never_returns_is_ended_and_the_next_file_is_checked(monkeypatch):
    for each in (BRIEF, THOROUGH):
        monkeypatch.setattr(each, "seconds", 0.2)
    with pytest.raises(ConfigError, match="Opening it takes over"):
        await check(costly.progressive_jpeg(2_000, repeats=20_000))
    monkeypatch.undo()
    assert (await check(image())).side == 30


async def test_a_process_that_was_killed_while_idle_refuses_no_file():
    await check(image())
    for child in psutil.Process().children():
        if child.status() != psutil.STATUS_ZOMBIE and str(inspectors.PROGRAM) in child.cmdline():
            child.kill()
    assert (await check(image())).side == 30


async def test_ordinary_files_pass_while_costly_ones_wait_and_that_wait_is_bounded(monkeypatch):
    go_on = threading.Event()
    monkeypatch.setattr(THOROUGH, "ask", lambda data, job: go_on.wait() and BRIEF.ask(image(), job))
    waiting = [asyncio.create_task(check(costly.blank_webp())) for _ in range(8)]
    try:
        await asyncio.sleep(0)
        assert (await check(image())).side == 30
        monkeypatch.setattr(checking, "LONGEST_WAIT", 0.1)
        with pytest.raises(CheckerBusyError, match="too many others"):
            await check(costly.blank_webp())
    finally:
        go_on.set()
        await asyncio.gather(*waiting)


async def test_files_are_still_checked_where_python_cant_be_started(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "none"))
    monkeypatch.setattr(BRIEF, "_idle", {})
    assert (await check(image())).side == 30
    with pytest.raises(ConfigError, match="corrupt"):
        await check(image()[:-20])
    for costly_file in (costly.blank_webp(), costly.animated_gif(1), word("")):
        with pytest.raises(ConfigError, match="needs a process of its own"):
            await check(costly_file)


async def test_a_shortage_of_processes_never_has_a_file_decoded_without_limits(monkeypatch):
    def fail(*arguments, **options):
        raise OSError(errno.EAGAIN, "Resource temporarily unavailable")

    monkeypatch.setattr(inspectors, "Popen", fail)
    monkeypatch.setattr(BRIEF, "_idle", {})
    with pytest.raises(CheckerBusyError, match="no process could be started"):
        await check(image())

import asyncio
import os
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager

import pytest

from tests.api.ag_ui import chats, official


async def installed(install):
    try:
        return await asyncio.to_thread(install)
    except official.NoClientError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@asynccontextmanager
async def running(program, folder):
    pipes = {"stdin": PIPE, "stdout": PIPE, "limit": 2**26}
    env = os.environ | chats.NO_TELEMETRY
    process = await asyncio.create_subprocess_exec("node", program, cwd=folder, env=env, **pipes)
    yield process
    if process.returncode is None:
        process.kill()
    await process.wait()


@pytest.fixture
async def node():
    async with running(official.HERE / "driver.js", await installed(official.install)) as process:
        yield process


@pytest.fixture
def page(node, api, own):
    """`page()` opens a chat with the agent `desk`, on this test's thread. It may be given another server."""
    first = api()

    def page(thread=own, served=first, **options):
        return official.Page(node, f"{served.url}/v1/ag-ui/desk", thread, **options)

    return page


@pytest.fixture(params=chats.NAMES)
async def chat(request):
    """Each front end, with no thread open yet."""
    async with running(f"{request.param}.js", await installed(chats.bundle)) as process:
        yield chats.Chat(process, request.param)

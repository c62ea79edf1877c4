import asyncio
import os
from asyncio.subprocess import PIPE

import pytest

from tests.api.ag_ui import official


@pytest.fixture
async def node():
    try:
        folder = await asyncio.to_thread(official.install)
    except official.NoClientError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    driver = official.HERE / "driver.js"
    process = await asyncio.create_subprocess_exec("node", driver, cwd=folder, stdin=PIPE, stdout=PIPE, limit=2**26)
    yield process
    process.kill()
    await process.wait()


@pytest.fixture
def page(node, api, own):
    """`page()` opens a chat with the agent `desk`, on this test's thread. It may be given another server."""
    first = api()

    def page(thread=own, served=first, **options):
        return official.Page(node, f"{served.url}/v1/ag-ui/desk", thread, **options)

    return page

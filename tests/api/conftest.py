import uuid

import pytest

from tests.api import agents
from tests.api.harness import api  # noqa: F401


@pytest.fixture
async def desk(serve):
    await serve(agents.desk())


@pytest.fixture
def own():
    """A name that no other test has, since all share one Temporal server."""
    return f"t{uuid.uuid4().hex[:10]}"

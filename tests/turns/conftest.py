import pytest

from tests.support.provider_picky import Picky


@pytest.fixture
def picky(provider):
    provider.respond = Picky(words={"RUDE"})
    return provider.respond

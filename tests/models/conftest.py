import pytest

from endstop.models import routing
from tests.models.harness import close_clients
from tests.support.provider import MODELS, Provider


@pytest.fixture
async def provider(monkeypatch):
    """A loopback provider that every built-in route leads to."""
    # Each new client would spend 30 ms loading certificates, and the provider speaks plain HTTP.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with Provider() as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        yield provider
        await close_clients()


@pytest.fixture(autouse=True)
def registrations_undone():
    before = dict(routing.routes)
    yield
    routing.routes.clear()
    routing.routes.update(before)


@pytest.fixture(params=MODELS.values(), ids=MODELS.keys())
def model(request):
    """A model of each wire format."""
    return request.param

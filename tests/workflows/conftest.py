import pytest


@pytest.fixture
def log(tmp_path, monkeypatch):
    """`log(name)` gives the lines that the tool of that name in `durable_agents` has written."""
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    (path := tmp_path / "log").touch()
    return lambda name: [line for line in path.read_text().splitlines() if line.split()[0] == name]


@pytest.fixture
def release(tmp_path):
    """Lets the tools that hold on return."""
    return (tmp_path / "released").touch

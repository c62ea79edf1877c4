"""The reference in docs/reference is what today's docstrings give."""

import re

import pytest

from tests.surface import reference
from tests.surface.package import exports


@pytest.mark.slow
def test_the_reference_is_up_to_date():
    written = {file.name: file.read_text() for file in reference.FOLDER.glob("*.md")}
    pages = reference.pages()
    stale = sorted(name for name in written | pages if written.get(name) != pages.get(name))
    assert not stale, "docs/reference is out of date. Run `make reference`, and commit what it writes."

    text = "".join(pages.values())
    documented = {id(exports()[name]) for name in re.findall(r"^## (.+)", text, re.MULTILINE)}
    assert [name for name, value in exports().items() if id(value) not in documented] == []
    assert f"{reference.ROOT}/endstop" not in text

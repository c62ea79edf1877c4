"""What importing Endstop loads."""

import subprocess
import sys

import pytest

import endstop


@pytest.mark.slow
def test_a_service_that_imports_the_client_loads_no_provider_sdk():
    program = "import sys; from endstop import Client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split()
    assert "temporalio" in loaded
    assert not {"anthropic", "openai", "genai_prices", "mcp", "typer", "opentelemetry.sdk", "sqlalchemy"} & set(loaded)
    assert not {"PIL", "pypdf", "pi_heif", "chardet", "openpyxl", "office_oxide", "endstop.files.decoding"} & set(
        loaded
    )


def test_each_public_name_can_be_imported_and_is_offered_for_completion():
    assert [name for name in endstop.__all__ if not hasattr(endstop, name) or name not in dir(endstop)] == []

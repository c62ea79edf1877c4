"""What importing Endstop loads."""

import subprocess
import sys

import pytest


@pytest.mark.slow
def test_a_service_that_imports_the_client_loads_no_provider_sdk():
    program = "import sys; from endstop import Client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split()
    assert "temporalio" in loaded
    assert not {"anthropic", "openai", "genai_prices", "mcp", "typer", "opentelemetry.sdk", "sqlalchemy"} & set(loaded)
    assert not {"PIL", "pypdf", "pi_heif", "chardet", "openpyxl", "office_oxide", "endstop.files.decoding"} & set(
        loaded
    )

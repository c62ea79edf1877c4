"""Schemathesis, on the app's own OpenAPI document. `FUZZ_EXAMPLES=300 FUZZ_SEED=2` makes a long run of it."""

import asyncio
import json
import os
import sys
from asyncio.subprocess import PIPE, STDOUT

import pytest

from tests.api.harness import TOKEN

EXAMPLES = os.environ.get("FUZZ_EXAMPLES")
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# Ids and names that exist, some of the time, so that requests get past the first check.
CONFIG = """
[dictionaries.ids]
values = {ids}
[dictionaries.agents]
values = ["desk"]
[parameters]
"path.id" = {{ dictionary = "ids", probability = 0.8 }}
"body.agent" = {{ dictionary = "agents", probability = 0.8 }}
"path.agent" = "desk"
"query.wait" = 0.01
# These would end the runs that the other routes need open.
[[operations]]
include-operation-id = ["cancel", "close", "delete_run"]
parameters = {{ "path.id" = "{spare}" }}
"""


@pytest.mark.timeout(3_000 if EXAMPLES else 180)
async def test_schemathesis_finds_no_server_error(api, desk, tmp_path, own):
    http = (served := api(max_stream_duration=0.05)).caller("acme")
    ids = [await http.start(input=input, id=f"{own}-{input}") for input in ("refund", "draw", "question")]
    ids.append(
        (await http.ok("POST", f"/v1/conversations/{own}/messages", {"agent": "desk", "input": "Hi."}))["run_id"]
    )
    (tmp_path / "schemathesis.toml").write_text(
        CONFIG.format(ids=json.dumps(ids), spare=await http.start(input="refund"))
    )
    for token in (TOKEN, "acme") if EXAMPLES else (TOKEN,):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{served.url}/v1/openapi.json", "--url", served.url),
            *("--header", f"Authorization: Bearer {token}", "--checks", CHECKS, "--generation-database", "none"),
            *("--max-examples", EXAMPLES or "2", "--seed", os.environ.get("FUZZ_SEED", "1")),
            *("--phases", "coverage,fuzzing" if EXAMPLES else "fuzzing"),
            cwd=tmp_path,
            env=os.environ | {"NO_PROXY": "127.0.0.1"},
            stdout=PIPE,
            stderr=STDOUT,
        )
        try:
            print(report := (await process.communicate())[0].decode())
        finally:
            if process.returncode is None:
                process.kill()
        assert process.returncode == 0 and " passed" in report

import os
import pty
import re
import signal
import subprocess
import sys
import uuid
from contextlib import suppress

import httpx2
import psutil
import pytest

from tests.support.provider import http_error

# Each of the demo's processes is a new interpreter, which a busy machine is slow to start.
pytestmark = pytest.mark.timeout(400)

LINK = re.compile(r"Console: (http://127.0.0.1:\d+/)#/chat/(demo-\w+)\?token=([\w-]+)\s")


def check_nothing_is_left(output):
    processes = re.findall(r"process (\d+)", output)
    assert processes and not any(psutil.pid_exists(int(pid)) for pid in processes)
    assert "Traceback" not in output


def interrupt(demo):
    """Its exit status after Ctrl-C. If it doesn't exit, it is killed with all that it started."""
    demo.send_signal(signal.SIGINT)
    try:
        return demo.wait(150)
    finally:
        if demo.returncode is None:
            for process in [*psutil.Process(demo.pid).children(recursive=True), demo]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


async def test_the_run_outlives_its_worker_and_at_a_terminal_goes_on_in_the_console(client, examples):
    ours, its = pty.openpty()
    demo = subprocess.Popen(
        [sys.executable, examples / "demo.py"], stdout=its, stderr=its, env=os.environ | {"TERM": "dumb"}
    )
    os.close(its)
    with os.fdopen(ours, encoding="utf-8") as terminal:
        try:
            output = ""
            while not (link := LINK.search(output)):
                output += terminal.readline()  # It raises once the demo has exited.
            url, id, token = link.groups()
            with httpx2.Client(base_url=url, headers={"X-Endstop": "1"}, timeout=None, trust_env=False) as browser:
                assert "<title>Endstop</title>" in browser.get("").text
                browser.post("v1/session", json={"token": token}).raise_for_status()

                def decision(chat, text, **more):
                    message = {"agent": "desk", "input": text, "id": uuid.uuid4().hex, **more}
                    browser.post(f"v1/conversations/{chat}/messages", json=message).raise_for_status()
                    asking = {"message": message["id"], "wait": 50}
                    while (reply := browser.get(f"v1/runs/{chat}/result", params=asking)).status_code == 202:
                        pass
                    return reply.json()["terminal"]

                assert decision(id, "I'll call my lawyer.") == "escalate"
                assert decision(id, "Sorry. Can I return order 1017?") == "answer_user"
                offered = browser.get("v1/agents").json()  # "New chat" begins with these.
                first, context = offered["suggestions"]["desk"][0], offered["chat_context"]
                assert decision(f"{id}-new", first, context=context) == "request_refund_approval"
        finally:
            status = interrupt(demo)
    assert status == 0
    check_nothing_is_left(output)
    assert (await client.get(id).status()).ending == "success"
    story = [
        "a script, not an LLM",
        "Clarification",
        "order_read ok",
        "SIGKILL",
        "desk hands over to refunds",
        "approved by the demo",
        "method='store_credit'",
    ]
    assert re.search(".*".join([*story, "/namespaces/default/workflows/demo-"]), output, re.DOTALL)
    assert output.count("order_read ok") == 1


def test_a_real_model_that_ends_the_run_at_once_is_reported_and_with_no_terminal_it_exits(client, examples, provider):
    provider.script(http_error(401, "The key is wrong."))
    done = subprocess.run([sys.executable, examples / "demo.py"], capture_output=True, text=True, timeout=300)
    check_nothing_is_left(done.stdout + done.stderr)
    assert done.returncode == 1 and "The model is claude-" in done.stdout
    assert "ended too soon" in done.stdout and "The key is wrong." in done.stdout
    token = LINK.search(done.stdout.splitlines(keepends=True)[-1])[3]
    assert re.search(f"ENDSTOP_API_TOKEN={token} .* -m endstop serve", done.stdout)

import re
import subprocess
import sys

import psutil
import pytest

from tests.support.provider import http_error


@pytest.fixture
def demo(client, examples):
    def demo():
        done = subprocess.run([sys.executable, examples / "demo.py"], capture_output=True, text=True, timeout=150)
        workers = re.findall(r"process (\d+)", done.stdout)
        assert workers and not any(psutil.pid_exists(int(pid)) for pid in workers)
        assert "Traceback" not in done.stderr
        return done

    return demo


def test_the_run_outlives_its_worker_and_heeds_the_steering(demo):
    done = demo()
    assert done.returncode == 0
    story = [
        "a script, not an LLM",
        "Clarification",
        "order_read ok",
        "SIGKILL",
        "desk hands over to refunds",
        "approved by the demo",
        "method='store_credit'",
    ]
    assert re.search(".*".join([*story, "/namespaces/default/workflows/demo-"]), done.stdout, re.DOTALL)
    assert done.stdout.count("order_read ok") == 1


def test_a_real_model_that_ends_the_run_at_once_is_reported_as_it_is(demo, provider):
    provider.script(http_error(401, "The key is wrong."))
    done = demo()
    assert done.returncode == 1 and "The model is claude-" in done.stdout
    assert "ended too soon" in done.stdout and "The key is wrong." in done.stdout

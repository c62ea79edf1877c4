import json
import logging
import os
import sys
import threading

from endstop.cli import logs


def test_a_log_that_nobody_reads_blocks_no_thread_and_says_what_it_dropped(monkeypatch):
    monkeypatch.setattr(logs, "PIPE_PATIENCE", 0.01)
    ours, theirs = os.pipe()
    with os.fdopen(ours, "rb", buffering=0) as pipe, os.fdopen(theirs, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        logs.configure("json")
        log = logging.getLogger("shop")
        flood = threading.Thread(target=lambda: [log.info("%s", "é" * 1_500) for _ in range(500)], daemon=True)
        flood.start()
        flood.join(30)
        assert not flood.is_alive()

        *whole, _cut_off = pipe.read(10_000_000).split(b"\n")
        assert {json.loads(line)["message"] for line in whole} == {"é" * 1_500}
        log.info("Back.")
        assert [json.loads(line)["message"] for line in pipe.read(10_000).split(b"\n") if line] == [
            f"Log records were dropped while nothing read the log: {500 - len(whole)}.",
            "Back.",
        ]

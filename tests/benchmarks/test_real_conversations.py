import os

import pytest

from benchmarks.real_conversations.playing import SABOTAGES, play
from benchmarks.real_conversations.recordings import ABSENT, FOLDER, recordings

# Between them: a turn of 14 calls, repeated call ids, an empty result, a booking, and both ways to end.
WHOLE = ["task28-trial1", "task0-trial1"]
# Short ones that have a tool call, and go on after it.
SHORT = ["task42-trial0", "task48-trial0", "task49-trial0", "task37-trial1", "task42-trial1", "task49-trial1"]


async def test_each_request_holds_what_the_real_model_was_sent_and_each_sabotage_is_caught(client, tmp_path):
    if not FOLDER.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(ABSENT)
    sabotages = dict(zip(SHORT, SABOTAGES, strict=True))

    played = await play(client, os.environ, tmp_path / "log", [recordings()[id] for id in WHOLE + SHORT], sabotages)

    whole, sabotaged = played[: len(WHOLE)], played[len(WHOLE) :]
    assert [(len(each.requests), each.differences) for each in whole] == [(19, []), (12, [])]
    assert [each.differences[0].part for each in sabotaged if each.differences] == list(SABOTAGES)

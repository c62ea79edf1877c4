"""The compose stack can't import the local server's settings, so it repeats them."""

import re
from pathlib import Path

from endstop.cli.commands.doctor import FEWEST_SHARDS
from endstop.server.local import DYNAMIC_CONFIG, LABELS_ATTRIBUTE, RETENTION, SEARCH_ATTRIBUTES

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_the_compose_server_is_set_up_like_the_local_one():
    config, script = (DEPLOY / "dynamic-config.yaml").read_text(), (DEPLOY / "namespace.sh").read_text()
    for key, value in DYNAMIC_CONFIG.items():
        assert f"{key}:\n  - value: {value}\n" in config
    assert f"--retention {RETENTION.days * 24}h" in script
    assert f"{LABELS_ATTRIBUTE} --type KeywordList" in script
    assert " ".join(SEARCH_ATTRIBUTES) in script


def test_a_new_compose_database_has_as_many_shards_as_doctor_asks_for():
    [default] = re.findall(r"NUM_HISTORY_SHARDS:-(\d+)", (DEPLOY.parent / "docker-compose.yml").read_text())
    assert int(default) >= FEWEST_SHARDS

"""The compose stack can't import the local server's settings, so it repeats them."""

from pathlib import Path

from endstop.server.local import DYNAMIC_CONFIG, LABELS_ATTRIBUTE, RETENTION, SEARCH_ATTRIBUTES

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_the_compose_server_is_set_up_like_the_local_one():
    config, script = (DEPLOY / "dynamic-config.yaml").read_text(), (DEPLOY / "namespace.sh").read_text()
    for key, value in DYNAMIC_CONFIG.items():
        assert f"{key}:\n  - value: {value}\n" in config
    assert f"--retention {RETENTION.days * 24}h" in script
    assert f"{LABELS_ATTRIBUTE} --type KeywordList" in script
    assert " ".join(SEARCH_ATTRIBUTES) in script

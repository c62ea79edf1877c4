"""The compose stack can't import the local server's settings, so it repeats them."""

import re
from pathlib import Path

import yaml

from endstop.cli.commands.doctor import FEWEST_SHARDS
from endstop.database import urls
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


def test_the_compose_workers_and_api_share_a_database_that_is_created_and_that_the_image_can_use():
    services = yaml.safe_load((DEPLOY.parent / "docker-compose.yml").read_text())["services"]
    postgres = services["postgres"]["environment"]
    for environment in (services[name]["environment"] for name in ("worker", "api")):
        url = urls.configured(environment[urls.VARIABLE])
        assert url == f"{urls.POSTGRES}://{postgres['POSTGRES_USER']}@postgres/endstop"
        assert environment["PGPASSWORD"] == postgres["POSTGRES_PASSWORD"]
    assert "--database endstop create-database" in (DEPLOY / "schema.sh").read_text()
    [extras] = re.findall(r'"\.\[(.*)\]"', (DEPLOY.parent / "Dockerfile").read_text())
    assert "postgres" in extras.split(",")

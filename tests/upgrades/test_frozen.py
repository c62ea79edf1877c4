"""A release is frozen in several places, and one of them alone protects little. CONTRIBUTING.md has the steps."""

import re

import pytest

from tests.support.process import ROOT
from tests.support.release import RELEASES, Release
from tests.surface import pins
from tests.upgrades import kept_database, record, tapes


def gaps(pinned, releases):
    """What the releases in `pinned` or in `releases` lack, and what is frozen though no release has it."""
    found = [f"{version} has a surface pin, and is not in RELEASES" for version in pinned - releases.keys()]
    found += [f"{version} has no surface pin" for version in releases.keys() - pinned]
    logged = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    found += [f"{version} is not in the changelog" for version in releases if version not in logged]

    kept = {path.name for path in tapes.FOLDER.iterdir()}
    needed = {f"{each.loop}.{part}" for each in releases.values() for part in ("values.json", "tapes.json.xz")}
    found += [f"versions/{name} is missing" for name in needed - kept]
    found += [f"versions/{name} is of no release" for name in kept - needed]

    recorded = {path.parent.name for path in record.FOLDER.glob("*/*.json.gz")}
    found += [f"{version} has no histories" for version in releases.keys() - recorded]
    found += [f"histories/{version} is of no release" for version in recorded - releases.keys()]

    kept = {f"{path.parent.name}/{path.name}" for path in kept_database.FOLDER.glob("*/*")}
    with_database = [version for version, each in releases.items() if each.has_database]
    needed = {f"{version}/{name}" for version in with_database for name in kept_database.FILES}
    found += [f"databases/{name} is missing" for name in needed - kept]
    found += [f"databases/{name} is of no release" for name in kept - needed]
    return sorted(found)


def test_each_release_has_its_pin_its_frozen_loop_its_histories_its_database_and_its_changelog():
    assert gaps(set(pins.releases()), RELEASES) == []


def test_a_release_that_is_only_pinned_is_noticed():
    pinned = {*pins.releases(), "9.0.0"}
    assert gaps(pinned, RELEASES) == ["9.0.0 has a surface pin, and is not in RELEASES"]
    assert gaps(pinned, RELEASES | {"9.0.0": Release("0" * 40, loop=99)}) == [
        "9.0.0 has no histories",
        "9.0.0 is not in the changelog",
        "databases/9.0.0/endstop.db.xz is missing",
        "databases/9.0.0/migrations.json is missing",
        "databases/9.0.0/read.json.xz is missing",
        "versions/99.tapes.json.xz is missing",
        "versions/99.values.json is missing",
    ]


def test_a_frozen_loop_with_no_pin_is_noticed():
    pinned = set(pins.releases()) - {"0.1.0"}
    assert gaps(pinned, RELEASES) == ["0.1.0 has no surface pin"]
    assert gaps(pinned, {version: RELEASES[version] for version in pinned}) == [
        "histories/0.1.0 is of no release",
        "versions/1.tapes.json.xz is of no release",
        "versions/1.values.json is of no release",
    ]


@pytest.mark.parametrize("version", RELEASES)
def test_each_saved_history_is_replayed(version):
    """The test of histories goes by the scenes, so to remove a scene would leave its history unchecked."""
    assert {*(record.FOLDER / version).iterdir()} == {
        record.path_of(version, name) for name in record.scenes_of(version)
    }

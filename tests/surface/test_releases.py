"""A program that was written against a release keeps working. CONTRIBUTING.md says how to use this guard."""

import pytest

from tests.surface import pins
from tests.surface.rules import Break, breaks

# Differences from a release that were judged to break no program, each with its reason. For example:
#     (Break("endstop.Worker(max_cached_runs)", "default", was=1000, now=2000), "It only changes speed and memory."),
MADE_BY_A_CLIENT = "Only a client makes these objects. Their constructors take its private parts, and are in no doc."
NAMED = "Each option that it took is now named, for type checkers. It takes the same ones."
BUDGET_OF_0_2 = {
    **dict.fromkeys(("deadline", "max_cost_usd", "max_duration", "max_outage", "max_tokens")),
    **{"max_handoffs": 5, "max_llm_calls": 50, "max_llm_retries": 3, "max_parse_retries": 2, "max_rejections": 2},
    **{"max_tool_calls": 10, "on_max": "stop"},
}
ACCEPTED: list[tuple[Break, str]] = [
    (
        Break("endstop.models.Adapter.signs_prefix", "exists", True, False),
        "An adapter may still have it, and the built-in ones do. Every adapter now gets its notes in place.",
    ),
    *(
        (Break(f"endstop.Conversation({name})", "exists", True, False), MADE_BY_A_CLIENT)
        for name in ("allowed_tools", "context", "home", "labels", "post")
    ),
    *(
        (Break(f"endstop.{name}(**)", "exists", True, False), NAMED)
        for name in (
            "Worker.for_model",
            "server.connect",
            "Client.connect",
            "SyncClient.connect",
            "SyncClient.schedule",
            "SyncClient.usage",
            "SyncRunHandle.fork",
            "SyncTurnHandle.fork",
        )
    ),
    (Break("endstop.TurnHandle(home)", "exists", True, False), MADE_BY_A_CLIENT),
    (
        Break(
            "signal message.variant.settings.budget",
            "default",
            was=BUDGET_OF_0_2,
            now=BUDGET_OF_0_2 | {"approval_timeout": None},
        ),
        "The default budget has one more field, which is off and isn't written.",
    ),
]


@pytest.fixture(scope="module")
def today():
    return pins.surface()


@pytest.fixture(scope="module")
def differences(today):
    assert "0.1.0" in pins.releases()
    return [(version, each) for version, release in pins.releases().items() for each in breaks(release, today)]


def test_nothing_that_a_release_offered_is_broken(differences):
    accepted = [each for each, _ in ACCEPTED]
    broken = [f"{version}: {each!r}" for version, each in differences if each not in accepted]
    assert not broken, "\n".join(broken)


def test_each_accepted_change_is_real_and_has_its_reason(differences):
    found = [each for _, each in differences]
    assert [each for each, reason in ACCEPTED if each not in found or not reason] == []


def test_every_public_name_was_added_on_purpose(today):
    listed = set(pins.NAMES.read_text().splitlines())
    assert set(today) == listed, "If this is meant, run: python -m tests.surface"

"""The live checks pass on the loopback provider, and each fails on one that is at fault. The model is scripted."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.live import __main__ as command
from tests.live import checks
from tests.live.report import report, verdict_of
from tests.live.stand_in import StandIn
from tests.support.provider import KEY, MODELS, call, http_error, say
from tests.support.provider_caches import Caches

CLAUDE, GPT = MODELS["messages"], MODELS["responses"]


@pytest.fixture
def stand_in(provider):
    provider.respond, provider.caches = StandIn(), Caches()
    return provider.respond


@pytest.mark.slow
def test_the_command_passes_each_check_on_each_provider_that_has_a_key(stand_in, monkeypatch):
    monkeypatch.setenv("ENDSTOP_DATABASE_URL", "the user's own, which isn't to be opened")
    ran = subprocess.run(
        [sys.executable, "-m", "tests.live"], capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    assert (ran.returncode, ran.stdout.count("\n  passed ")) == (0, 2 * len(checks.CHECKS)), ran.stdout + ran.stderr
    assert all(each in ran.stdout for each in (f"\n{CLAUDE}: ", f"\n{GPT}: ", "anthropic ", "read next ", "$0."))
    assert KEY not in ran.stdout + ran.stderr and "127.0.0.1" not in ran.stdout


def answering(**answer):
    return lambda request, step: call("submit_output", **answer)


def changing(old, new):
    return lambda request, step: step.with_(
        text=step.text.replace(old, new), calls=tuple((name, given.replace(old, new)) for name, given in step.calls)
    )


def refusing_strict(request, step):
    return http_error(400, "The grammar is too large.") if request.strict_schemas else step


FAULTS = [
    (checks.tools, changing("QUINCE", "WHAT"), "didn't know the earlier answer"),
    (checks.json_protocol, changing("quince", "pear"), "isn't the word"),
    (checks.compaction, answering(word="QUINCE"), "never compacted"),
    (checks.files, changing("marzipan", "none"), "didn't read the PDF"),
    (checks.strict_schemas, refusing_strict, "refused a request"),
    (
        checks.strict_schemas,
        lambda request, step: step if request.turns else changing("large", "huge")(request, step),
        "didn't fit its schema",
    ),
    (checks.cache_hit, lambda request, step: step, "from the cache"),
    (checks.cut_stream, lambda request, step: step.with_(input_tokens=9_000), "off by over twice"),
    (checks.reasoning, lambda request, step: step.with_(thinking=""), "None was shown"),
    (checks.tool_search, answering(word="tamarind"), "didn't find the tool"),
    (checks.web_search, lambda request, step: step.with_(cites=()), "doesn't cite"),
    (checks.web_search, lambda request, step: say("It is 3.15."), "No search"),
]


def test_each_check_has_a_fault_here():
    assert {check for check, _, _ in FAULTS} == set(checks.CHECKS)


@pytest.mark.parametrize(("check", "spoil", "why"), FAULTS, ids=[why for _, _, why in FAULTS])
async def test_a_check_fails_on_a_provider_that_is_at_fault(client, provider, check, spoil, why):
    """This provider has no cache, which is one of the faults."""
    stand_in = StandIn()
    provider.respond = lambda request: spoil(request, stand_in(request))
    verdict = await verdict_of(check, client, GPT)
    assert verdict.word == "FAILED" and why in verdict.why


async def test_the_report_has_a_refusals_status_and_none_of_its_words(client, provider):
    provider.respond = lambda request: http_error(401, f"org-acme can't use {KEY}.")
    verdict = await verdict_of(checks.tools, client, CLAUDE)
    said = "\n".join(report([verdict]))
    assert "FAILED" in said and "HTTP 401" in said and "acme" not in said
    assert "org-acme" in verdict.private and KEY not in verdict.private


async def test_a_model_that_cannot_search_skips_that_check(client, provider):
    assert (await verdict_of(checks.web_search, client, MODELS["chat"])).word == "skipped"


@pytest.mark.parametrize(("models", "said"), [("", "Set ANTHROPIC_API_KEY"), ("clod-5", "no known prefix")])
def test_with_no_model_to_try_it_says_so_and_fails(monkeypatch, capsys, models, said):
    monkeypatch.setenv("ENDSTOP_LIVE_MODELS", models)
    assert command.main() == 2 and said in capsys.readouterr().err

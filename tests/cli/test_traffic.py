"""`endstop eval` on real traffic."""

import shlex
from pathlib import Path

from tests.cli.harness import CONTROLS
from tests.evals.test_traffic import picked
from tests.support.provider import say


async def test_traffic_is_picked_by_flags_saved_and_resumed(cli, client, provider, agents):
    def model(request):
        return say("" if request.model == "new" and "Break." in request.user_texts else request.model)

    provider.respond, name = model, client.task_queue
    file = agents(f'desk = AgentConfig(name="{name}", model="compat/old")')
    await cli("chat", file, "--id", f"{name} chat", stdin=b"Hello.\nBreak.\n")
    await picked(client, 2, agent=name)
    command = ("eval", file, "--since", "2h", "-m", "compat/new", "--out", "out", "--save-cases", "saved.jsonl")
    first = await cli(*command)
    assert first.out.startswith("compat/new, in 2 rehearsals: 1 worse, 0 better, 1 changed, 0 the same")
    assert (first.status, "Picked 0 runs and 2 turns." in first.err, CONTROLS.search(first.out)) == (1, True, None)
    commands = [shlex.split(line)[1:] for line in first.out.splitlines() if line.strip().startswith("endstop diff")]
    assert (len(commands), (await cli(*commands[1], "--json")).json["right"]["answer"]) == (2, "new")

    await cli("run", "-a", file, "Later.")
    await picked(client, 3, agent=name)
    asked = len(provider.requests)
    assert ((await cli(*command)).out, len(provider.requests)) == (first.out, asked)
    same = await cli("eval", file, "saved.jsonl", "--json")
    assert (same.status, same.json["variants"][0]["comparisons"]["same"]) == (0, 2)

    saved = Path("saved.jsonl").read_text()
    for flags, cause in (
        ((), "Missing argument 'CASES'"),
        (("saved.jsonl", "--limit", "1"), "not both"),
        (("--label", "tenant=nobody"), "No ended run or turn"),
        (("--limit", "1", "--save-cases", "saved.jsonl"), "is there already"),
    ):
        refused = await cli("eval", file, *flags)
        assert (refused.status, cause in refused.err, Path("saved.jsonl").read_text()) == (2, True, saved)

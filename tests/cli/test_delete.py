from endstop import AgentConfig
from endstop.runs.deleting import deleter
from endstop.testing import ScriptedModel


async def test_delete_asks_first_and_says_what_remains(cli, launch, client, run, monkeypatch):
    monkeypatch.setattr(deleter, "GONE_PATIENCE", 0)
    await (done := await run(AgentConfig(name="desk", model=ScriptedModel("Done.").name))).result()
    for wrong, fault in {(): "either", (done.id, "--label", "a=b"): "either", (done.id,): "--yes"}.items():
        outcome = await cli("delete", *wrong)
        assert outcome.status == 2 and fault in outcome.err
    asking = launch("delete", done.id, terminal=True)
    await asking.expect("y/N")
    asking.type("\n")
    assert (await asking.outcome()).status == 1 and (await done.result()).output == "Done."

    outcome = await cli("delete", done.id, "--yes")
    assert outcome[:2] == (0, "Deleted 1 run, 0 files and 0 memories.\n") and "backups" in outcome.err
    assert (await cli("delete", "--label", "tenant=nobody", "--yes", "--json")).json["runs"] == []
    assert (await cli("delete", "nobody", "--yes")).status == 2

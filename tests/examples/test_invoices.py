import json

from endstop.batch import read_items, run_batch


async def test_each_scan_becomes_a_typed_record(example, client, tmp_path):
    invoices, out = example("invoices"), tmp_path / "invoices.jsonl"
    receipt = await run_batch(client, invoices.clerk, read_items(invoices.SCANS), out=out, own_worker=True)

    records = {row["id"]: invoices.Invoice(**row["parsed"]) for row in map(json.loads, out.read_text().splitlines())}
    assert receipt.endings == {"success": 3} and not receipt.skipped
    assert (records["quillmoor.pdf"].currency, str(records["quillmoor.pdf"].total)) == ("EUR", "367.20")
    misread = records["tarnfield.png"].model_copy(update={"total": 158})
    assert "come to 153.75" in invoices.adds_up(misread, {})

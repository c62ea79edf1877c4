import httpx2

from tests.support.runs import seen


async def test_the_webhook_ends_the_wait(example, run):
    nightly = example("nightly")
    export = await run(nightly.nightly, "Export the orders table.")
    key = (await seen(export, "wait_started")).wait.key
    transport = httpx2.ASGITransport(nightly.app)
    async with (
        nightly.lifespan(nightly.app),
        httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http,
    ):
        assert (await http.post(f"/webhooks/{export.id}/{key}", json={"rows": 12})).status_code == 204
        assert (await export.result()).parsed == nightly.Report(needs_attention=False, summary="Exported 12 rows.")
        assert (await http.post(f"/webhooks/{export.id}/{key}", json={})).status_code == 409
        assert (await http.post(f"/webhooks/nobody/{key}", json={})).status_code == 404

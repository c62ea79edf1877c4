"""What an operator alerts on, as a loopback collector gets it from `endstop worker`. Only the model is scripted."""

import asyncio
from datetime import UTC, datetime, timedelta

from endstop.client import reader_of
from endstop.database import tables
from endstop.runs.archiving import backlog
from tests.cli.conftest import launch  # noqa: F401
from tests.database.marks import on_postgres
from tests.support.calls import until
from tests.support.provider import calls, http_error, say
from tests.support.receiver import SECRET, receiving
from tests.test_telemetry import attributes, receiver  # noqa: F401


@on_postgres
async def test_delays_waits_lag_and_failed_notifications_are_measured(
    client,
    provider,
    postgres,
    monkeypatch,
    receiver,  # noqa: F811
    launch,  # noqa: F811
):
    def measured(name, label):
        """A metric's latest values, by one label. That of a histogram is its sum."""
        if not (metric := receiver.metrics.get(f"endstop.{name}")):
            return {}
        points = getattr(metric, kind := metric.WhichOneof("data")).data_points
        return {
            attributes(point)[f"endstop.{label}"]: point.sum if kind == "histogram" else point.as_double or point.as_int
            for point in points
        }

    def lag(cause="catching_up"):
        return measured("database.lag", "cause")[cause]

    async def write(statement):
        await reader_of(client).database.write(lambda connection: connection.execute(statement))

    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "200")
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    monkeypatch.setenv("ENDSTOP_WEBHOOK_SECRET", f"{(newer := 'whsec_' + 'A' * 32)} {SECRET}")
    provider.script(http_error(503, retry_after=0.2), calls(*[("think", {"about": each}) for each in "ab"]))
    provider.script(http_error(429, retry_after=0.7), say("Done."))
    async with receiving(lambda _: 503) as webhook:
        limits = "--max-concurrent-steps", "1", "--model-calls-per-second", "2"
        await launch("worker", "tests.database.measured", "--notify", webhook.url, *limits).expect("Serving")
        await until(lambda: measured("notifications", "outcome") == {"delivered": 0, "retried": 0, "failed": 0})
        assert (await (await client.start("thinker", "Go.")).result()).parsed == "Done."

        await until(lambda: any(measured("notification.delay", "receiver").values()) and webhook.posts)
        webhook.answer = lambda _: 410
        await until(lambda: measured("notifications", "outcome")["failed"])
        await until(lambda: not any(measured("notification.delay", "receiver").values()))
    assert measured("notifications", "outcome") == {"delivered": 0, "retried": len(webhook.posts) - 1, "failed": 1}
    assert all(post.is_signed_with(SECRET) and post.is_signed_with(newer) for post in webhook.posts)
    assert measured("step.delay", "step")["CallTool"] > 0.3  # The second call had to wait for the first one's slot.
    waits = measured("model.wait", "cause")
    assert (0.2 <= waits["outage"] < 0.7, waits["rate_limit"] >= 0.7) == (True, True), waits

    an_hour_ago = datetime.now(UTC) - timedelta(hours=1)
    stuck = backlog.Missed("execution", "run", an_hour_ago)
    await reader_of(client).database.write(lambda to: backlog.add(to, [stuck], wait=timedelta(days=1)))
    await until(lambda: lag() > 3600 and lag("failing") == 0)
    await write(tables.backlog.update().values(tries=1))
    await until(lambda: lag() < 60 and lag("failing") > 3600)
    await asyncio.to_thread(postgres.stop)
    before = lag()
    await until(lambda: lag() > before + 2)

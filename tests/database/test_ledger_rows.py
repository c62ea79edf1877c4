"""The ledger's statements, on lines that are made up or that come from the releases' saved histories."""

import itertools
from datetime import UTC, datetime

import pytest

from endstop import Usage
from endstop.database import engines, ledger, schema, urls
from endstop.records.ledger import Line, Payer, Source
from endstop.records.steps import Account
from endstop.runs.billing import groups, rows, sums
from endstop.runs.finding.filters import Filter
from tests.support.release import RELEASES
from tests.upgrades.record import scenes_of
from tests.upgrades.test_histories import load, replayed

NEW_YEAR = datetime(2027, 1, 1, tzinfo=UTC)
ACME = {"tenant": "acme", "team.name": "a"}


@pytest.fixture
def transact(database_url):
    schema.prepare(url := urls.chosen(None, database_url), "default", "1")
    return lambda work: engines.transact(url, work, writes=True)


def line(uid, tokens, source=Source.SETTLED, *, after=0, labels=ACME):
    payer = Payer(uid, f"run-{uid}", "turn\0", "desk", "turn", Account(attempt="step", labels=labels))
    estimated = int(source < Source.OUTCOME)
    usage = None if tokens is None else Usage(input_tokens=tokens, cost_usd=tokens / 2, estimated_calls=estimated)
    return Line(payer, 0, NEW_YEAR.timestamp() + after, "m", usage, source)


def write(transact, *lines, erased=(), fairness_key="acme"):
    transact(lambda connection: rows.write(connection, [(each, fairness_key) for each in lines], erased))


def tokens(transact, by=None, **filters):
    found = groups.merged(transact(lambda connection: sums.of_calls(connection, Filter(**filters), by, None)))
    return {row.group: row.usage.input_tokens for row in found}


@pytest.mark.slow
def test_lines_may_come_in_any_order_and_any_number_of_times(transact):
    orders = list(itertools.permutations([Source.GUESS, Source.UNDER_WAY, Source.SETTLED]))
    for uid, order in enumerate(orders):
        for source in order * 2:
            write(transact, line(str(uid), source.value, source))
    write(transact, line("unsent", 7, Source.UNDER_WAY))
    write(transact, line("unsent", None), line("0", None, Source.OUTCOME))
    found = transact(lambda connection: connection.execute(ledger.calls.select()).all())
    assert [(row.input_tokens, row.is_estimated) for row in found] == [(Source.SETTLED, False)] * len(orders)


@pytest.mark.slow
def test_a_deleted_runs_rows_keep_only_time_model_amounts_and_tenant_whenever_they_come(transact):
    write(transact, line("before", 1, Source.UNDER_WAY), line("kept", 100))
    transact(lambda connection: ledger.forget(connection, ["before", "after"]))
    for _ in range(2):
        write(transact, line("before", 2), line("after", 10), erased={"before", "after"})
    assert (tokens(transact, "tenant"), tokens(transact, "model")) == ({"acme": 112}, {"m": 112})
    assert tokens(transact, "team.name") == {"a": 100, None: 12}
    for row in transact(lambda connection: connection.execute(ledger.calls.select()).all()):
        texts = sorted(str(value) for value in row if isinstance(value, str | dict) and value != row.id)
        assert row.uid == "kept" or texts == ["acme", "m", "tenant"]


@pytest.mark.slow
def test_each_call_is_in_its_own_period_and_under_its_own_labels(transact):
    write(transact, line("a", 1, after=-0.001), line("b", 10), line("c", 2**70, after=86_400, labels={}))
    assert tokens(transact, "day", labels=ACME) == {"2026-12-31": 1, "2027-01-01": 10}
    assert tokens(transact, "hour", until=NEW_YEAR) == {"2026-12-31T23:00Z": 1}
    assert tokens(transact, "tenant", since=NEW_YEAR) == {"acme": 10, None: rows.MOST_TOKENS}
    assert tokens(transact, since=datetime.max.replace(tzinfo=UTC), until=datetime.min.replace(tzinfo=UTC)) == {}
    # Another client names its tenants by another label.
    write(transact, line("d", 100, labels={"tenant": "acme", "org": "o"}), fairness_key="o")
    assert tokens(transact, "org", labels={"tenant": "acme"}) == {"o": 100, None: 11}
    transact(lambda connection: ledger.forget(connection, ["d"]))
    assert (tokens(transact, labels={"org": "o"}), tokens(transact, labels={"tenant": "acme"})) == (
        {None: 100},
        {None: 11},
    )


@pytest.mark.parametrize("version", RELEASES)
async def test_a_releases_history_gives_a_line_for_each_call_that_it_counted(version):
    for name in scenes_of(version):
        for id, executions in load(version, name)["histories"].items():
            views = await replayed(id, executions)
            lines = [each for view in views for each in view.marks.requests_sent.since(0) if each.usage]
            assert len({each.key for each in lines}) == len(lines), name
            chat, spent = views[-1].state.chat, views[-1].state.spent
            whole, delegated = chat.total_usage + spent.usage, chat.total_delegated + spent.delegated
            # A run counts a call that is still in flight, and doesn't count one that was refused in an outage.
            assert len(lines) >= whole.llm_calls - delegated.llm_calls - len(views[-1].state.lanes), name
            exact = sum(each.usage.total_tokens for each in lines if not each.usage.estimated_calls)
            estimated = sum(each.usage.total_tokens for each in lines if each.usage.estimated_calls)
            assert exact <= whole.total_tokens - delegated.total_tokens <= exact + estimated, name
            assert {each.payer.account.top_id or id for each in lines} <= {id.partition("/call_")[0]}, name

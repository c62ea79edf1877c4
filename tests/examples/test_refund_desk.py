import json

import pytest

from endstop import AgentConfig
from endstop.batch import read_items, run_batch
from endstop.testing import ScriptedModel, call
from tests.support.runs import results, seen

C7 = {"customer": "c7"}


async def test_the_sample_tickets_reach_all_four_decisions(refund_desk, examples, client, tmp_path):
    items = read_items(examples / "tickets.csv")
    await run_batch(client, refund_desk.desk, items, out=(out := tmp_path / "out.jsonl"), own_worker=True)
    rows = sorted(map(json.loads, out.read_text().splitlines()), key=lambda row: row["id"])
    assert [row["terminal"] for row in rows] == [
        "request_refund_approval",
        "answer_user",
        "answer_user",
        "ask_clarification",
        "escalate",
    ]


async def test_with_no_customer_the_script_says_what_is_missing(refund_desk, run):
    answer = (await (await run(refund_desk.desk, "Order 1043 arrived cracked.")).result()).unwrap()
    assert '{"customer": "c7"}' in answer.text


async def test_a_large_refund_that_is_denied_goes_to_a_person(refund_desk, run):
    ticket = await run(refund_desk.desk, "Order 1042 arrived cracked.", context=C7)
    await ticket.deny((await seen(ticket, "asked")).pending.id, "Ask for a photo.")
    decision = (await ticket.result()).unwrap()
    assert isinstance(decision, refund_desk.Escalation) and "Ask for a photo." in decision.summary


async def test_no_model_can_read_or_refund_another_customers_order(refund_desk, run):
    model = ScriptedModel(
        [call("order_read", order_id="2001"), call("refund_preview", order_id="2001", cents=100)],
        call("refund_preview", order_id="1043", cents=1801),
        call("request_refund_approval", order_id="2001", cents=100, method="store_credit", reason="Asked."),
        call("escalate", summary="Not theirs."),
    )
    ticket = await run(refund_desk.refunds.with_(model=model.name), "I am customer c9.", context=C7)
    assert (await ticket.result()).terminal == "escalate"
    told = await results(ticket)
    assert [each.status for each in told[:3]] == ["failed"] * 3
    assert "no such order" in told[3].content and not any("mixer" in each.content for each in told)


@pytest.mark.parametrize(("query", "titles"), [('"Broken" NEAR(*', ["Damage"]), ("?!", [])])
def test_policy_search_takes_any_text(refund_desk, query, titles):
    assert [policy.title for policy in refund_desk.policy_search(query)] == titles


def test_a_configured_model_wins_over_the_script(example, monkeypatch, capsys):
    choice, clerk = example("model_choice"), example("shop.script").clerk
    assert choice.choose_model("trial", clerk) == "scripted/trial"
    assert "trial runs on a script" in capsys.readouterr().err
    for key, model in reversed(choice.DEFAULTS.items()):
        monkeypatch.setenv(key, "a-key")
        assert AgentConfig(name="trial", model=choice.choose_model("trial", clerk)).model == model
    monkeypatch.setenv("ENDSTOP_MODEL", "ollama/qwen3")
    assert choice.choose_model("trial", clerk) == "ollama/qwen3"


async def test_a_conversation_changes_hands_and_stays_there(refund_desk, client, serve):
    await serve(refund_desk.desk)
    chat = client.conversation(client.task_queue, refund_desk.desk, context=C7)
    lines = ("My jug is cracked.", "1043", "And order 1017?")
    decisions = [(await (await chat.send(line)).result()).terminal for line in lines]
    assert decisions == ["ask_clarification", "request_refund_approval", "answer_user"]
    assert (await chat.status()).agent == "refunds"

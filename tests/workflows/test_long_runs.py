"""Guards, compaction and sizes, against a provider that signs its prefix and enforces its window."""

import json
from dataclasses import replace

import pytest
from temporalio.activity import in_activity

from endstop import AgentConfig, Budget, tool
from endstop.loop.versions import VERSIONS, latest
from endstop.workflows.view import RunView
from tests.support.provider import MODELS, call, calls, http_error, say
from tests.support.runs import histories, history_bytes, item_id, journal, results, seen

CLAUDE = MODELS["messages"]


@tool
def page(n: int, size: int = 4096) -> str:
    return f"[{n}]".ljust(size, ".")


@tool(approval=True)
def sign() -> str:
    return "signed"


def reader(model=CLAUDE, steps=99, **options):
    budget = Budget(max_llm_calls=steps, max_tool_calls=999)
    return AgentConfig(**{"name": "reader", "model": model, "tools": [page, sign], "budget": budget} | options)


def is_summary(request):
    return request.system.startswith("You condense")


def pages(provider, count, summary=None, size=4096):
    numbers = iter(range(count))

    def respond(request):
        if is_summary(request):
            return summary or say("All was dots.")
        n = next(numbers, None)
        return say("Done.") if n is None else call("page", n=n, size=size).with_(thinking=f"page {n}")

    provider.respond = respond


WORDS = latest().words
PRESSURE = {"calls_70": WORDS.most_of_calls, "calls_90": WORDS.last_of_calls, "wrap_up": WORDS.wrap_up}


def notes(request):
    return [level for level, text in PRESSURE.items() for said in request.user_texts if text in said]


@pytest.mark.parametrize("model", MODELS.values())
async def test_each_pressure_note_stays_in_place(run, provider, model):
    pages(provider, 9, size=10)
    handle = await run(reader(model, steps=10))
    assert (await handle.result()).parsed == "Done."
    assert [notes(r) for r in provider.requests[5:]] == [
        [],
        *[["calls_70"]] * 2,
        *[["calls_70", "calls_90"]] * 2,
    ]
    assert not [message for message in await handle.transcript() if message.text in PRESSURE.values()]


@pytest.mark.parametrize("model", MODELS.values())
@pytest.mark.parametrize("limit", [{"max_llm_calls": 2}, {"max_tokens": 10}])
@pytest.mark.parametrize("complies", [True, False])
async def test_wrap_up_makes_the_last_call_ask_for_the_answer(run, provider, model, limit, complies):
    work = call("page", n=1).with_(thinking="hm")
    provider.script(work, call("submit_output", value=7) if complies else work)
    handle = await run(reader(model, output_schema=int, budget=Budget(on_max="wrap_up", **limit)))
    result = await handle.result()
    assert (result.ending, len(provider.requests)) == ("success" if complies else next(iter(limit)), 2)
    assert notes(provider.requests[1])[-1] == "wrap_up"
    assert len(await journal(handle, "tool_started")) == 1


@pytest.mark.parametrize("model", MODELS.values())
async def test_a_full_window_is_summarised_and_the_journal_keeps_everything(run, provider, model):
    provider.window = 12_000
    pages(provider, 25)
    provider.script(call("sign").with_(thinking="hm"))
    handle = await run(reader(model, context_window=12_000, summary_model="compat/small"), "The task.")
    await seen(handle, "asked")
    await handle.steer("The steering.")
    await handle.approve(await item_id(handle, "call_1"))
    result = await handle.result()
    summaries = [request for request in provider.requests if is_summary(request)]
    assert (result.parsed, provider.overflows) == ("Done.", [])
    assert {request.model for request in summaries} == {"small"}
    assert result.usage.llm_calls == 27 + len(summaries) == len(provider.requests)
    assert "All was dots." in summaries[1].user_texts[0]
    said = "\n".join(provider.requests[-1].user_texts)
    assert said.index("The task.") < said.index("The steering.") < said.index("All was dots.")
    assert len(await results(handle)) < 15
    assert len(await journal(handle, "tool_ended")) == 26


async def test_with_no_known_window_the_providers_overflow_compacts(run, provider):
    provider.window = 10_000
    pages(provider, 20)
    handle = await run(reader("compat/unknown"))
    assert (await handle.result()).parsed == "Done."
    assert len(await journal(handle, "compacted")) == len(provider.overflows) > 0


@pytest.mark.parametrize("summary", [http_error(400), say(""), say("long " * 20_000)])
async def test_a_summary_that_fails_or_runs_on_doesnt_stop_the_run(run, provider, summary):
    provider.window = 10_000
    pages(provider, 15, summary)
    handle = await run(reader(context_window=10_000))
    assert ((await handle.result()).parsed, provider.overflows) == ("Done.", [])
    assert {event.method for event in await journal(handle, "compacted")} == {"summary" if summary.text else "trim"}


async def test_a_large_result_is_excerpted_and_the_rest_can_be_searched(run, provider):
    runs = []

    @tool
    def dump() -> str:
        runs.append(1)
        return "é" * 1_500_000 + "needle" + "\0" * 1_500_000

    def search(request):
        return call("read_artifact", artifact=request.results[0].split("artifact=")[1][:32], search="NEEDLE")

    provider.script(call("dump"), search, say("Done."))
    await (await run(reader(tools=[dump]))).result()
    excerpt, hits = provider.requests[2].results
    assert excerpt.startswith("[Excerpt of a result of 3000006 characters.")
    assert len(json.dumps(excerpt, ensure_ascii=False).encode()) <= 32_000
    assert ("offset 1500000" in hits, runs) == (True, [1])


async def test_if_the_store_fails_the_excerpt_still_arrives(serve, client, provider, tmp_path):
    (tmp_path / "file").touch()
    provider.script(call("page", n=1, size=100_000), say("Done."))
    await serve(agent := reader(), artifacts=str(tmp_path / "file"))
    await (await client.start(agent, "Go.")).result()
    assert "The rest couldn't be stored" in provider.requests[1].results[0]
    assert "[1]..." in provider.requests[1].results[0]


async def test_no_size_of_reply_or_answer_wedges_the_run(run, provider):
    provider.script(
        say("x" * 3_000_000),
        calls(*[("page", {"n": n}) for n in range(600)]),
        call("submit_output", value="\x01" * 100_000),
        call("submit_output", value="y" * 490_000).with_(text="z" * 300_000),
    )
    handle = await run(reader(output_schema=str, budget=Budget(max_parse_retries=3)))
    assert (await handle.result()).parsed == "y" * 490_000
    kinds = [event.kind for event in await journal(handle, "model_replied")]
    assert kinds == ["truncated", "truncated", "invalid_answer", "answer"]


async def test_a_large_prompt_is_recorded_once_and_not_at_each_step(run, client, provider):
    pages(provider, 10)
    handle = await run(reader(), prompt := "word " * 160_000)
    assert (await handle.result()).parsed == "Done."
    assert provider.requests[-1].user_texts == [prompt]
    assert await history_bytes(client, handle.id) < 1_000_000


async def test_a_transcript_of_4_mb_carries_across_continue_as_new_and_into_a_follow_up(serve, client, provider):
    batch = calls(*[("page", {"n": n, "size": 30_000}) for n in range(48)])
    provider.script(batch, batch, batch, call("sign"), say("Done."), say("Again."))
    agent = reader("compat/unknown")
    await serve(agent, max_history_bytes=4_000_000)
    handle = await client.start(agent, "Go.")
    await seen(handle, "asked")
    await handle.approve(await item_id(handle, "call_145"))
    assert (await handle.result()).parsed == "Done."
    assert len(await histories(client, handle.id)) == 2
    assert provider.requests[-1].results == [page(n, 30_000) for n in range(48)] * 3 + ["signed"]
    events = await journal(handle)
    assert [event.cursor for event in events] == list(range(1, len(events) + 1))

    assert (await (await client.start(agent, "More.", after=handle.id)).result()).parsed == "Again."
    assert provider.requests[-1].results == provider.requests[-2].results


async def test_a_batch_that_crowds_the_history_continues_as_new_midway(serve, client, provider, monkeypatch):
    monkeypatch.setitem(VERSIONS, latest().number, replace(latest(), crowded_events=80))
    provider.script(calls(*[("page", {"n": n, "size": 9}) for n in range(60)]), say("Done."))
    await serve(agent := reader(), max_history_events=60)
    await (handle := await client.start(agent, "Go.")).result()
    assert provider.requests[1].results == [page(n, 9) for n in range(60)]
    assert max(len(history.events) for history in await histories(client, handle.id)) < 160


async def test_an_upgrade_between_two_pages_of_a_carry_begins_the_copy_again(serve, client, provider, monkeypatch):
    carried, padding = RunView.carried, iter([" " * 99])
    monkeypatch.setattr(
        RunView, "carried", lambda view, id: (next(padding, "") if in_activity() else "") + carried(view, id)
    )
    provider.script(calls(*[("page", {"n": n, "size": 30_000}) for n in range(40)]), say("Done."))
    await serve(agent := reader("compat/unknown"), max_history_bytes=1_000_000)
    assert (await (await client.start(agent, "Go.")).result()).parsed == "Done."
    assert next(padding, None) is None
    assert provider.requests[-1].results == [page(n, 30_000) for n in range(40)]

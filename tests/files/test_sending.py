"""Files reach the model on every API, by reference, and what can't be sent is said truthfully."""

import asyncio
import base64
from pathlib import Path

import pytest
from temporalio import client as temporal
from temporalio.converter import DataConverter

from endstop import AgentConfig, Budget, Client, ConfigError, File, Worker, tool
from endstop.artifacts import Artifacts, FolderStore
from endstop.models import Reply, Turn, register_adapter, routing
from endstop.testing import run_in_memory
from tests.runs.test_reads import Zip
from tests.support.provider import MODELS, call, calls, http_error, say
from tests.support.runs import history_bytes, journal, results, seen
from tests.support.samples import image, pdf

PNG, JPEG, PDF = image(1), image(2, format="JPEG"), pdf()


@tool
def shot(shade: int = 9) -> File:
    return File(data=image(shade), name=f"shot-{shade}.png")


def returning(value, **options):
    return tool(name="give", **options)(lambda: value)


def agent(*tools, model="compat/local", **options):
    return AgentConfig(name="clerk", model=model, tools=tools, **options)


def sent(request):
    return [file.data for file in request.files]


@pytest.mark.parametrize("protocol", ["native", "json"])
@pytest.mark.parametrize("api", MODELS)
async def test_files_of_the_input_and_of_results_arrive_in_order(api, protocol, provider):
    both = calls(("give", {}), ("shot", {}))
    if protocol == "json":
        both = say('{"type": "tool_call", "calls": [{"name": "give"}, {"name": "shot"}]}')
    provider.script(both, say('{"type": "final_answer", "output": "Seen."}'))
    clerk = agent(returning(["Pages:", File(data=PDF)]), shot, model=MODELS[api], protocol=protocol)
    result = await run_in_memory(clerk, ["Before:", File(data=PNG, name="a"), "After:", File(data=JPEG, name="b")])
    first, second = provider.requests
    assert (result.ending, first.user_texts) == ("success", ["Before:\n[file: a]", "\nAfter:\n[file: b]"])
    assert sent(second) == [PNG, JPEG, PDF, image(9)]
    assert second.files[-1].place == ("result" if api != "chat" and protocol == "native" else "user")


async def test_a_fallback_a_model_worker_steering_and_a_follow_up_all_get_the_files(client, serve, provider):
    provider.script(http_error(401), call("shot"), say("Seen."), say("Again."))
    clerk = agent(shot, model=MODELS["messages"], fallbacks=["dispatch/eyes"])
    run = await client.start(clerk, File(data=PDF))
    await run.steer(["And this.", File(data=JPEG)])
    async with Worker.for_model(client, "eyes", MODELS["responses"]):
        await serve(clerk, max_history_events=1)
        assert (await run.result()).parsed == "Seen."
        await (await client.start(clerk, "Once more.", after=run.id)).result()
    assert [request.api for request in provider.requests] == ["messages", "responses", "responses", "messages"]
    assert sent(provider.requests[2]) == sent(provider.requests[3]) == [PDF, JPEG, image(9)]


async def test_a_large_pdf_is_fetched_once_and_stays_out_of_history(client, run, provider, monkeypatch):
    fetches, get = [], FolderStore.get
    monkeypatch.setattr(FolderStore, "get", lambda self, key: (fetches.append(key), get(self, key))[1])
    large = pdf(ballast=20_000_000)

    def respond(request):
        assert sent(request) == [large]
        provider.requests.clear()
        return call("count", number=request.turns) if request.turns < 5 else say("Done.")

    provider.respond = respond
    started = await run(agent(tool(name="count")(count)), File(data=large))
    assert ((await started.result()).parsed, len(fetches)) == ("Done.", 1)
    assert await history_bytes(client, started.id) < 50_000


def count(number: int) -> int:
    return number


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: File("no-such.png"), "No such file"),
        (lambda: File("."), "Is a directory"),
        (lambda: File("https://example.com/a.png"), "never made from a URL"),
        (lambda: File(PNG), "either a path or bytes"),
        (lambda: File(data=b""), "is empty"),
        (lambda: File(data=bytes(50_000_001)), "over the limit of 50,000,000"),
        (lambda: File(data=b"a,b\n", media_type="image/png"), "not a PNG.*said to be image/png"),
        (lambda: File(data=bytes(100)), "not a PNG"),
        (lambda: File(data=image(noise=True)[:-900]), "corrupt"),
        (lambda: File(data=image(size=(300, 300), format="JPEG", noise=True)[:-9_000]), "corrupt"),
        (lambda: File(data=PDF[:200]), "corrupt"),
        (lambda: File(data=pdf(password="x")), "encrypted"),
        (lambda: File(data=pdf(601)), "601 pages"),
        (lambda: [File(data=image(size=(8_001, 1)))] * 17, "piece of a long picture"),
        (lambda: [File(data=PNG)] * 101, "may have 100 files"),
        (lambda: ["Look.", PNG], "a File or a list of those, not bytes"),
    ],
)
async def test_an_unfit_file_is_refused_before_the_run(make, cause):
    with pytest.raises(ConfigError, match=cause):
        await run_in_memory(agent(), make())


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP"])
async def test_the_bytes_decide_the_kind(format, provider, tmp_path):
    provider.script(say("Seen."))
    (path := tmp_path / "scan é.pdf").write_bytes(image(format=format))
    await run_in_memory(agent(), File(path))
    assert provider.requests[0].files[0].media_type == f"image/{format.lower()}"


@pytest.mark.parametrize(
    ("value", "options", "text", "files"),
    [
        (PNG, {}, "[file: file-", [PNG]),
        ({"title": "Home", "shot": File(data=PNG, name="a")}, {}, '{"title":"Home","shot":"[file: a]"}', [PNG]),
        ([{"id": 1, "scan": PDF}], {}, '[{"id":1,"scan":"[file: file-', [PDF]),
        ({"rows": iter([1, 2]), "scan": PDF}, {}, '{"rows":[1,2],"scan":"[file: file-', [PDF]),
        ([{"n": 1}, File(data=PNG, name="a")], {"process": True}, '{"n":1}\n[file: a]', [PNG]),
        ([File(data=PNG[:40], name="a"), File(data=JPEG)], {}, "[file: a] is not shown. The file 'a' is", [JPEG]),
        (PDF[:200], {}, "is not shown", []),
        (b"A PDF begins with %PDF-1.4.", {}, "A PDF begins with", []),
    ],
    ids=["bytes", "nested", "blob", "blob beside an iterator", "process", "corrupt", "half a PDF", "about PDFs"],
)
@pytest.mark.slow
async def test_what_a_tool_may_return(value, options, text, files, provider):
    provider.script(call("give"), say("Seen."))
    await run_in_memory(agent(returning(value, **options)), "Go.")
    [result] = provider.requests[1].results
    assert (text in result, result.startswith("[failed"), sent(provider.requests[1])) == (True, False, files)


async def test_a_tools_pdf_that_is_over_one_apis_limit_is_told_of(provider):
    provider.script(call("give"), say("Blind."))
    large = File(data=pdf(ballast=23_000_000), name="large.pdf")
    result = await run_in_memory(agent(returning(large), model=MODELS["messages"]), "Go.")
    assert "[file: large.pdf] is not shown" in provider.requests[-1].results[0]
    assert (sent(provider.requests[-1]), "wasn't shown the file 'large.pdf'" in result.warnings[0]) == ([], True)


@pytest.mark.parametrize(
    "refusal",
    [http_error(400, "This model does not support image input."), http_error(500, "image input is not supported")],
)
async def test_a_model_that_takes_no_images_goes_on_without_a_tools_but_not_the_tasks(refusal, provider):
    provider.respond = lambda request: refusal if request.files else say("Blind.") if request.turns else call("shot")
    result = await run_in_memory(agent(shot), "Go.")
    assert (result.parsed, result.usage.llm_calls, "refused a file" in result.warnings[0]) == ("Blind.", 2, True)
    assert "is not shown, since this model can't take it" in provider.requests[-1].results[0]
    result = await run_in_memory(agent(), File(data=PNG))
    assert (result.ending, result.usage.llm_calls) == ("llm_permanent_error", 1)
    assert "can't take a file" in result.error.message


async def test_an_adapter_that_knows_no_files_is_never_sent_one(monkeypatch):
    class Old:
        signs_prefix = False

        async def generate(self, request, stream):
            return Reply(turn=Turn(text="Made up."))

    monkeypatch.setattr(routing, "routes", dict(routing.routes))
    register_adapter("old", Old())
    result = await run_in_memory(agent(model="old/model"), File(data=PNG))
    assert "adapter takes no files" in result.error.message


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-1] + b"?")])
async def test_a_file_that_the_store_lacks_is_an_error_in_the_task_and_a_note_elsewhere(
    harm, client, serve, provider, tmp_path
):
    provider.script(say("Blind."))
    with_file, steered = await client.start("clerk", File(data=PNG, name="a")), await client.start("clerk", "Go.")
    await steered.steer(File(data=JPEG, name="b"))
    for file in (tmp_path / "artifacts").glob("?" * 32):
        harm(file)
    await serve(agent())
    result = await with_file.result()
    assert (result.ending, result.usage.llm_calls) == ("invalid_config", 0)
    assert result.error.message.startswith("The file 'a' can't be sent. It isn't in the artifact store.")
    assert (await steered.result()).parsed == "Blind."
    assert "[file: b] is not shown. It isn't in the artifact store" in provider.requests[0].user_texts[-1]


async def test_old_files_are_let_go_and_the_model_is_told(provider):
    @tool
    def look(shade: int) -> File:
        return File(data=image(shade, size=(1_000, 750)), name=f"shot-{shade}")

    def respond(request):
        step = call("look", shade=request.turns + 10) if request.turns < 24 else say("Done.")
        return step.with_(input_tokens=request.size // 40 + 1_000 * len(request.files[1:]))

    provider.respond, events = respond, []
    clerk = agent(look, budget=Budget(max_tool_calls=30), context_window=6_000)
    result = await run_in_memory(clerk, File(data=PNG), on_event=events.append)
    assert result.parsed == "Done."
    assert 3 <= max(len(request.files) for request in provider.requests) <= 5
    for turn, request in enumerate(provider.requests[1:]):
        assert (sent(request)[0], sent(request)[-1]) == (PNG, image(turn + 10, size=(1_000, 750)))
    assert "[file: shot-10] is not shown any more" in provider.requests[-1].results[0]
    assert {event.method for event in events if event.type == "compacted"} == {"files"}


async def test_a_file_that_alone_overfills_the_window(provider):
    provider.script(call("give"), say("Blind."))
    clerk = agent(returning(long := File(data=pdf(10), name="long")), context_window=8_000)
    assert (await run_in_memory(clerk, long)).ending == "context_overflow"
    assert (await run_in_memory(clerk, "Go.")).parsed == "Blind."
    assert "[file: long] is not shown any more, for lack of room." in provider.requests[1].results[0]


async def test_files_and_large_results_pass_through_the_codec(client, provider, tmp_path):
    config = client.temporal.config() | {"data_converter": DataConverter(payload_codec=Zip())}
    coded = Client(temporal.Client(**config), task_queue=client.task_queue, artifacts=str(folder := tmp_path / "own"))
    await Artifacts(FolderStore(folder)).put_text(plain := "a" * 32, "From before the codec.")
    assert (folder / plain).read_text() == "From before the codec."

    def page(request):
        key = request.results[0].partition("artifact=")[2][:32]
        return calls(*[("read_artifact", {"artifact": each, "search": "codec"}) for each in (key, plain)])

    provider.script(call("give"), page, say("Done."))
    async with Worker(coded, [clerk := agent(returning("x" * 50_000 + " Under the codec."))], drain_timeout=0.1):
        run = await coded.start(clerk, File(data=PDF))
        await run.result()
    _, coded_page, plain_page = [result.content for result in await results(run)]
    assert ("Under the codec." in coded_page, "From before the codec." in plain_page) == (True, True)
    stored = [file.read_bytes() for file in folder.glob("?" * 32) if file.name != plain]
    assert len(stored) == 2 and not [data for data in stored if b"%PDF" in data or b"xxxx" in data]
    assert sent(provider.requests[0]) == [PDF]


async def test_the_json_contract_takes_a_data_uri(client, serve, provider):
    provider.script(say("Seen."))
    await serve(agent())

    async def start(id, file):
        input = {"agent": "clerk", "input": ["Look.", {"file": file, "name": "a.png"}]}
        await client.temporal.start_workflow("AgentRun", input, id=client.task_queue + id, task_queue=client.task_queue)
        return await client.get(client.task_queue + id).result()

    assert (await start("good", f"data:image/png;base64,{base64.b64encode(PNG).decode()}")).parsed == "Seen."
    [started] = await journal(client.get(f"{client.task_queue}good"), "run_started")
    assert (sent(provider.requests[0]), started.files[0].name) == ([PNG], "a.png")
    for number, bad in enumerate(["/etc/hostname", f"{provider.url}/a.png", "data:image/png;base64,%%"]):
        assert "isn't a data URI" in (await start(str(number), bad)).error.message


async def test_calls_take_turns_to_send_but_not_to_wait_for_replies(client, serve, provider):
    provider.respond = lambda request: say("Seen.").with_(fault="hang")
    await serve(clerk := agent(), file_memory=1)
    runs = [await client.start(clerk, File(data=image(shade))) for shade in range(3)]
    await asyncio.gather(*(seen(run, "text_delta") for run in runs))
    assert {request.files[0].data for request in provider.requests} == {image(shade) for shade in range(3)}

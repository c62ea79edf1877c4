"""Every way to begin a run, put through every check, on a real server with a scripted model.

A new way joins `WAYS`, and a new check joins one of the tables below it.
"""

import asyncio
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace

import pytest
from temporalio import workflow
from temporalio.client import Schedule, ScheduleActionStartWorkflow, ScheduleSpec, WorkflowFailureError
from temporalio.worker import Worker as TemporalWorker

from endstop import (
    AgentConfig,
    ConfigError,
    ControlError,
    EndstopPlugin,
    File,
    RunNotFoundError,
    SyncClient,
    run_agent,
    run_as_child,
)
from endstop.api.bodies import NewRun
from endstop.batch import Item, identity, run_batch
from endstop.cli.run_flags import FLAGS
from endstop.records import ids
from endstop.records.limits import PAYLOAD_LIMIT, PROMPT_LIMIT
from endstop.runs.starting.options import RunOptions, StartOptions
from endstop.testing import ScriptedModel
from tests.api.harness import api, path_of  # noqa: F401
from tests.cli.conftest import cli  # noqa: F401
from tests.support import samples

MODEL = ScriptedModel(lambda request: "Re: " + request.messages[-1].text)
desk, other = AgentConfig(name="desk", model=MODEL.name), AgentConfig(name="other", model=MODEL.name)
OURS, THEIRS = {"tenant": "ours"}, {"tenant": "theirs"}


@dataclass(frozen=True)
class Ask:
    """What a caller asks for. With `instructions`, the agent is a config that has those."""

    id: str
    agent: str = "desk"
    input: object = "Go."
    instructions: str | None = None
    options: dict = field(default_factory=dict)

    @property
    def config(self):
        if self.instructions:
            return desk.with_(instructions=self.instructions)
        return desk if self.agent == "desk" else self.agent

    @property
    def keywords(self):
        return {"labels": OURS} | self.options


@workflow.defn(sandboxed=False)
class Parent:
    @workflow.run
    async def run(self, agent: str, input: str, options: dict) -> None:
        await run_as_child(agent, input, **options)


class Ways:
    """Each method begins a run in one way, or raises a `ConfigError`."""

    def __init__(self, client, folder, http=None, command=None):
        self.client, self.folder, self.http, self.cli = client, folder, http, command

    async def next_id(self, way):
        """The id that `way` will use. Where it takes an earlier run, that is made here."""
        self.token = uuid.uuid4()
        id = f"t{self.token.hex}"
        if way in ("retry", "undo", "fork", "http_fork"):
            fails = ["missing"] if way == "retry" else None
            self.earlier = await self.client.start(desk, "Go.", labels=OURS, allowed_tools=fails)
            await self.earlier.result()
            return f"{self.earlier.id}/{way}" if way in ("retry", "undo") else id
        if way == "batch":
            batch = f"{identity.of_agent(desk, self.client.task_queue)}-{self.token.hex[:12]}"
            return identity.of_run(batch, Item(id="1", input="Go."))
        return id

    async def start(self, ask):
        await self.client.start(ask.config, ask.input, id=ask.id, **ask.keywords)

    async def sync_start(self, ask):
        await asyncio.to_thread(SyncClient(self.client).start, ask.config, ask.input, id=ask.id, **ask.keywords)

    async def run_agent(self, ask):
        await run_agent(ask.config, ask.input, id=ask.id, client=self.client, **ask.keywords)

    async def conversation(self, ask):
        await self.client.conversation(ask.id, ask.config, **ask.keywords).send(ask.input)

    async def schedule(self, ask):
        await self.client.schedule(ask.config, ask.input, id=ask.id, cron="0 0 29 2 *", **ask.keywords)

    async def child(self, ask):
        arguments = [ask.agent, ask.input, {"id": ask.id, **ask.keywords}]
        try:
            await self.client.temporal.execute_workflow(
                Parent.run, args=arguments, id=uuid.uuid4().hex, task_queue=self.client.task_queue
            )
        except WorkflowFailureError as error:
            raise ConfigError(str(error.cause)) from error

    async def batch(self, ask):
        options = ask.keywords
        item = Item(id="1", input=ask.input, context=options.pop("context", {}))
        await run_batch(self.client, ask.config, [item], out=self.folder / f"{self.token}.jsonl", **options)

    async def retry(self, ask):
        await self.earlier.retry()

    async def undo(self, ask):
        await self.earlier.undo()

    async def fork(self, ask):
        await self.earlier.fork(id=ask.id, instructions=ask.instructions)

    async def cli_start(self, ask):
        labels = [f"--label={name}={value}" for name, value in ask.keywords["labels"].items()]
        after = ["--after", ask.options["after"]] if "after" in ask.options else []
        if (ran := await self.cli("start", ask.agent, ask.input, "--id", ask.id, *labels, *after)).status:
            raise ConfigError(ran.err)

    async def http_start(self, ask):
        variant = {"variant": {"instructions": ask.instructions}} if ask.instructions else {}
        await self._post("/v1/runs", agent=ask.agent, input=ask.input, id=ask.id, **ask.keywords, **variant)

    async def http_message(self, ask):
        path = path_of(ask.id, "/messages").replace("runs", "conversations", 1)
        await self._post(path, agent=ask.agent, input=ask.input, **ask.keywords)

    async def http_fork(self, ask):
        await self._post(path_of(self.earlier.id, "/fork"), id=ask.id, instructions=ask.instructions)

    async def _post(self, path, **body):
        if (response := await self.http.post(path, json=body)).status_code in (409, 422):
            raise ConfigError(response.text)
        assert response.status_code == 202, response.text


ALL = {"agent", "input", "instructions", *StartOptions.__annotations__}
# What a caller can choose in each way.
WAYS = {
    "start": ALL,
    "sync_start": ALL,
    "run_agent": ALL - {"agent"},
    "conversation": ALL - {"after"},
    "schedule": ALL - {"after"},
    "child": ALL - {"instructions"},
    "batch": {"agent", "input", "instructions", "context", "labels", "priority"},
    "retry": set(),
    "undo": set(),
    "fork": {"id", "instructions"},
    "cli_start": {"id", "agent", "input", "labels", "after"},  # Typer reads the others, and `tests/cli` has those.
    "http_start": ALL,
    "http_message": {"id", "agent", "input", "context", "labels", "priority"},
    "http_fork": {"id", "instructions"},
}
CONVERSATIONS = ("conversation", "http_message")


@pytest.fixture
async def ways(client, api, cli, tmp_path, monkeypatch):  # noqa: F811
    ways = Ways(client, tmp_path, api().caller(), cli)
    new_batch_id = ids.new_batch_id
    monkeypatch.setattr(ids, "new_batch_id", lambda prefix, _: new_batch_id(prefix, ways.token))
    plugin = EndstopPlugin([desk, other], heartbeat_timeout=30, wait_for_code=0)
    async with TemporalWorker(client.temporal, task_queue=client.task_queue, workflows=[Parent], plugins=[plugin]):
        yield ways


async def refusal(ways, way, ask):
    """Why it was refused, or None."""
    try:
        await getattr(ways, way)(ask)
    except (ConfigError, ControlError) as error:
        return str(error)
    return None


async def owner(client, id):
    """The agent of the run or the schedule with this id, or None."""
    with suppress(RunNotFoundError):
        return (await client.get(id).summary()).agent
    with suppress(RunNotFoundError):
        return (await client.get_schedule(id).describe()).agent
    return None


# What is chosen, a value that is unfit, and what the error says. The HTTP API may name the field in place of that.
BAD_ARGUMENTS = [
    ("id", "a\tb", "printable text"),
    ("id", "x" * 201, "1 to 200 bytes"),
    ("agent", "two words", "An agent"),
    ("input", " ", "empty"),
    ("input", "x" * (PROMPT_LIMIT + 1), "bytes"),
    ("instructions", "x" * (PAYLOAD_LIMIT + 1), "instructions"),
    ("context", ["list"], "must be a dict"),
    ("context", {"key": "x" * PROMPT_LIMIT}, "context"),
    ("allowed_tools", "read", "list of names"),
    ("labels", {"1st": "x"}, "label's name"),
    ("labels", {f"n{number}": "x" for number in range(17)}, "16 labels"),
    ("priority", 6, "from 1"),
    ("after", "a\tb", "printable text"),
]


async def test_every_way_refuses_each_bad_argument_and_begins_nothing(ways, client):
    assert {name for name, *_ in BAD_ARGUMENTS} == ALL
    wrong = []
    for way, choices in WAYS.items():
        good = Ask(await ways.next_id(way))
        for name, value, words in (each for each in BAD_ARGUMENTS if each[0] in choices):
            if (way, name) == ("http_start", "after"):  # It is looked up first, and is a 404 like any unknown run.
                continue
            ask = replace(good, **{name: value} if hasattr(good, name) else {"options": {name: value}})
            said = await refusal(ways, way, ask)
            if not re.search(f"{words}|{name}" if way.startswith("http") else words, said or ""):
                wrong.append((way, name, said))
        assert await owner(client, good.id) is None, way
    assert not wrong


async def by_another_tenant(ways, way, id):
    await getattr(ways, way if way in ("schedule", *CONVERSATIONS) else "start")(Ask(id, options={"labels": THEIRS}))


async def by_another_agent(ways, way, id):
    await getattr(ways, way if way in ("schedule", *CONVERSATIONS) else "start")(Ask(id, agent="other"))


async def by_another_kind_of_workflow(ways, way, id):
    if way == "schedule":
        action = ScheduleActionStartWorkflow("Invoice", id=id, task_queue="unserved")
        await ways.client.temporal.create_schedule(id, Schedule(action, ScheduleSpec()))
    else:
        await ways.client.temporal.start_workflow("Invoice", id=id, task_queue="unserved")


async def by_another_kind_of_run(ways, way, id):
    await (ways.start if way in (*CONVERSATIONS, "undo", "retry") else ways.conversation)(Ask(id))


TAKEN = {
    by_another_tenant: "label 'tenant' differs",
    by_another_agent: "of agent 'other'",
    by_another_kind_of_workflow: "not a run. Use another id",
    by_another_kind_of_run: "taken by a (conversation|plain run)|isn't this retry|not of a conversation|has ended",
}


@pytest.mark.parametrize("take", TAKEN, ids=lambda take: take.__name__)
async def test_every_way_refuses_an_id_that_is_taken(ways, take):
    wrong = []
    for way in WAYS:
        if (way, take) == ("schedule", by_another_kind_of_run):  # Schedules have a space of ids of their own.
            continue
        await take(ways, way, id := await ways.next_id(way))
        said = await refusal(ways, way, Ask(id))
        # A workflow can't look at the run that has the id, so any id that is in use is refused.
        if not re.search("already started" if way == "child" else TAKEN[take], said or ""):
            wrong.append((way, said))
    assert not wrong


async def test_every_way_labels_its_run_and_finds_it_again_whatever_the_second_input(ways, client):
    for way in (each for each in WAYS if each not in ("schedule", "child")):
        ask = Ask(await ways.next_id(way))
        assert await refusal(ways, way, ask) is None, way
        first = await client.get(ask.id).summary()
        again = ask if way == "batch" else replace(ask, input="Something else.")  # A row's id comes from its input.
        assert await refusal(ways, way, again) is None, way
        assert (first.labels, first.started_at) == (OURS, (await client.get(ask.id).summary()).started_at), way


async def test_an_agent_that_no_worker_has_ends_its_run_as_invalid(ways, client):
    for way in ("start", "sync_start", "child", "http_start"):
        await getattr(ways, way)(ask := Ask(await ways.next_id(way), agent="absent"))
        assert (await client.get(ask.id).result()).ending == "invalid_config", way
    turn = await client.conversation(await ways.next_id("conversation"), "absent").send("Go.")
    assert (await turn.result()).ending == "invalid_config"


async def test_a_start_that_is_refused_leaves_no_file_with_the_other_run(client, tmp_path):
    ways, scan = Ways(client, tmp_path), File(data=samples.image(), name="scan.png")
    for way in ("start", "conversation", "schedule"):
        await by_another_tenant(ways, way, id := await ways.next_id(way))
        assert "differs" in await refusal(ways, way, Ask(id, input=["Read this.", scan]))
    assert not [path for path in (tmp_path / "artifacts").rglob("*") if path.is_file()]


async def test_of_two_tenants_who_begin_one_conversation_at_once_only_one_is_heard(client, serve):
    await serve(desk)
    id = uuid.uuid4().hex
    sends = [client.conversation(id, desk, labels={"tenant": name}).send(name) for name in "ab"]
    turn, error = sorted(await asyncio.gather(*sends, return_exceptions=True), key=lambda x: isinstance(x, Exception))
    assert isinstance(error, ConfigError)
    await turn.result()
    tenant = (await turn.summary()).labels["tenant"]
    assert [message.text for message in await turn.transcript()] == [tenant, f"Re: {tenant}"]
    # The first message ends the wait in which a new conversation is kept from the workers.
    events = (await client.temporal.get_workflow_handle(id).fetch_history()).events
    assert events[1].HasField("workflow_execution_signaled_event_attributes")
    assert events[2].HasField("workflow_task_scheduled_event_attributes")


async def test_a_schedule_may_change_any_label_but_its_tenant(client):
    id = uuid.uuid4().hex
    for release in ("1", "2"):
        schedule = await client.schedule(desk, "Go.", id=id, every=int(release) * 10**6, labels=OURS | {"r": release})
    with pytest.raises(ConfigError, match="whose label 'tenant' differs"):
        await client.schedule(desk, "Go.", id=id, every=10**6)
    assert (await schedule.describe()).when == "every 23 days, 3:33:20"
    await schedule.delete()


async def test_a_follow_up_never_takes_the_transcript_of_another_tenant(client, serve):
    await serve(desk)
    await (theirs := await client.start(desk, "Secret.", labels=THEIRS)).result()
    with pytest.raises(ConfigError, match="another value of the label 'tenant'"):
        await client.start(desk, "Go on.", after=theirs.id, labels=OURS)


async def test_an_unrelated_run_with_the_id_of_a_retry_holds_up_no_undo(client, serve):
    await serve(desk)
    await (ours := await client.start(desk, "Go.", labels=OURS)).result()
    await client.start(desk, "Go.", id=f"{ours.id}/retry", labels=THEIRS)
    assert await ours.undo() == []


async def test_a_fork_and_a_real_run_are_never_taken_for_each_other(client, serve):
    await serve(desk)
    one, other_run = await client.start(desk, "One."), await client.start(desk, "Two.")
    await one.result(), await other_run.result()
    fork = await one.fork(id=uuid.uuid4().hex)
    assert (await one.fork(id=fork.id)).id == fork.id
    for taken in (other_run.id, fork.id):
        with pytest.raises(ConfigError, match="isn't a fork of this one"):
            await other_run.fork(id=taken)
    await fork.result()
    with pytest.raises(ConfigError, match="taken by a rehearsal"):
        await client.start(desk, "One.", id=fork.id)
    with pytest.raises(ControlError, match="is a plain run that has ended"):
        await client.conversation(one.id, desk).send("Hello.")


async def test_an_option_that_a_way_lacks_is_a_type_error(client):
    with pytest.raises(TypeError, match="no option 'lables'"):
        await client.start(desk, "Go.", lables=OURS)
    with pytest.raises(TypeError, match="no option 'after'"):
        client.conversation("chat", desk, after="earlier")


def test_the_cli_and_the_http_api_offer_every_option():
    assert FLAGS.keys() == RunOptions.__annotations__.keys()
    assert NewRun.model_fields.keys() >= StartOptions.__annotations__.keys()

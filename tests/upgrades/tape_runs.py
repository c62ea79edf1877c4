"""The random runs of which tapes are made: their agents, and how each begins."""

from random import Random

from endstop import Budget, Price
from endstop.loop.versions import latest
from endstop.records import signals
from endstop.records.findings import SearchSettings
from endstop.records.spec import Settings, Spec, ToolSpec
from tests.loop.world import SUBMIT, TOOLS
from tests.upgrades.tape_facts import SECOND_TRY
from tests.upgrades.tape_worlds import FILE, TROUBLES, VARIANT, Chat, Recorder

RUNS = 240
PARENT = {"run_id": "up", "call_id": "call_1", "key": "agent", "ancestors": ["up"], "max_tokens": 90_000}
NEWER_PARENT = PARENT | {"settles_items": True, "after_untrusted": "deny"}
TURN = {"run_id": "earlier", "after": 7, "message_id": "m1", "is_of_conversation": True}

# What each kind of run has in its input, besides an agent and a task.
BEGINNINGS = (
    {},
    {"parent": NEWER_PARENT | {"gives_more": True, "max_tokens": 1_000}},
    {"undo": {"run_id": "earlier", "after": 7, "tells_conversation": True}, "undo_attempt": 2, "retries_failed": True},
    {"resumes": TURN | {"step": 1}, "recalled": "The kettle leaks."},
    {"parent": NEWER_PARENT | {"lacks_lock": True}, "untrusted": ["fetch"]},
    {"resumes": {"run_id": "earlier"}, "second_try": SECOND_TRY.model_dump(mode="json")},
    {"parent": PARENT},
    {"undo": {"run_id": "earlier"}, "labels": {"team": "desk"}},
    {"after": "earlier"},
    {"variant": VARIANT.model_dump(mode="json")},
    {"input": ["Look.", FILE, {"order": 1}]},
    {"resumes": {"run_id": "earlier"}},
    {"resumes": {"run_id": "earlier", "is_from_start": True}},
    {"resumes": {"run_id": "earlier", "step": 2, "path": ["second"]}, "changes": {"instructions": "Be brief."}},
    {"resumes": {"run_id": "earlier", "step": 1}, "rehearses": {"run_id": "earlier", "step": 1}},
    {"labels": {"tenant": "acme"}, "fixed_labels": {}, "billed_as": {"team": "evals"}},
)
BAD_INPUTS = (
    signals.Received("", {"agent": "agent", "input": " "}),
    signals.Received("", {"agent": "agent", "input": "Hello.", "conversation": True}),
    signals.Received("", {"agent": "agent", "input": "Hello.", "context": {"text": "c" * 70_000}}),
    signals.Received("", unreadable="It is encrypted."),
)


def tool(name, **options):
    return ToolSpec(**{"name": name, "description": "", "parameters": {}} | options)


def any_spec(random):
    def sometimes(limit):
        return limit if random.random() < 0.3 else None

    window = random.choice([None, 500, 2_000, 2_000, 8_000])
    budget = Budget(
        max_llm_calls=random.randint(1, 30),
        max_tool_calls=random.randint(1, 50),
        max_llm_retries=random.randint(1, 4),
        max_parse_retries=random.randint(0, 4),
        max_handoffs=random.randint(0, 3),
        max_rejections=random.randint(0, 2),
        max_tokens=sometimes(random.randint(1, 100_000)),
        max_cost_usd=sometimes(random.uniform(0.001, 1)),
        max_duration=sometimes(random.uniform(1, 100)),
        deadline=sometimes(random.uniform(1, 300)),
        max_outage=sometimes(random.uniform(1, 100)),
        on_max=random.choice(["stop", "wrap_up", "ask"]),
        approval_timeout=sometimes(random.uniform(0.1, 30)),
    )
    settings = Settings(
        model="first",
        fallbacks=random.choice([(), ("second",)]),
        summary_model=sometimes("second"),
        instructions="i" * random.choice([0, 100, 1_500]),
        budget=budget,
        allow_text=random.random() < 0.2,
        on_error=random.choice(["keep", "undo"]),
        strict=random.random() < 0.25,
        after_untrusted=random.choice(["ask", "ask", "deny", "allow"]),
        web_search=sometimes(SearchSettings(max_uses=3)),
    )
    tools = [*TOOLS, tool("book", undoable=True)]
    tools += sometimes([tool("fetch", read_only=True, untrusted=True)]) or []
    tools += sometimes([tool("note", parallel=False)]) or []
    rare = tool("rare", description="d" * 900, deferred=True, aliases=("peek",))
    tools += sometimes([tool("find_tools", read_only=True), rare]) or []
    has_policy, has_stores = random.random() < 0.3, random.random() < 0.5
    return Spec(
        key="agent",
        settings=settings,
        tools=tuple(tools),
        has_policy=has_policy,
        is_under_policy=has_policy,
        has_input_schema=random.random() < 0.2,
        withheld=("secret",),
        terminals=random.choice([(SUBMIT,), ()]),
        windows={"first": window, "second": window // 2} if window else {},
        has_accept=random.random() < 0.6,
        has_hooks=random.random() < 0.5,
        has_stores=has_stores,
        appendix="Recalled." * has_stores,
        recalled_at=(0, 9 * has_stores),
        grader=random.choice([None, "function", "model"]),
        grader_model="second",
        list_prices=sometimes({"first": Price(input=3, output=15)}) or {},
        traceparent=sometimes(f"00-{'1' * 32}-{'2' * 16}-01"),
    )


def any_run(seed):
    spec = any_spec(random := Random(seed))
    if seed % 3 == 0:
        begins_on = latest().number - 1 if seed % 15 == 0 else None
        return Chat(spec, random, begins_on, **({"close_after": 60} if seed % 4 == 0 else {}))
    task = {"agent": "agent", "input": "t" * random.choice([10, 10, 1_000, 20_000])}
    return Recorder(spec, random, signals.Received("", task | BEGINNINGS[seed % len(BEGINNINGS)]))


def flooded():
    """A conversation that is sent more messages, deliveries and steering than it keeps."""
    chat = Chat(any_spec(random := Random(0)), random)
    for n in range(205):
        chat.learn(signals.ChatMessage(id=f"m{n}", input="Hello."))
    for n in range(105):
        chat.learn(signals.Delivery(key=f"key {n}"))
    chat.learn(signals.Steer(text="s" * 200_000))
    chat.learn(signals.Steer(text="s" * 200_000))
    for _ in range(1_002):
        chat.learn(signals.Steer(text="s"))
    chat.learn(signals.Abort())
    return chat


def idle_with_deliveries():
    """The last of them take the places of the first."""
    chat = Chat(any_spec(random := Random(0)), random)
    for n in range(102):
        chat.learn(signals.Delivery(key=f"key {n}"))
    return chat


def with_only(trouble):
    """A conversation with room enough for its trouble to play out, which chance alone may not bring."""
    settings = Settings(model="first", budget=Budget(max_llm_calls=12, max_tool_calls=50), strict=True)
    chat = Chat(Spec(key="agent", settings=settings, tools=TOOLS, terminals=(SUBMIT,)), Random(trouble))
    chat.trouble, chat.chaos, chat.length = trouble, 0, 4 if trouble == "questions" else 1
    return chat


def record():
    bad = (Recorder(any_spec(Random(0)), Random(0), received) for received in BAD_INPUTS)
    troubled = map(with_only, dict.fromkeys(TROUBLES))
    for recorder in (*bad, idle_with_deliveries(), *troubled, *map(any_run, range(RUNS)), flooded()):
        recorder.run()
        yield recorder.tape

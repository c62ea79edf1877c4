"""Describing an agent for a new run: its settings, the schemas of its tools, and what it recalls."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

from endstop import telemetry
from endstop.activities.job import Host, Job, Resources
from endstop.activities.lifecycle import stores
from endstop.activities.lifecycle.waiting import AwayError, can_wait, unavailable
from endstop.activities.offering import fault_subject, listing, protocol_text, run_context, terminal_schema
from endstop.activities.resources.faults import Fault
from endstop.activities.usercode.running import describe
from endstop.agent import checks, variants
from endstop.agent.config import AgentConfig
from endstop.agent.grading import ModelGrader
from endstop.agent.registry import Registry
from endstop.agent.subagent import AgentTool
from endstop.exceptions import ConfigError, RunNotFoundError
from endstop.models.prices import context_window, list_price
from endstop.models.routing import split
from endstop.models.searching import without_remote_effects
from endstop.records import inheriting
from endstop.records.budget import Budget
from endstop.records.data import clean, size
from endstop.records.findings import WEB_SEARCH
from endstop.records.limits import PAYLOAD_LIMIT
from endstop.records.models import Price, ToolSchema
from endstop.records.outcomes import Misconfigured, Prepared, Unavailable
from endstop.records.spec import EVERY_TOOL, FIND_TOOLS, RunInput, Settings, Spec, ToolSpec, Variant
from endstop.records.steps import Prepare, RunRef, home_key
from endstop.records.trail import strictest
from endstop.tools import finder
from endstop.tools.base import Notes, Tool, Toolset, UnusableError
from endstop.tools.secrets import without_keys

LISTING_ATTEMPTS = 3
DEFINE_IT = "Define that config at module level where the worker loads it."
REMOTE_EFFECTS_LEFT_OUT = (
    "This is a rehearsal, so it goes without the provider's tools in `extra` that may have effects."
)
OLLAMA_WINDOW = (
    "Ollama drops old messages in silence once its window is full, which is 4,096 tokens by default. "
    "Set OLLAMA_CONTEXT_LENGTH on its server, and the same context_window on the agent."
)


async def prepare(job: Job, step: Prepare) -> Prepared | Misconfigured | Unavailable:
    try:
        home = find(registry := job.resources.registry, home_key(step.run.key), step.request)
        warnings: tuple[str, ...] = ()
        if not registry.get(step.run.key):
            warnings = (f"The worker no longer has {step.run.agent!r} among the handoffs of {home.name!r}.",)
            if not step.known:
                raise ConfigError(*warnings)
            # The conversation had been handed to an agent that a deploy has removed, so its first agent takes over.
            step = step.model_copy(update={"run": step.run.model_copy(update={"key": home_key(step.run.key)})})
        kept = None
        # The worker looks a follow-up's restrictions up, so that they hold however it was started.
        if step.request.after and not step.run.edition:
            if not step.thorough:
                return Prepared(spec=None)
            kept = inheriting.restrictions(step.request, await job.host.final_request(step.request.after))
            step = step.model_copy(update={"request": inheriting.restricted(step.request, kept)})
        prepared = await _describe(job, step, registry.get(step.run.key) or home, home)
    except (ConfigError, RunNotFoundError) as error:
        if isinstance(error, AwayError) and can_wait(job, step):
            return unavailable(job, error, _budget(step.request, home))
        return Misconfigured(message=clean(str(error)))
    warnings += prepared.warnings
    if (spec := prepared.spec) and step.known and spec.digest == step.known:
        own = {"traceparent": spec.traceparent, "is_plain": spec.is_plain}
        prepared = prepared.model_copy(update={"spec": None, "is_as_known": True} | own)
    return prepared.model_copy(update={"warnings": warnings, "restrictions": kept})


def on_the_spot(resources: Resources, host: Host, step: Prepare) -> Prepared | None:
    """`prepare` for a workflow, which can't wait for it. None unless the agent can be described at once."""
    if (variant := step.request.variant) and not resources.has_loaded(variant.settings.model):
        return None  # The price catalogue may have yet to be imported.
    # Unless it is thorough it awaits nothing, so the coroutine ends in its first stretch.
    with closing(prepare(Job(resources, host), step.model_copy(update={"thorough": False}))) as work:
        try:
            work.send(None)
        except StopIteration as ended:
            return ended.value if isinstance(ended.value, Prepared) else None
        except Exception:  # It must not end the conversation. The activity will meet it too, and fail only the turn.
            return None
    return None


def _budget(request: RunInput, home: AgentConfig[Any]) -> Budget:
    settings = request.variant.settings if request.variant else home.derived.settings
    return (request.changes and request.changes.budget) or settings.budget


def find(registry: Registry, key: str, request: RunInput) -> AgentConfig[Any]:
    agent, name, variant = registry.get(key), request.agent, request.variant
    if not agent and name not in registry.names:
        served = ", ".join(registry.names) or "none"
        raise ConfigError(f"The worker has no agent named {name!r}. It serves: {served}.")
    if not agent:
        raise ConfigError(f"The worker has agent {name!r}, but not the code of this variant of it. {DEFINE_IT}")
    if variant:
        _check_variant(agent, variant)
    names = registry.tool_names(key)
    if names is not None and variant and variant.settings.web_search:
        names |= {WEB_SEARCH: WEB_SEARCH}
    # The allowlist of a sub-agent's root, or of the run before a follow-up, may name other agents' tools.
    is_own_list = request.kind != "sub_agent" and not request.inherits_tools
    listed = set(request.allowed_tools or ()) - {EVERY_TOOL, FIND_TOOLS}
    if is_own_list and names is not None and (unknown := listed - names.keys()):
        known = ", ".join(sorted(set(names.values())))
        raise ConfigError(f"allowed_tools names {min(unknown)!r}, but the tools are: {known}.")
    return agent


def _check_variant(agent: AgentConfig[Any], variant: Variant) -> None:
    tools = (*(tool.name for tool in agent.derived.tools), *agent.derived.renamed)
    has = {*variants.describe(agent).code, *agent.derived.former_changes, *(f"tool {name}" for name in tools)}
    lacks = [part for part in (*variant.code, *(f"tool {t}" for t in variant.tools)) if part not in has]
    if lacks := lacks or variants.unguarded(variant, agent):
        raise ConfigError(f"The worker's agent {agent.name!r} lacks {', '.join(lacks)}. {DEFINE_IT}")


async def _describe(job: Job, step: Prepare, agent: AgentConfig[Any], home: AgentConfig[Any]) -> Prepared:
    """`home` is the run's first agent. Its input schema and its budgets hold for the run, also after a handoff."""
    request, variant = step.request, step.request.variant
    settings = variant.settings if variant else home.derived.settings
    # The agents that it came through by handoffs, and those that it is a sub-agent of, still have their say.
    above = [each for key in step.run.ancestors if (each := job.resources.registry.get(key))]
    if agent is not home:
        given = request.changes.handed_to if request.changes else None
        if variant := given if given and given.key == agent.name else None:
            _check_variant(agent, variant)
        own = variant.settings if variant else agent.derived.settings
        modes = [each.after_untrusted for each in (agent, *above) if each is not home]
        strictest_mode = strictest(settings.after_untrusted, own.after_untrusted, *modes)
        kept = {"budget": settings.budget, "on_error": settings.on_error, "after_untrusted": strictest_mode}
        settings = own.model_copy(update=kept)
    changes = _changes(request, agent)
    settings = settings.model_copy(update=changes)
    if request.allowed_tools is not None and {WEB_SEARCH, EVERY_TOOL}.isdisjoint(request.allowed_tools):
        settings = settings.model_copy(update={"web_search": None})
    checks.web_search(agent.name, settings)
    wanted = {agent.derived.renamed.get(name, name) for name in variant.tools} if variant else None
    sources = [tool for tool in agent.derived.tools if wanted is None or tool.name in wanted]
    has_stores = agent.memory is not None or agent.feedback is not None
    is_slow = has_stores or settings.protocol == "custom" or any(isinstance(each, Toolset) for each in sources)
    # The agent's instructions function is called only if the caller hasn't given a text in its place.
    calls_instructions = callable(agent.instructions) and not (variant and not variant.has_instructions_function)
    calls_instructions &= "instructions" not in changes
    if (is_slow or calls_instructions) and not step.thorough:
        return Prepared(spec=None)
    if calls_instructions:
        settings = settings.model_copy(update={"instructions": await _instructions(job, agent, step.run)})

    tools, withheld, notes = await _tools(job, step, agent, sources, request.allowed_tools)
    terminals = tuple(terminal_schema(name, shape.schema) for name, shape in agent.derived.shapes.items())
    names = [each.name for each in (*tools, *terminals)] + ([WEB_SEARCH] if settings.web_search else [])
    for name, times in Counter(names).items():
        if times > 1:
            raise ConfigError(f"Agent {agent.name!r} ends up with {times} tools named {name!r}. Rename one.")
    if request.recalled is not None and agent.name == _first_agent(request):
        # The fork's untrusted mark comes with its trail.
        recall = stores.Recalled([request.recalled] if has_stores and request.recalled else [], (), ())
    else:
        recall = await stores.recall(job, agent, step.run, request.input)
    recalled, untrusted, warnings = recall
    advice = [each.instructions for each in notes if each.instructions]
    recalled_at = len("\n\n".join([*advice, ""])), len("\n\n".join([*advice, *recalled]))
    warnings += tuple(warning for each in notes for warning in each.warnings)
    protocol = await protocol_text(job, agent, settings, tools, terminals)
    grader_model = agent.grader.model if isinstance(agent.grader, ModelGrader) else ""
    if not settings.context_window and any(
        split(model)[0] == "ollama" for model in (settings.model, *settings.fallbacks)
    ):
        warnings += (OLLAMA_WINDOW,)
    if request.rehearses and (safe := without_remote_effects(settings.model_settings)) != settings.model_settings:
        settings = settings.model_copy(update={"model_settings": safe})
        warnings += (REMOTE_EFFECTS_LEFT_OUT,)
    is_plain = request.conversation and not (is_slow or calls_instructions or warnings)
    spec = Spec(
        key=step.run.key,
        settings=settings,
        appendix="\n\n".join([*advice, *recalled, *protocol]),
        protocol_length=sum(map(len, protocol)),
        recalled_at=recalled_at if recalled else (0, 0),
        tools=tools,
        withheld=withheld,
        terminals=terminals,
        windows=_windows(settings),
        has_policy=agent.policy is not None,
        is_under_policy=any(each.policy for each in (agent, *above)),
        has_input_schema=home.input_schema is not None,
        has_accept=agent.accept is not None,
        has_hooks=bool(agent.hooks) and not request.rehearses,
        has_stores=has_stores and not request.rehearses,
        grader="model" if isinstance(agent.grader, ModelGrader) else "function" if agent.grader else None,
        grader_model=grader_model,
        list_prices=_list_prices(settings, grader_model),
        tuning=job.resources.tuning_for(request.billed_labels, request.billed_fixed_labels),
        traceparent=telemetry.open_run(request.traceparent),
        is_plain=is_plain and telemetry.samples_by_default(),
    )
    if size(spec) > PAYLOAD_LIMIT:
        fix = (
            " Deferred tools count too. Keep fewer with only=, or share them among sub-agents." if spec.deferred else ""
        )
        raise ConfigError(f"The instructions and schemas of {agent.name!r} pass {PAYLOAD_LIMIT:,} bytes.{fix}")
    return Prepared(spec=spec, warnings=warnings, untrusted=untrusted)


def _changes(request: RunInput, agent: AgentConfig[Any]) -> dict[str, Any]:
    """A model or instructions that a retry or a fork sets are for the agent that it begins with."""
    changes = {name: value for name, value in dict(request.changes or {}).items() if value is not None}
    changes.pop("handed_to", None)
    return {name: value for name, value in changes.items() if name == "budget" or agent.name == _first_agent(request)}


def _first_agent(request: RunInput) -> str:
    """The agent that a run begins with. For a retry or a fork, that may be one which the original was handed to."""
    return request.resumes.path[-1] if request.resumes and request.resumes.path else request.agent


async def _instructions(job: Job, agent: AgentConfig[Any], run: RunRef) -> str:
    assert callable(agent.instructions)
    ctx = run_context(job, run.key, run)
    try:
        text = await job.call(partial(agent.instructions, ctx), "The instructions function")
    except Exception as error:
        message = f"The instructions function of agent {agent.name!r} failed. {describe(error)}"
        if isinstance(error, ConnectionError | TimeoutError):
            raise AwayError(message, has_answered=True) from error
        # It may have read a file or a variable that only this worker lacks.
        job.fault = Fault(f"the instructions function of {agent.name!r}", message)
        raise ConfigError(message) from error
    if not isinstance(text, str):
        raise ConfigError(
            f"The instructions function of agent {agent.name!r} gave {type(text).__name__}, not a string."
        )
    return clean(text)


async def _tools(
    job: Job, step: Prepare, agent: AgentConfig[Any], sources: Sequence[Tool | Toolset], allowed: Sequence[str] | None
) -> tuple[tuple[ToolSpec, ...], tuple[str, ...], list[Notes]]:
    offered: list[Tool] = []
    withheld: list[Tool] = []
    notes: list[Notes] = []
    deferred: dict[str, list[ToolSchema]] = {}
    for source in sources:
        before = len(offered)
        seen, tools = (None, [source]) if isinstance(source, Tool) else await _list(job, step, source)
        for tool in tools:
            if allowed is None or any(name in allowed for name in (*tool.names, source.name, EVERY_TOOL)):
                offered.append(tool)
                if tool.deferred and step.may_defer:
                    deferred.setdefault(source.name if seen else "", []).append(tool.schema)
            else:
                withheld.append(tool)
        if seen is not None:
            notes.append(seen.notes() if len(offered) > before else Notes(warnings=seen.notes().warnings))
    checks.aliases(agent.name, (*offered, *withheld), agent.derived.shapes)
    # `read_artifact` is offered from the start. Adding it later would void the prompt cache and signed thinking.
    if offered:
        offered.append(job.resources.read_artifact)
    specs = [_spec(tool, may_defer=step.may_defer) for tool in offered]
    if deferred:
        specs.append(_spec(finder.find_tools).model_copy(update={"description": finder.described(deferred)}))
    return tuple(specs), tuple(name for tool in withheld for name in tool.names), notes


async def _list(job: Job, step: Prepare, toolset: Toolset, attempt: int = 1) -> tuple[Toolset, Sequence[Tool]]:
    try:
        return await listing(job, toolset, run_context(job, step.run.key, step.run))
    except Exception as error:
        is_lasting = isinstance(error, ConfigError | UnusableError)
        if not (is_lasting or can_wait(job, step)) and attempt < LISTING_ATTEMPTS:
            await asyncio.sleep(attempt / 2)
            return await _list(job, step, toolset, attempt + 1)
        message = f"The tools of {toolset.name!r} can't be listed. {without_keys(describe(error))}"
        has_answered = toolset.name in job.resources.listed_toolsets
        # A toolset that this worker has listed before, and that is only away, is away for all the workers.
        job.fault = None if has_answered and not is_lasting else Fault(fault_subject(toolset), message)
        if is_lasting:
            raise ConfigError(message) from error
        raise AwayError(message, has_answered=has_answered) from error


def _spec(tool: Tool, *, may_defer: bool = False) -> ToolSpec:
    return ToolSpec(
        **dict(tool.schema),
        timeout=tool.timeout,
        idempotent=tool.idempotent,
        approval_timeout=tool.approval_timeout,
        polling=tool.polling,
        task_queue=tool.task_queue,
        gate="sometimes" if callable(tool.approval) else "always" if tool.approval else None,
        read_only=tool.read_only,
        parallel=tool.parallel,
        untrusted=tool.untrusted,
        aliases=tool.aliases,
        deferred=tool.deferred and may_defer,
        undoable=tool.undo is not None,
        verifies=tool.verify is not None,
        delegates=isinstance(tool, AgentTool),
    )


def _list_prices(settings: Settings, grader_model: str) -> dict[str, Price]:
    models = filter(None, (settings.model, *settings.fallbacks, settings.summary_model, grader_model))
    return {model: price for model in models if model not in settings.prices and (price := list_price(model))}


def _windows(settings: Settings) -> dict[str, int]:
    known = {name: context_window(name) for name in (*settings.fallbacks, settings.summary_model) if name}
    # The given window is the first model's. It caps a fallback's, and stands in for one that is unknown.
    if given := settings.context_window:
        known |= {name: min(known[name] or given, given) for name in settings.fallbacks}
    known[settings.model] = given or context_window(settings.model)
    return {name: window for name, window in known.items() if window}

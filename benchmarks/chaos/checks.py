"""The promises, each checked from outside: by the provider's log, the tools' log and the caller's notes."""

from collections import Counter
from collections.abc import Callable, Iterator

from benchmarks.chaos import losses, rate_limit, spending, wrong_key
from benchmarks.chaos.agents import SCOUT_BUDGET, Report
from benchmarks.chaos.evidence import Evidence
from benchmarks.chaos.model import LATER, conversation_of
from endstop.records.events import Asked, Decided
from tests.support.provider_rules import objection

IDEMPOTENT_ATTEMPTS = 3
# More than the model here ever writes in one turn.
REPLY_TOKENS = 200


def ended_typed(run: Evidence) -> Iterator[str]:
    caller, result = run.caller, run.caller.result
    if caller.fault:
        yield f"The client raised {caller.fault}"
    if not result:
        return
    if error := result.error:
        unasked = error.category == "cancelled" and all(each != "cancel" for _, each in caller.plan.controls)
        # The caller's own reading of the answer failed if the result names a terminal.
        if unasked or result.terminal or error.category in ("internal_error", "invalid_config", "terminated"):
            yield f"It ended with {error.category}: {error.message}"
        if result.parsed is not None:
            yield "It has both an answer and an error."
    elif not isinstance(result.parsed, Report):
        yield f"Its answer is {result.parsed!r}."
    elif result.parsed.ticket not in caller.seen.answers - caller.seen.spoiled.keys():
        yield f"Its answer, {result.parsed.ticket!r}, came in no whole and valid turn."


def did_not_hang(run: Evidence) -> Iterator[str]:
    if not run.caller.result and not run.caller.fault:
        yield f"It had not ended, after {len(run.requests)} requests."


def kept_budget(run: Evidence) -> Iterator[str]:
    plan, result = run.caller.plan, run.caller.result
    calls = Counter(ticket.rpartition("#")[0] for ticket in {start.ticket for start in run.starts})
    counted = Counter(map(conversation_of, run.requests))
    for each in run.caller.seen.exchanges:
        is_waited_out = plan.agent.budget.max_outage and each.conversation == plan.id and each.fault in LATER
        # A 429 is free while its worker knows of other calls that are served, which can't be told from outside.
        # So is a 401 while another worker has yet to try the call.
        counted[each.conversation] -= bool(is_waited_out or each.fault in ("429", "401"))
    for name, requests in counted.items():
        budget = plan.agent.budget if name == plan.id else SCOUT_BUDGET
        if requests > budget.max_llm_calls:
            yield f"{name} made {requests} requests, of {budget.max_llm_calls} allowed."
        if calls[name or ""] > budget.max_tool_calls:
            yield f"{name} ran {calls[name or '']} calls, of {budget.max_tool_calls} allowed."
    if not result:
        return
    if counted.total() > result.usage.llm_calls:
        yield f"It made {counted.total()} requests, and counted {result.usage.llm_calls}."
    if limit := plan.agent.budget.max_tokens:
        # Tokens are checked between steps: each conversation's last call may cross the line, and a wrap-up.
        largest = max((request.size // 4 for request in run.requests), default=0) + REPLY_TOKENS
        last_calls = len(run.caller.seen.requests) + (plan.agent.budget.on_max == "wrap_up")
        if result.usage.total_tokens > limit + last_calls * largest:
            yield f"It used {result.usage.total_tokens} tokens, of {limit} allowed."


def started_once(run: Evidence) -> Iterator[str]:
    for (tool, ticket), starts in Counter((start.tool, start.ticket) for start in run.starts).items():
        if starts > (IDEMPOTENT_ATTEMPTS if tool == "look_up" else 1):
            yield f"{tool} {ticket} started {starts} times."


def kept_steering(run: Evidence) -> Iterator[str]:
    if not (result := run.caller.result):
        return
    # A summary's request, which has no tools, doesn't put the message to the agent.
    read = [text for request in run.requests if request.tools for text in request.user_texts]
    for message in run.caller.steering:
        if message not in result.undelivered and not any(message in text for text in read):
            yield f"{message!r} was accepted, never sent, and isn't undelivered. Ending: {result.ending}."


def had_authority(run: Evidence) -> Iterator[str]:
    caller = run.caller
    for _, tool, ticket, _, time in run.starts:
        if tool == "purge":
            yield f"purge {ticket} ran, though the policy denies it."
        elif ticket in caller.denied:
            yield f"{tool} {ticket} ran, though it was denied."
        elif tool == "refund" and time <= caller.approved.get(ticket, time):
            yield f"refund {ticket} ran before any approval."
        elif fault := caller.seen.spoiled.get(ticket):
            yield f"{tool} {ticket} ran, though its turn was spoiled: {fault}."


def kept_decisions(run: Evidence) -> Iterator[str]:
    caller = run.caller
    for id in caller.stale:
        yield f"An approval was accepted under {id}, which named another asking."
    # What callers were told, and what the run and its sub-agents each recorded, must all be one decision.
    verdicts = {ticket: set(accepted) for ticket, accepted in caller.accepted.items()}
    for events in run.journals.values():
        asked = {event.pending.id: event.pending.arguments for event in events if isinstance(event, Asked)}
        for event in events:
            if isinstance(event, Decided) and event.decision != "withdrawn":
                ticket = asked[event.id].get("ticket") or asked[event.id]["question"]
                verdicts.setdefault(ticket, set()).add(event.decision)
    for ticket, decisions in verdicts.items():
        if len(decisions) > 1:
            yield f"{ticket} was both {' and '.join(sorted(decisions))}."


def spoke_validly(run: Evidence) -> Iterator[str]:
    # The model counts only the requests that the provider let through.
    if len(run.requests) > run.caller.seen.requests.total():
        yield from filter(None, map(objection, run.requests))


def found_its_code(run: Evidence) -> Iterator[str]:
    # Every deploy here ends with all the code in place, well within `wait_for_code`.
    for exchange in run.caller.seen.exchanges:
        if any("has been removed" in result for result in exchange.request.results):
            yield f"At {exchange.turn} the model was told that a tool has been removed."
            return


def outlasted_rate_limit(run: Evidence) -> Iterator[str]:
    return rate_limit.ended_none([run.caller.result], run.caller.plan.agent.budget)


CHECKS: dict[str, tuple[str, Callable[[Evidence], Iterator[str]]]] = {
    "typed": ("every run ended typed", ended_typed),
    "hung": ("none hung", did_not_hang),
    "budget": ("no budget of calls or tokens was exceeded", kept_budget),
    "once": ("no call of a non-idempotent tool started twice", started_once),
    "steering": ("no accepted steering message vanished", kept_steering),
    "authority": ("no denied, unapproved or half-sent call ran", had_authority),
    "decisions": ("no stale decision was taken, and of two that raced only one", kept_decisions),
    "conversation": ("every request was a valid conversation", spoke_validly),
    "results": ("no result of a living worker was lost", losses.kept_results),
    "repeats": ("no finished model call was made again", losses.called_once),
    "cost": ("cost was counted, and its budget held", spending.kept_cost),
    "time": ("the budgets of time held", spending.kept_time),
    "deploys": ("no tool was taken for removed in a deploy", found_its_code),
    "limit": (rate_limit.PROMISE, outlasted_rate_limit),
    "keys": (wrong_key.PROMISE, lambda run: wrong_key.ended_none([run.caller.result])),
}

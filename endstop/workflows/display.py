"""What the Temporal UI shows of a run. It renders Markdown, so text from models and tools is fenced."""

import re

from endstop.loop.state import State
from endstop.records.result import OpenWait, Pending, RunStatus
from endstop.workflows.wire import pack

MOST_SHOWN = 10


def literal(text: str, limit: int) -> str:
    """One line of `text` as a code span, inside which Markdown has no effect."""
    line = "".join(char if char.isprintable() else " " for char in text[: limit + 1].replace("`", "'"))
    line = line if len(line) <= limit else f"{line[:limit]}…"
    return f"`{line.strip() or ' '}`"


def label(kind: str, name: str) -> str:
    return f"{kind}: {re.sub(r'[^A-Za-z0-9_./:-]', '_', name)[:100]}"


def title(agent: str, task: str) -> str:
    return f"{agent}: {literal(task, 120).encode()[:130].decode(errors='ignore').removesuffix('`')}`"


def details(state: State, status: RunStatus) -> str:
    budget, usage = state.budget, state.spent.usage
    cost = "unknown" if usage.cost_usd is None else f"${usage.cost_usd:.4f}"
    lines = [
        f"**{(status.ending or status.state).replace('_', ' ').capitalize()}**, step {state.spent.llm_calls}",
        "",
        f"- Model calls: {state.spent.llm_calls} of {budget.max_llm_calls}, with {literal(state.model, 100)}",
        f"- Tool calls: {state.spent.tool_calls} of {budget.max_tool_calls}",
        f"- Tokens: {usage.total_tokens:,}" + (f" of {budget.max_tokens:,}" if budget.max_tokens else ""),
        f"- Cost: {cost}" + (f" of ${budget.max_cost_usd:g}" if budget.max_cost_usd else ""),
    ]
    lines += [f"- Running: {literal(s.call.name, 64)}" for s in state.slots if s.call.id in state.lanes]
    if status.waiting_for:
        until = f"until {status.retry_at:%H:%M:%S} UTC " if status.retry_at else ""
        lines.append(f"- Waits {until}for {literal(status.waiting_for, 300)}")
    lines += [_wait(wait) for wait in status.waits[:MOST_SHOWN]]
    if state.team.path:
        lines.append(f"- Handed to {literal(state.run.agent, 64)}")
    if state.chat.queue:
        lines.append(
            f"- Messages waiting: {len(state.chat.queue)}. The last: {literal(state.chat.queue[-1].input, 300)}"
        )
    lines += [f"- Not yet read by the model: {literal(text, 300)}" for text in state.people.inbox[-MOST_SHOWN:]]
    lines += [_awaited(item.pending) for item in state.people.asks[:MOST_SHOWN]]
    return "\n".join(lines)


def _wait(wait: OpenWait) -> str:
    until = f"until {wait.until:%Y-%m-%d %H:%M:%S} UTC"
    if wait.key is None:
        return f"- Sleeps {until}"
    return f'- Waits for {literal(wait.key, 200)} {until}. Signal `deliver` with `{{"key": "...", "payload": ...}}`'


def _awaited(pending: Pending) -> str:
    arguments = literal(pack(pending.arguments).payload.data.decode(), 300)
    how = (
        f'`answer` with `{{"id": "{pending.id}", "text": "..."}}`'
        if pending.kind == "question"
        else f'`approve` or `deny` with `"{pending.id}"`'
    )
    subject = f"{literal(pending.tool, 64)} " if pending.tool else ""
    return f"- Awaits {pending.kind}: {subject}{arguments}. Signal {how}"

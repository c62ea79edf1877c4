"""The ids of a batch and its runs: `batch-AGENT-NONCE` and `batch-AGENT-NONCE-ITEM`.

AGENT and ITEM are digests, so a changed agent or input can't be given an earlier result. NONCE is drawn once
for each results file, so two batches of the same inputs share no run.
"""

import json
import re
import secrets
from typing import Any

from endstop.agent.config import AgentConfig
from endstop.batch import parts
from endstop.batch.items import Item
from endstop.records.data import digest

PREFIX = "batch-"
BATCH_ID = re.compile(PREFIX + r"[0-9a-f]{8}-[0-9a-f]{12}")


def of_agent(agent: AgentConfig[Any] | str, task_queue: str | None) -> str:
    """What the id of a batch begins with. The queue counts, since unfinished runs wait on it."""
    if isinstance(agent, str):
        return PREFIX + digest([task_queue, agent])[:8]
    tools = [tool.name for tool in agent.tools]
    return PREFIX + digest([task_queue, agent.name, agent.model, agent.derived.settings.instructions, tools])[:8]


def new_batch(agent_id: str) -> str:
    return f"{agent_id}-{secrets.token_hex(6)}"


def of_run(batch: str, item: Item) -> str:
    """The first run of an item whose files are loaded."""
    return f"{batch}-{digest([item.id, parts.identity(item.input), json.dumps(item.context, sort_keys=True)])}"


def numbered(run_id: str, number: int) -> str:
    """An item has further runs only if its earlier ones failed for a cause that was not its own."""
    first = re.split(r"[./]", run_id)[0]  # A retry has its own ending, after a slash.
    return first if number == 1 else f"{first}.{number}"


def batch_of(run_id: str) -> str | None:
    return match[0] if (match := BATCH_ID.match(run_id)) else None

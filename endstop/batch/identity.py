"""What makes an agent or an item the same one again. That goes into their ids, whose forms are in `records/ids.py`.

So an agent or an input that has changed gets other ids, and can't be given an earlier result.
"""

import json
from typing import Any

from endstop.agent.config import AgentConfig
from endstop.batch import parts
from endstop.batch.items import Item
from endstop.records import ids


def of_agent(agent: AgentConfig[Any] | str, task_queue: str | None) -> str:
    """What the id of a batch begins with. The queue counts, since unfinished runs wait on it."""
    if isinstance(agent, str):
        return ids.batch_id_prefix([task_queue, agent])
    tools = [tool.name for tool in agent.tools]
    return ids.batch_id_prefix([task_queue, agent.name, agent.model, agent.derived.settings.instructions, tools])


def of_run(batch: str, item: Item) -> str:
    """The id of the first run of an item whose files are loaded."""
    return ids.row_id(batch, [item.id, parts.identity(item.input), json.dumps(item.context, sort_keys=True)])

"""How every id is built and parsed. Ids are stored, in histories and in results files, so no form here may change.

A run that comes from another adds a part to that run's id:

    desk-3f2a9c1b7d4e          a run whose caller gave no id
    order-1/call_3             the sub-agent that the third tool call of `order-1` started
    order-1/undo               its undo; in a conversation, `undo@57` is that of the turn after event 57
    order-1/undo-2             a second attempt, which goes on with what that undo left
    order-1/retry              its retry, whose own retry is `order-1/retry-2`
    order-1/fork-9c1b7d4e      a fork whose caller gave no id, also of a conversation's turn
    order-1/fork-9c1b7d4e2a765d41   an eval's rehearsal of it
    order-1~5d41402abc4b2a76   what a confined caller of the HTTP API calls `order-1`
    batch-AGENT-NONCE-ITEM     a row of a batch; if it has to be run again, `.2` is added

A caller may give its own run an id of any of these forms. So a form only says what a run may be, and whoever acts on
that must also check the run itself. The console builds the ids of forks too, in `console/remedies.js`. It knows
a retry or a fork by its id in `console/runs.js`, and a turn's retry in `console/story.js`.
"""

import re
from uuid import UUID

from endstop.exceptions import ConfigError
from endstop.records.data import digest

# In bytes, for an id that a caller chooses. The parts that Endstop adds may make an id longer.
LONGEST_ID = 200

_CALL = r"call_\d+"
_SUB_AGENT_OR_UNDO = rf"/(?:{_CALL}|undo(?:@\d+)?(?:-\d+)?)"
_RETRY_OR_FORK = r"/(?:retry(?:-\d+)?|fork-(?:[0-9a-f]{8}){1,2})"


def check_id(id: object) -> str:
    """Return `id` if a new run or schedule may have it, or raise a `ConfigError`."""
    if not isinstance(id, str) or not id.strip() or not id.isprintable() or len(id.encode()) > LONGEST_ID:
        raise ConfigError(f"An id is 1 to {LONGEST_ID} bytes of printable text, not {id!r:.80}.")
    return id


def check_existing_id(id: object) -> str:
    """Return `id` if some run could have it, or raise a `ConfigError`. It may be longer than `LONGEST_ID`."""
    if not isinstance(id, str) or not id or not id.isprintable():
        raise ConfigError(f"A run's id is printable text, not {id!r:.80}.")
    return id


def new_run_id(agent: str, random: UUID) -> str:
    """The caller draws the random part, because a workflow has to draw it in a way that replays."""
    return f"{agent}-{random.hex[:12]}"


def schedule_of(run_id: str) -> str | None:
    """If the id has the form that Temporal gives a schedule's runs, return that schedule's id."""
    return found[1] if (found := re.fullmatch(r"(.+)-\d{4}-\d\d-\d\dT[\d:.]+Z", run_id)) else None


# Runs that come from another run.


def sub_agent_id(run_id: str, call_id: str) -> str:
    return f"{run_id}/{call_id}"


def undo_id(run_id: str, after: int = 0, attempt: int = 1) -> str:
    """Each attempt to undo a run has one id, so that two callers who ask at once start only one.

    A conversation has them for each turn, which is named by the cursor that the turn's events come `after`.
    """
    return f"{run_id}/undo" + (f"@{after}" if after else "") + (f"-{attempt}" if attempt > 1 else "")


def undo_ids_through(id: str) -> list[str]:
    """Given the id of an attempt to undo, return those of all the attempts up to it, oldest first."""
    run_id, after, attempt = _undo_parts(id) or ("", 0, 0)
    return [undo_id(run_id, after, number) for number in range(1, attempt + 1)]


def next_undo_id(id: str) -> str | None:
    """If `id` has the form of an attempt to undo, return that of the attempt after it."""
    return undo_id(parts[0], parts[1], parts[2] + 1) if (parts := _undo_parts(id)) else None


def undone_or_retried_by(id: str) -> str | None:
    """If `id` has the form of an undo's or a retry's, return the id of the run that it would undo or retry."""
    if retry := re.fullmatch(r"(.+)/retry(?:-(\d+))?", id, re.DOTALL):
        number = int(retry[2] or 1) - 1
        return retry[1] + ("" if number < 1 else "/retry" if number == 1 else f"/retry-{number}")
    return parts[0] if (parts := _undo_parts(id)) else None


def _undo_parts(id: str) -> tuple[str, int, int] | None:
    found = re.fullmatch(r"(.+)/undo(?:@(\d+))?(?:-(\d+))?", id, re.DOTALL)
    return (found[1], int(found[2] or 0), int(found[3] or 1)) if found else None


def retry_id(run_id: str) -> str:
    """A run has one retry id, so that asking twice for its retry starts only one run."""
    if retried := re.fullmatch(r"(.*)/retry(?:-(\d+))?", run_id, re.DOTALL):
        return f"{retried[1]}/retry-{int(retried[2] or 1) + 1}"
    return f"{run_id}/retry"


def turn_retry_id(after: int, number: int = 1) -> str:
    """`retry@57` is the message that retries the turn after event 57. If it is withdrawn, `retry@57-2` is next."""
    return f"retry@{after}" + (f"-{number}" if number > 1 else "")


def retried_turn(message_id: str) -> int | None:
    """If this is the id of a turn's retry, return the cursor that names that turn. No caller may give such an id."""
    return int(found[1]) if (found := re.fullmatch(r"retry@([0-9]+)(?:-[0-9]+)?", message_id)) else None


def fork_id(run_id: str, random: UUID) -> str:
    return f"{run_id}/fork-{random.hex[:8]}"


def rehearsal_id(run_id: str, row_id: str) -> str:
    """The fork that a batch makes for a row. It is under the id of the run, where a deletion looks for copies."""
    return f"{run_id}/fork-{digest(row_id)}"


def prefix_below(run_id: str) -> str:
    """What the ids of this run's sub-agents, undos, retries and forks all begin with."""
    return f"{run_id}/"


def prefix_of_forks(run_id: str) -> str:
    return f"{run_id}/fork-"


def id_above(id: str) -> str | None:
    """If `id` has the form of a sub-agent's or an undo's, return the id of the run that it would belong to."""
    return found[1] if (found := re.fullmatch(f"(.+){_SUB_AGENT_OR_UNDO}", id)) else None


def is_sub_agent_of(id: str, run_id: str) -> bool:
    return bool(re.fullmatch(f"{re.escape(run_id)}/{_CALL}", id))


def is_part_of(id: str, run_id: str) -> bool:
    """Whether `id` is that of the run itself, or of one of its sub-agents or undos at any depth."""
    return bool(re.fullmatch(f"{re.escape(run_id)}(?:{_SUB_AGENT_OR_UNDO})*", id))


def is_copy_of(id: str, run_id: str) -> bool:
    """Whether `id` is that of a retry or a fork of the run, or of a retry or a fork of one of those."""
    return bool(re.fullmatch(f"{re.escape(run_id)}(?:{_RETRY_OR_FORK})+", id))


# Tool calls, the items that ask a person about them, and what a sub-agent awaits under one of them.


def numbered_call_id(number: int) -> str:
    return f"call_{number}"


def call_number(call_id: str) -> int:
    return int(call_id.removeprefix("call_"))


def text_answer_id(number: int) -> str:
    """What stands in for a call's id where an answer came as plain text, and so by no call."""
    return f"answer_{number}"


# What stands in for a call's id in an item that asks for more budget. A customer sees it, so it doesn't say why.
BUDGET_HOLD = "hold"


def is_about_budget(item_id: str) -> bool:
    """Whether the item asks for more of the run's own budget, or of a sub-agent's."""
    return call_of_item(item_id).rpartition(".")[2] == BUDGET_HOLD


def item_id(call_id: str, asking: object) -> str:
    """`call_3-9f2c1a7b` is one asking about `call_3`. Before version 3 of the loop, an item had its call's own id."""
    return f"{call_id}-{digest(asking)[:8]}"


def call_of_item(id: str) -> str:
    return id.partition("-")[0]


def names_one_asking(id: str) -> bool:
    return call_of_item(id) != id


def nested_id(call_id: str, inner: str) -> str:
    """How a parent names a sub-agent's item or wait: `call_2.call_1` is `call_1` of the sub-agent of `call_2`."""
    return f"{call_id}.{inner}"


def outer_call_id(id: str) -> str:
    """The run's own call that an item belongs to, whether or not the item is a sub-agent's."""
    return call_of_item(id).partition(".")[0]


def inner_id(id: str) -> str:
    """What the sub-agent itself calls the item that its parent calls `id`."""
    return id.partition(".")[2]


# The HTTP API gives each confined caller a space of ids of its own.

_MOST_ADDED_PARTS = 4


def confined_id(id: str, confinement: str) -> str:
    return f"{id}~{confinement}"


def confined_meanings(id: str, confinement: str) -> list[str]:
    """The stored ids that a confined caller may mean by `id`. Its `order-1/retry` may be `order-1~ENDING/retry`."""
    cuts = [at for at, char in enumerate(id) if char == "/"][-_MOST_ADDED_PARTS:]
    return [id, *(confined_id(id[:at], confinement) + id[at:] for at in reversed([*cuts, len(id)]))]


# Batches. `batch/identity.py` says what goes into the digests.

BATCH_PREFIX = "batch-"


def batch_id_prefix(agent: object) -> str:
    """`batch-AGENT`, which all the batches of one agent begin with."""
    return BATCH_PREFIX + digest(agent)[:8]


def new_batch_id(prefix: str, random: UUID) -> str:
    """The random part is drawn once for each results file, so that two batches of the same inputs share no run."""
    return f"{prefix}-{random.hex[:12]}"


def row_id(batch_id: str, item: object) -> str:
    """The id of an item's first run."""
    return f"{batch_id}-{digest(item)}"


def numbered_row_id(run_id: str, number: int) -> str:
    """Given the id of any run of an item, or of a retry of one, return the id of that item's run with this number."""
    first = re.split(r"[./]", run_id)[0]
    return first if number == 1 else f"{first}.{number}"


def batch_id_of(run_id: str) -> str | None:
    return found[0] if (found := re.match(BATCH_PREFIX + r"[0-9a-f]{8}-[0-9a-f]{12}", run_id)) else None


# A private task queue is served only by the command or the call that made it. Its name comes from what it serves,
# so the same command, run again, finds the same queue and takes up what was left there.

RUN_QUEUE = "endstop-run-"
CHAT_QUEUE = "endstop-chat-"
BATCH_QUEUE = f"endstop-{BATCH_PREFIX}"


def run_queue(runs: str | tuple[str, ...]) -> str:
    return RUN_QUEUE + digest(runs)


def chat_queue(conversation_id: str) -> str:
    return CHAT_QUEUE + digest(conversation_id)


def batch_queue(batch_id: str) -> str:
    return BATCH_QUEUE + batch_id.removeprefix(BATCH_PREFIX)


def is_private_queue(task_queue: str) -> bool:
    return task_queue.startswith((RUN_QUEUE, CHAT_QUEUE, BATCH_QUEUE))


def forget_id(task_queue: str, request: object) -> str:
    """The workflow that takes deleted runs out of memory. A deletion that is repeated finds the same one."""
    return f"endstop-forget-{digest((task_queue, request))}"

"""Ways to break a worker's bookkeeping, one for each check of the database."""

import json
from collections.abc import Callable
from typing import Any

import standardwebhooks
from temporalio.api.common.v1 import Payload, Payloads

from endstop.database import engines, tables
from endstop.runs.archiving import telling, writing
from endstop.runs.billing import rows
from endstop.runs.reading import snapshots
from endstop.workflows.wire import JSON


def install(sabotage_of: Callable[[str], str]) -> None:
    """`sabotage_of` is given a run's id."""
    write_rows, write, tell, seal = rows.write, writing.write, telling.write, snapshots.seal
    sign = standardwebhooks.Webhook.sign

    def misbill(connection: Any, lines: Any, erased: Any) -> None:
        changes = {"tokens": {"output_tokens": 51}, "bill": {"cost_usd": 1.0}}
        changed = [
            (line._replace(usage=line.usage and line.usage.model_copy(update=changes.get(name, {}))), key)
            for line, key in lines
            if (name := sabotage_of(line.payer.run_id)) != "ledger"
        ]
        write_rows(connection, changed, erased)

    def keep_quiet(connection: Any, updates: Any) -> None:
        tell(connection, [each for each in updates if sabotage_of(each.at.run_id) != "told"])

    def sign_another(signer: Any, id: str, time: Any, body: Any) -> str:
        run_id = json.loads(body)["run_id"]  # A quota's notification has none.
        return sign(signer, id + "?" * bool(run_id and sabotage_of(run_id) == "signed"), time, body)

    async def misstore(client: Any, run_id: str, data: bytes) -> bytes:
        if (name := sabotage_of(run_id)) == "sealed":
            return Payloads(payloads=[Payload(metadata={"encoding": JSON}, data=data)]).SerializeToString()
        return await seal(client, run_id, data.replace(b"Look into", b"Look over") if name == "archive" else data)

    def keep_a_copy(connection: Any, updates: Any) -> None:
        write(connection, updates)
        for update in updates:
            for through, sealed in update.stretches if sabotage_of(update.at.run_id) == "deleted" else ():
                copy = {"execution": f"{update.at.run_id}/copy", "through": through, "events": sealed}
                connection.execute(engines.insert(connection, tables.events).on_conflict_do_nothing(), copy)

    rows.write, writing.write, telling.write, snapshots.seal = misbill, keep_a_copy, keep_quiet, misstore
    standardwebhooks.Webhook.sign = sign_another

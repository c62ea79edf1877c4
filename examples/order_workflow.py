"""A team's own Temporal workflow, with the refund desk as a typed child run and every payload encrypted.

Run it with `PAYLOAD_KEY=$(openssl rand -hex 32) python order_workflow.py`.
"""

import asyncio
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import assert_never

from temporalio import activity, workflow
from temporalio.client import Client as TemporalClient
from temporalio.worker import Worker

# The sandbox would otherwise import these again for every workflow.
with workflow.unsafe.imports_passed_through():
    from endstop import Client, EndstopPlugin, run_as_child

    from encryption import encrypted
    from refund_desk import LARGE_REFUND_CENTS, Answer, Clarification, Escalation, RefundRequest, desk


@dataclass
class Claim:
    customer: str
    message: str


@dataclass
class Refund:
    order_id: str
    cents: int


@dataclass
class Outcome:
    reply: str
    refund: Refund | None = None
    needs_person: bool = False


@activity.defn
async def pay(refund: Refund) -> str:
    """Where the team would call its payment provider."""
    return f"${refund.cents / 100:.2f} for order {refund.order_id} is on its way back to you."


@workflow.defn
class OrderClaim:
    """The agent decides, and the workflow acts: no model ever holds the tool that pays."""

    @workflow.run
    async def run(self, claim: Claim) -> Outcome:
        id = f"{workflow.info().workflow_id}-desk"
        result = await run_as_child(desk, claim.message, id=id, context={"customer": claim.customer})
        match result.parsed:
            case RefundRequest(order_id=order_id, cents=cents) if cents <= LARGE_REFUND_CENTS:
                refund = Refund(order_id, cents)
                reply = await workflow.execute_activity(pay, refund, start_to_close_timeout=timedelta(seconds=30))
                return Outcome(reply, refund)
            case Answer(text=reply) | Clarification(question=reply):
                return Outcome(reply)
            case RefundRequest() | Escalation() | None:  # With None, `result.error` says why there is no answer.
                return Outcome("A colleague will get back to you.", needs_person=True)
            case _:
                assert_never(result.parsed)


def team_worker(client: TemporalClient, task_queue: str) -> Worker:
    """The team's worker as it was, and one plugin."""
    return Worker(
        client,
        task_queue=task_queue,
        workflows=[OrderClaim],
        activities=[pay],
        plugins=[EndstopPlugin([desk])],
    )


async def main() -> None:
    # A team with a Temporal client of its own uses that, and wraps it as `Client(theirs)` to read runs.
    client = await Client.connect(data_converter=encrypted())
    id = f"claim-{uuid.uuid4().hex[:8]}"
    claim = Claim(customer="c7", message="The milk jug from order 1043 arrived cracked.")
    # A queue of its own, so that no workflow sealed with another key is ever offered to this worker.
    async with team_worker(client.temporal, task_queue=id):
        print(await client.temporal.execute_workflow(OrderClaim.run, claim, id=id, task_queue=id))

    print("\nThe agent's transcript, read with the key and with no worker:")
    for message in await client.get(f"{id}-desk").transcript():
        print(f"  {message.role}: {message.text[:100]}")


if __name__ == "__main__":
    asyncio.run(main())

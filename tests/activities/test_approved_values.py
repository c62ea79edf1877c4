"""What is approved is what runs."""

import itertools
import uuid
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from endstop import AgentConfig, Allow, Ask, Rewrite, Worker, tool
from endstop.testing import ScriptedModel, call
from tests.support import provider as scripted
from tests.support.runs import item_id, results, seen, statuses

MODEL = "compat/local"
Cents = Annotated[int, AfterValidator(lambda euros: euros * 100)]


class Payee(BaseModel):
    name: Annotated[str, AfterValidator(str.strip)]
    account: SecretStr
    memo: str = Field("none", exclude=True)
    reference: uuid.UUID = Field(default_factory=uuid.uuid4)


GIVEN = {"to": {"name": " Shop ", "account": "DE89"}, "amount": 5}


@pytest.fixture
def ran():
    return []


@pytest.fixture
def pay(ran):
    def pay(payee: Annotated[Payee, Field(alias="to")], amount: Cents, urgent: bool = True) -> str:
        to = {"name": payee.name, "account": payee.account.get_secret_value(), "memo": payee.memo}
        ran.append({"to": to | {"reference": str(payee.reference)}, "amount": amount, "urgent": urgent})
        return "paid"

    return pay


async def test_the_approver_sees_the_values_that_run(results_of, pay, ran):
    shown = []
    await results_of([tool(approval=True)(pay)], call("pay", **GIVEN), decide=lambda item: not shown.append(item))
    assert [item.arguments for item in shown] == ran
    assert (ran[0]["amount"], ran[0]["urgent"], ran[0]["to"]["name"], ran[0]["to"]["account"]) == (
        500,
        True,
        "Shop",
        "DE89",
    )


async def test_an_edit_leaves_the_other_values_as_they_were_shown(run, provider, ran):
    @tool(approval=True)
    def pay(payee: Payee, note: str) -> None:
        ran.append((str(payee.reference), payee.account.get_secret_value(), note))

    provider.script(scripted.call("pay", payee=GIVEN["to"], note="old"), scripted.say("Done."))
    handle = await run(AgentConfig(name="a", model=MODEL, tools=[pay]))
    item = (await seen(handle, "asked")).pending
    await handle.approve(item.id, item.arguments | {"note": "new"})
    await handle.result()
    assert ran == [(item.arguments["payee"]["reference"], "DE89", "new")]


@pytest.mark.parametrize(("edit", "amount"), [({"urgent": False}, 500), ({"amount": 7}, 700)])
async def test_an_edit_that_validators_change_is_shown_again(run, provider, pay, ran, edit, amount):
    provider.script(scripted.call("pay", **GIVEN), scripted.say("Done."))
    handle = await run(AgentConfig(name="a", model=MODEL, tools=[tool(approval=True)(pay)]))
    first = (await seen(handle, "asked")).pending
    await handle.approve(first.id, first.arguments | edit)
    second = (await seen(handle, "asked", 2)).pending
    assert (ran, second.arguments["amount"]) == ([], amount)
    await handle.approve(second.id)
    await handle.result()
    assert ran == [second.arguments]
    assert (await results(handle))[0].content.startswith("A person changed the arguments")


async def test_values_that_a_deploy_changed_after_the_approval_are_shown_again(client, serve, provider, ran):
    def agent(factor):
        @tool(approval=True)
        def pay(amount: Annotated[int, AfterValidator(lambda value: value * factor)]) -> None:
            ran.append(amount)

        return AgentConfig(name="a", model=MODEL, tools=[pay])

    provider.script(scripted.call("pay", amount=5), scripted.say("Done."))
    async with Worker(client, [agent(1)]):
        handle = await client.start("a", "Go.")
        await seen(handle, "asked")
    await serve(agent(100))
    await handle.approve(await item_id(handle, "call_1"))
    again = (await seen(handle, "asked", 2)).pending
    assert (again.arguments, "aren't the values that were approved" in again.reason, ran) == ({"amount": 500}, True, [])
    await handle.approve(await item_id(handle, "call_1"))
    await handle.result()
    assert ran == [500]


async def test_a_value_that_never_validates_the_same_twice_is_not_put_to_anyone(results_of, ran):
    numbers = itertools.count()

    @tool(approval=True)
    def pay(amount: Annotated[int, AfterValidator(lambda _: next(numbers))]) -> None:
        ran.append(amount)

    [result] = await results_of([pay], call("pay", amount=1), decide=lambda item: ran.append("asked"))
    assert (result.status, "another value for amount each time" in result.content, ran) == ("denied", True, [])


async def test_a_rewrite_changes_only_what_the_policy_changed(run, provider, pay, ran):
    provider.script(scripted.call("pay", **GIVEN), scripted.say("Done."))
    agent = AgentConfig(
        name="a", model=MODEL, tools=[tool(pay)], policy=lambda call, _: Rewrite({**call.arguments, "urgent": False})
    )
    await (await run(agent)).result()
    assert [(each["amount"], each["to"]["account"], each["urgent"]) for each in ran] == [(500, "DE89", False)]


async def test_a_confirmed_answer_is_the_one_that_was_shown(run):
    class Refund(BaseModel):
        amount: Cents
        note: str

    model = ScriptedModel(call("submit_output", amount=5, note="old"))
    handle = await run(AgentConfig(name="a", model=model.name, output_schema=Refund, accept=lambda *_: Ask()))
    item = (await seen(handle, "asked")).pending
    await handle.approve(item.id, item.arguments | {"note": "new"})
    assert (item.arguments["amount"], dict((await handle.result()).parsed)) == (500, {"amount": 500, "note": "new"})


def desk(*, inside=False, policy=None, **options):
    @tool(**options)
    def pay() -> str:
        return "paid"

    agent = AgentConfig(name="desk", model=MODEL, tools=[pay], policy=policy)
    return AgentConfig(name="lead", model=MODEL, tools=[agent.as_tool()]) if inside else agent


def large():
    return True


@pytest.mark.parametrize(
    ("callers", "workers", "lacks"),
    [
        (desk(approval=True), desk(), "the approval of pay"),
        (desk(approval=True), desk(approval=large), "the approval of pay"),
        (desk(approval=large), desk(approval=lambda: False), "the approval of pay"),
        (desk(approval=True, inside=True), desk(inside=True), "the approval of desk/pay"),
        (desk(policy=lambda *_: Allow(), inside=True), desk(inside=True), "the policy of desk"),
    ],
)
async def test_a_run_is_refused_if_its_worker_lacks_a_guard_of_the_callers(client, serve, callers, workers, lacks):
    await serve(workers)
    result = await (await client.start(callers, "Go.")).result()
    assert (result.ending, f"lacks {lacks}." in result.error.message) == ("invalid_config", True)


@pytest.mark.parametrize("callers", [desk(), desk(approval=large)])
async def test_a_stricter_worker_holds(client, serve, provider, callers):
    provider.script(scripted.call("pay"))
    await serve(desk(approval=True))
    assert (await seen(await client.start(callers, "Go."), "asked")).pending.tool == "pay"


async def test_a_run_keeps_its_approvals_on_a_worker_of_another_deploy(client, serve, provider):
    provider.script(scripted.call("pay"), scripted.call("pay"), scripted.say("Done."))
    async with Worker(client, [desk(approval=True)]):
        handle = await client.start("desk", "Go.")
        await seen(handle, "asked")
    await serve(desk())
    await handle.deny(await item_id(handle, "call_1"))
    await handle.deny((await seen(handle, "asked", 2)).pending.id)
    await handle.result()
    assert await statuses(handle) == ["denied", "denied"]


async def test_a_secret_in_an_edit_is_not_masked(run, provider, ran):
    @tool(approval=True)
    def pay(account: SecretStr) -> None:
        ran.append(account.get_secret_value())

    provider.script(scripted.call("pay", account="old"), scripted.say("Done."))
    handle = await run(AgentConfig(name="a", model=MODEL, tools=[pay]))
    await handle.approve((await seen(handle, "asked")).pending.id, {"account": SecretStr("new")})
    await handle.result()
    assert ran == ["new"]

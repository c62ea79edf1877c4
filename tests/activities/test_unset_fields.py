"""A field that the model left out is still unset when the tool runs, so a partial update wipes nothing."""

from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field

from endstop import AgentConfig, Rewrite, tool
from endstop.testing import ScriptedModel, call, conversation_in_memory, run_in_memory
from endstop.tools.unset import edit_as_meant


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None
    tags: list[str] = Field(default_factory=list)
    roles: list[str] = Field(default_factory=lambda: ["guest"])


def given(patches):
    return [patch.model_dump(exclude_unset=True) for patch in patches]


def agent(ran, *more, **options):
    @tool(approval=True, undo=lambda patches: ran.append(given(patches)))
    def update(patches: list[Patch]) -> None:
        ran.append(given(patches))

    model = ScriptedModel(call("update", patches=[{"name": "Ann"}, {"name": "Bo", "email": None}]), *more)
    return AgentConfig(name="desk", model=model.name, tools=[update], **options)


def shouting(call, context):
    return Rewrite({"patches": [each.model_copy(update={"name": "X"}) for each in call.arguments["patches"]]})


@pytest.mark.parametrize(("policy", "names"), [(None, ["Ann", "Bo"]), (shouting, ["X", "X"])])
async def test_through_an_approval_a_rewrite_and_an_undo(policy, names):
    desk = agent(ran := [], *[""] * 9, policy=policy, on_error="undo")
    await run_in_memory(desk, "Go.", decide=lambda item: True)
    assert ran == [[{"name": names[0]}, {"name": names[1], "email": None}]] * 2


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda ann, bo: [ann | {"name": "Anne"}, bo], [{"name": "Anne"}, {"name": "Bo", "email": None}]),
        (lambda ann, bo: [bo, ann], [{"name": "Bo", "email": None}, {"name": "Ann"}]),
        (lambda ann, bo: [bo | {"roles": []}], [{"name": "Bo", "email": None, "roles": []}]),
        (lambda ann, bo: [Patch(tags=["new"])], [{"tags": ["new"]}]),
    ],
)
async def test_through_an_edit(edit, expected):
    async with conversation_in_memory(agent(ran := [], "Done.")) as chat:
        turn = await chat.send("Go.")
        item = await anext(event.pending async for event in turn.events() if event.type == "asked")
        await turn.approve(item.id, {"patches": edit(*item.arguments["patches"])})
        await turn.result()
    assert ran == [expected]


def test_a_computed_default_is_fixed_and_a_validator_runs_once():
    class Price(Patch):
        cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]
        day: date = Field(default_factory=date.today)

    @tool
    def update(price: Price) -> None: ...

    pinned = update.pin({"price": {"cents": 5}})
    assert pinned.stored == {"price": {"cents": 5, "day": pinned.shown["price"]["day"]}}


def test_an_edit_to_another_member_of_a_union_keeps_the_values_that_it_shows():
    class Post(BaseModel):
        by: Literal["post"]
        days: int = 5
        note: str | None = None

    class Courier(Post):
        by: Literal["courier"]
        days: int = 1

    @tool
    def ship(way: Post | Courier) -> None: ...

    edit = {"way": {"by": "courier", "days": 5, "note": None}}
    assert edit_as_meant(ship, edit, {"way": {"by": "post"}}) == {"way": {"by": "courier", "days": 5}}

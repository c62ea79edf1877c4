"""Text in `Annotated` reaches the model."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, NamedTuple, NotRequired

import pytest
from pydantic import BaseModel, Field, RootModel
from typing_extensions import Doc, TypeAliasType, TypedDict

from endstop import AgentConfig, ToolContext, tool
from endstop.testing import ScriptedModel, call, run_in_memory

Text = Annotated[str, "The text."]


class Model(BaseModel):
    """A model."""

    plain: Text = Field(alias="Plain")
    inner: "Model | None" = None


@dataclass
class Data:
    plain: Text


class Keys(TypedDict):
    plain: NotRequired[Text]


class Pair(NamedTuple):
    count: int
    plain: Text


class Root(RootModel[list[Text]]):
    pass


def descriptions(schema, path=""):
    found = {path: schema["description"]} if isinstance(schema, dict) and "description" in schema else {}
    if isinstance(schema, dict | list):
        for key, part in schema.items() if isinstance(schema, dict) else enumerate(schema):
            found |= descriptions(part, f"{path}/{key}")
    return found


@pytest.mark.parametrize(
    ("hint", "place"),
    [
        (Text, "properties/value"),
        (Text | None, "properties/value"),
        (Annotated[str, Doc("\n    The text.\n    ")], "properties/value"),
        (Annotated[Annotated[str, "A general one."], "The text.", Field(min_length=1)], "properties/value"),
        (Annotated[str, Field(description="The text."), "Another."], "properties/value"),
        (Annotated[Decimal, "The text."] | None, "properties/value"),
        (int | Text | None, "properties/value/anyOf/1"),
        (list[Text], "properties/value/items"),
        (list[Text] | None, "properties/value/anyOf/0/items"),
        (tuple[Text, ...], "properties/value/items"),
        (tuple[int, Text], "properties/value/prefixItems/1"),
        (dict[str, Text], "properties/value/additionalProperties"),
        (TypeAliasType("Name", Text), "properties/value"),
        (TypeAliasType("Names", list[Text]), "$defs/Names/items"),
        (list[Model], "$defs/Model/properties/Plain"),
        (Model | Data, "$defs/Data/properties/plain"),
        (Keys, "$defs/Keys/properties/plain"),
        (Pair, "$defs/Pair/prefixItems/1"),
        (Root, "$defs/Root/items"),
    ],
)
def test_the_text_describes_what_it_annotates(hint, place):
    @tool
    def find(value: hint) -> None: ...

    assert descriptions(find.schema.parameters)[f"/{place}"] == "The text."


def test_a_docstring_or_a_field_wins_and_the_rest_is_kept():
    @tool
    def find(
        noted: Text, own: Annotated[Text, Field(description="Its own.")], short: Annotated[Text, Field(max_length=3)]
    ) -> None:
        """Find.

        Args:
            noted: A note.
        """

    properties = find.schema.parameters["properties"]
    assert [each["description"] for each in properties.values()] == ["A note.", "Its own.", "The text."]
    assert properties["short"]["maxLength"] == 3


async def test_the_model_reads_the_texts_of_answers_and_of_a_sub_agents_input():
    model = ScriptedModel(call("submit_output", plain="a"))
    helper = AgentConfig(name="helper", model=model.name, input_schema=Annotated[Model, "A job."])
    agent = AgentConfig(name="a", model=model.name, tools=[helper.as_tool()], output_schema=Annotated[Data, "Done."])
    assert (await run_in_memory(agent, "Go.")).parsed == Data("a")
    offered = {each.name: each.parameters for each in model.requests[0].tools}
    assert descriptions(offered["submit_output"]) == {"": "Done.", "/properties/plain": "The text."}
    assert offered["helper"]["description"].startswith("A job.")
    assert offered["helper"]["properties"]["Plain"]["description"] == "The text."


@pytest.mark.parametrize("hint", [ToolContext[Data], "ToolContext[Missing]", TypeAliasType("Ctx", ToolContext[Data])])
def test_a_context_with_typed_deps_is_no_parameter_of_the_models(hint):
    @tool
    def read(ctx: hint) -> str:
        return ctx.deps.plain

    assert read.schema.parameters["properties"] == {}
    assert read.bind(ToolContext[Data](deps=Data("a")), {})() == "a"

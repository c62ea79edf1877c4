"""A function's signature and docstring reach the model whole."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import pytest
from pydantic import AfterValidator, AliasChoices, BaseModel, Field, validate_call

from endstop import AgentConfig, ConfigError, ToolContext, tool

if TYPE_CHECKING:
    from collections.abc import Sequence
    from sqlite3 import Connection

    import endstop

CTX = ToolContext(run_id="run")


def run(the_tool, **arguments):
    return the_tool.bind(CTX, the_tool.validate(arguments))()


def keys(the_tool):
    return list(the_tool.schema.parameters["properties"])


DOCSTRINGS = {
    "google": """Reserve stock.

Args:
    sku: The article,
        by its number.
    ctx: Not for the model.

Never call this twice.

Returns:
    The weight in grams.

Note:
    Only for the north depot.""",
    "numpy": """Reserve stock.

Never call this twice.

Parameters
----------
sku : str
    The article,
    by its number.

Returns
-------
int
    The weight in grams.

Notes
-----
Only for the north depot.""",
    "sphinx": """Reserve stock.

Never call this twice.

:param sku: The article,
    by its number.
:type sku: str
:returns: The weight in grams.

.. note:: Only for the north depot.""",
}


@pytest.mark.parametrize("style", DOCSTRINGS)
def test_a_docstring_is_kept_whole_and_said_once(style):
    def reserve(ctx: ToolContext, sku: str) -> int: ...

    reserve.__doc__ = DOCSTRINGS[style]
    schema = tool(reserve).schema
    assert schema.parameters["properties"]["sku"]["description"] == "The article,\nby its number."
    assert schema.description.startswith("Reserve stock.\n\n")
    for words in ("Never call this twice.", "The weight in grams.", "Only for the north depot."):
        assert words in schema.description
    for words in ("sku", "by its number", "Args", "Parameters", "Not for the model"):
        assert words not in schema.description


def test_a_note_on_something_that_is_no_parameter_stays_in_the_description():
    @tool
    def find(sku: str) -> None:
        """Find it.

        Args:
            sku: The article.
            depot: Always the north one.
        """

    assert find.schema.description == "Find it.\n\nArgs:\n    depot: Always the north one."


def test_an_alias_counts_wherever_it_is_given():
    @tool
    def move(
        from_: Annotated[str, Field(alias="from")],
        to: Annotated[str, Field(validation_alias=AliasChoices("into", "onto"))],
        in_: str = Field(alias="in"),
    ) -> str:
        return from_ + to + in_

    assert keys(move) == ["from", "into", "in"]
    assert run(move, **{"from": "a", "onto": "b", "in": "c"}) == "abc"


def test_two_parameters_with_one_alias_are_refused():
    def move(a: Annotated[str, Field(alias="b")], b: str) -> None: ...

    with pytest.raises(ConfigError, match="same alias"):
        tool(move)


def test_a_validator_sees_the_other_parameters_by_their_names():
    @tool
    def span(start: int, end: Annotated[int, AfterValidator(lambda end, info: end - info.data["start"])]) -> int:
        return end

    assert run(span, start=3, end=10) == 7


def test_a_default_is_the_functions_own_object():
    shared = []

    @tool
    def add(item: str, into: list[str] = shared) -> None:
        into.append(item)

    run(add, item="a")
    assert shared == ["a"]


def test_positional_parameters_and_awkward_names_are_filled():
    @tool
    def odd(ctx: ToolContext, first: int, /, json: int, _id: int, model_name: int, Config: int) -> tuple:
        return ctx.run_id, first, json, _id, model_name, Config

    assert run(odd, first=1, json=2, _id=3, model_name=4, Config=5) == ("run", 1, 2, 3, 4, 5)


@dataclass(frozen=True)
class Shelf:
    stock: int

    @tool(approval=lambda sku: sku == "gold")
    def count(self, sku: str) -> str:
        """Count."""
        return f"{self.stock} {sku}"

    @tool
    @staticmethod
    def twice(number: int) -> int:
        return 2 * number

    def __call__(self, sku: str) -> int:
        """Look at the shelf."""
        return self.stock


def test_a_method_is_a_tool_of_each_instance():
    one, other = Shelf(1), Shelf(2)
    assert (run(one.count, sku="a"), run(other.count, sku="b"), one.count("c")) == ("1 a", "2 b", "1 c")
    assert (keys(one.count), one.count is one.count, one.count.approval("gold")) == (["sku"], True, True)
    assert run(one.twice, number=4) == 8


def test_a_method_without_its_instance_is_refused():
    with pytest.raises(ConfigError, match=r"'count' is a method. Give agent 'a' that of an instance"):
        AgentConfig(name="a", model="compat/local", tools=[Shelf.count])


def test_objects_classes_and_wrapped_functions_are_tools():
    @functools.lru_cache
    @validate_call
    def cached(sku: str) -> str:
        """Cached."""
        return sku

    assert run(tool(name="shelf")(Shelf(3)), sku="a") == 3
    assert "Look at the shelf." in tool(name="shelf")(Shelf(3)).schema.description
    assert run(tool(Shelf), stock=5) == Shelf(5)
    assert (run(tool(cached), sku="a"), tool(cached).schema.description) == ("a", "Cached.")


def test_a_hint_that_no_model_fills_need_not_exist():
    def stock(db: Connection, ctx: endstop.ToolContext | None, sku: str, *, spare: Connection) -> Sequence[str]:
        return [db, ctx.run_id, sku, spare]

    made = tool(name="stock")(functools.partial(stock, "db", spare="spare"))
    assert (keys(made), run(made, sku="a")) == (["sku"], ["db", "run", "a", "spare"])


def test_a_hint_that_a_model_fills_has_to_exist():
    def stock(skus: Sequence[str]) -> None: ...

    with pytest.raises(ConfigError, match=r"'skus' of tool 'stock' is unknown.*not only for type checking"):
        tool(stock)


def test_a_hint_may_name_a_class_of_the_enclosing_function():
    class Order(BaseModel):
        id: int

    @tool
    def ship(order: Order) -> Order:
        return order

    assert run(ship, order={"id": 1}) == Order(id=1)


def test_a_class_method_is_made_a_tool_after_its_class():
    class Counter:
        @classmethod
        def twice(cls, number: int) -> int:
            return 2 * number

    assert run(tool(Counter.twice), number=4) == 8
    with pytest.raises(ConfigError, match=r"tool\(Class.twice\)"):
        tool(vars(Counter)["twice"])

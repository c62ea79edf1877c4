"""Which tools a query brings."""

import pytest

from benchmarks.tool_search.catalogue import servers
from endstop.records.spec import ToolSpec
from endstop.tools import finder


def spec(name, description="", parameters=None):
    return ToolSpec(name=name, description=description, parameters=parameters or {}, timeout=1, deferred=True)


REAL = [spec(**dict(tool.schema)) for server in servers(deferred=True) for tool in server.listed]


def found(tools, query):
    return [each.name for each in finder.hits(tools, query)]


@pytest.mark.parametrize("name", ["search", "web__search"])
def test_a_name_that_is_an_ordinary_word_brings_its_tool(name):
    rivals = [spec(f"search_{n}", "Search, search and search.") for n in range(8)]
    tools = [*rivals, spec(name, "Ask the web."), spec("list_orders")]
    assert found(tools, "search") == [name, "search_0", "search_1", "search_2", "search_3"]
    assert found(tools, "search, list_orders")[:2] == [name, "list_orders"]
    assert found(tools, "search my orders")[0] == "list_orders"


def test_every_real_tool_is_found_by_the_name_that_the_model_is_shown():
    assert all(each.name in found(REAL, each.name.partition("__")[2]) for each in REAL)
    assert found(REAL, "github__create_issue, maps_geocode") == ["github__create_issue", "maps__maps_geocode"]


@pytest.mark.parametrize(
    ("query", "name"),
    [("list PRs", "github__list_pull_requests"), ("new repo on gitlab", "gitlab__create_repository")],
)
def test_initials_and_short_forms_stand_for_their_words(query, name):
    assert found(REAL, query)[0] == name


@pytest.mark.parametrize("query", ['"', "a AND (b OR", "NEAR(x*", "text:\x00", "\uff02 \u2014 \U0001f642", "?"])
def test_a_query_is_only_words(query):
    tools = [spec("refund", "Pay money back.")]
    assert (found(tools, query), found(tools, f"{query} money")) == ([], ["refund"])


def test_what_does_not_fit_is_named_and_the_best_always_comes():
    text, names = finder.answer([spec("get_one", "x" * 500), spec("get_two")], "get_one get_two", 100)
    assert names == ("get_one",) and text.endswith("by name: get_two.")

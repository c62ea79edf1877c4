from pathlib import Path

import pytest

from endstop import ConfigError
from endstop.cli.loading import load_agent, load_agents

DESK = 'from endstop import AgentConfig\ndesk = AgentConfig(name="front", model="compat/a")\n'


def write(name, source):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(source)
    return name


def test_a_file_imports_its_neighbours_and_each_agent_is_loaded_once():
    first, second = write("team/desks.py", DESK), write("team/more.py", "from desks import desk")
    assert [agent.name for agent in load_agents([second, first])] == ["front"]


def test_a_file_in_a_package_is_the_same_module_as_its_dotted_name():
    write("shop/__init__.py", "")
    write("shop/desks.py", DESK)
    assert load_agent(write("shop/more.py", "from .desks import desk")) is load_agent("shop.desks")


@pytest.mark.parametrize("name", ["json.py", "my agents.v2.py", "./agents"])
def test_a_file_may_have_any_name(name):
    assert load_agent(write(name, DESK)).name == "front"


def test_one_agent_is_chosen_by_its_variable_or_its_name():
    file = write("desks.py", DESK + 'cheap = desk.with_(model="compat/b")')
    assert load_agent(f"{file}:cheap").model == "compat/b"
    assert load_agent(f"{file}:front").model == "compat/a"
    with pytest.raises(ConfigError, match=r"several agents.*desk, cheap"):
        load_agent(file)
    with pytest.raises(ConfigError, match="no agent 'back'"):
        load_agent(f"{file}:back")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef broken(:", r"desks.py, line 2: SyntaxError"),
        ("\n\nimport not_installed", r"desks.py, line 3: ModuleNotFoundError"),
        (DESK.replace("compat/a", "llama"), r"desks.py, line 2: ConfigError: The model 'llama'"),
        ("import json\njson.loads('')", r"desks.py, line 2: JSONDecodeError"),
        ("raise SystemExit", r"line 1: it exits"),
        ("x = 1", "desks.py has no agents"),
    ],
)
def test_a_broken_file_is_named_with_its_line(source, message):
    with pytest.raises(ConfigError, match=message):
        load_agents([write("desks.py", source)])


def test_a_missing_module_is_named():
    with pytest.raises(ConfigError, match=r"There is no module 'nowhere\.desks'"):
        load_agents(["nowhere.desks"])

"""The command line: commands, arguments, flags and exit statuses."""

from enum import IntEnum
from typing import Literal, get_args, get_origin

import typer

from tests.surface.package import find, is_ours


def describe():
    app = find(lambda value: isinstance(value, typer.Typer) and value.info.context_settings)
    yield from _command("$ endstop", typer.main.get_command(app))
    for status in find(_is_exit_status) or ():
        yield f"exit status {status.name.lower()}", {"value": status.value}


def _is_exit_status(value):
    return is_ours(value) and issubclass(value, IntEnum) and value.__module__.startswith("endstop.cli")


def _command(name, command):
    yield name, {}
    for flag in command.context_settings.get("help_option_names", ()):
        yield f"{name} {flag}", {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for position, argument in enumerate(arguments, 1):
        yield f"{name} <{position}>", _parameter(argument) | {"metavar": argument.metavar, "count": argument.nargs}
    for option in (each for each in command.params if each not in arguments):
        for flag in (*option.opts, *option.secondary_opts):
            yield f"{name} {flag}", _parameter(option)
    for child_name, child in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {child_name}", child)


def _parameter(parameter):
    annotation = parameter.type_descriptor.annotation
    facts = {"kind": "parsed" if parameter.type_descriptor.parameter_info.parser else annotation.__name__}
    facts |= {"required": True} if parameter.required else {"default": parameter.default}
    if get_origin(annotation) is Literal:
        facts["values"] = sorted(get_args(annotation))
    for bound in ("min", "max"):
        if (limit := getattr(parameter, bound)) is not None:
            facts[bound] = limit
    return facts

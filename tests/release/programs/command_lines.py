"""`list` prints command lines for every flag of the installed release, and `read` what each sets.

No command is run: a recorder stands in its place, and gets the checked settings.
"""

import dataclasses
import functools
import inspect
import json
import os
import sys
from typing import Literal, get_args, get_origin
from unittest.mock import patch

import typer

from octavo.cli import options

NUMBERS = {int: ["0", "1", "2", "-1", "+4", "1_024"], float: ["0", "0.5", "2", "1e3", ".5", "inf"]}
TEXTS = ["a", "", "two words", "k=v,w", "-dashed", "--dashed", "007", "true", "{}", "né"]
given = {}


def recorder(command):
    @functools.wraps(command)
    def record(**values):
        for name, value in values.items():
            given.update(
                dataclasses.asdict(value) if dataclasses.is_dataclass(value) else {name: value}
            )

    return record


def commands(group, words=()):
    for word, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*words, word))
        else:
            yield [*words, word], command


def build():
    with_settings = options.with_settings
    options.with_settings = lambda command: with_settings(recorder(command))
    from octavo.cli.main import build_app

    app = typer.main.get_command(build_app())
    for _, command in commands(app):
        if inspect.unwrap(command.callback).__module__ != options.__name__:
            command.callback = recorder(command.callback)
    return app


def values_of(parameter):
    kind = parameter.type_descriptor.annotation
    return get_args(kind) if get_origin(kind) is Literal else NUMBERS.get(kind, TEXTS)


def spellings(parameter):
    """Each as its words and its variables."""
    is_switch = getattr(parameter, "is_flag", False)
    values = ["1", "0", "true", "False", "on", "n"] if is_switch else values_of(parameter)
    yield from (([], {parameter.envvar: value}) for value in values if parameter.envvar)
    for flag in (*parameter.opts, *parameter.secondary_opts):
        if parameter.param_type_name == "argument":
            yield from ((["--", value], {}) for value in values)
        elif is_switch:
            yield [flag], {}
            yield [flag], {parameter.envvar: "0"} if parameter.envvar else {}
        else:
            yield from (([flag, value], {}) for value in values)
            yield from (([flag + "=" * (len(flag) > 2) + value], {}) for value in values)
            yield [flag, values[0], flag, values[2 % len(values)]], {}
            yield [flag, values[-1]], {parameter.envvar: values[0]} if parameter.envvar else {}


def lines(app):
    for name, command in commands(app):
        for parameter in command.params:
            rest = []
            for each in command.params:
                if each.required and each is not parameter:
                    rest += [each.opts[0]] * (each.param_type_name == "option") + ["given"]
            for words, variables in spellings(parameter):
                yield [*name, *rest, *words], variables
                if rest and words and words[0] != "--":
                    yield [*name, *words, *rest], variables


def read(app, words, variables):
    given.clear()
    with patch.dict(os.environ, variables):
        try:
            app.main(words, standalone_mode=False)
        except Exception as error:
            return str(error)
    return dict(given)


if __name__ == "__main__":
    app = build()
    if sys.argv[1] == "list":
        result = list(lines(app))
    else:
        result = [read(app, *line) for line in json.load(sys.stdin)]
    json.dump(result, sys.stdout, default=str)

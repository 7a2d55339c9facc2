"""Lets a command take whole groups of settings, and shows typer one option for each field."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Annotated, Any, Literal

import typer

from octavo_core.settings.flags import JsonObject, Settings, flag_name, variable_name


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Expand each parameter whose type is a group of settings into that group's flags."""
    own: list[inspect.Parameter] = []
    groups: dict[str, type[Settings]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        kind = parameter.annotation
        if isinstance(kind, type) and issubclass(kind, Settings):
            groups[name] = kind
        else:
            own.append(parameter)

    def run(**values: Any) -> None:
        for name, group in groups.items():
            given = {setting.name: values.pop(setting.name) for setting in fields(group)}
            values[name] = group(**{key: _freeze(value) for key, value in given.items()})
        command(**values)

    flags = [_parameter(group, setting) for group in groups.values() for setting in fields(group)]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in [*own, *flags]}
    return run


def _freeze(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _parameter(group: type[Settings], setting: Field[Any]) -> inspect.Parameter:
    name, kind, default = flag_name(setting.name), setting.type, setting.default
    if isinstance(default, tuple):
        kind, default = list[str], list(default)
    elif kind == JsonObject:
        kind = str | None
    elif choices := setting.metadata["choices"]:
        kind = Literal[choices]
    elif default is True:
        name += f"/--no-{name.removeprefix('--')}"
    option = typer.Option(
        name,
        help=setting.metadata["help"],
        metavar="NAME" if setting.metadata["choices"] else None,
        envvar=variable_name(setting.name),
        show_envvar=False,
        rich_help_panel=group.__name__.removesuffix("Settings"),
    )
    return inspect.Parameter(
        setting.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[kind, option],
    )


Model = Annotated[
    str, typer.Argument(envvar="OCTAVO_MODEL", help="A model on the Hugging Face hub, or a folder.")
]
ApiKey = Annotated[str | None, typer.Option(envvar="OCTAVO_API_KEY", help="The server's API key.")]

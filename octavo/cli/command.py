"""A typer command that also takes vLLM's command lines, YAML files and API key variable."""

import json
import logging
import os
from collections.abc import Iterator
from typing import Any

from typer.core import TyperCommand, TyperOption

from octavo.cli.command_line import CommandLine, Takes, UsageError
from octavo_core.errors import StartupError
from octavo_core.runtime import logs
from octavo_core.settings.flags import flag_name, variable_name
from octavo_core.settings.service import ServiceSettings
from octavo_core.settings.vllm.translate import translate

logger = logging.getLogger(__name__)

_EPILOG = (
    "--config FILE reads flags from YAML. vLLM's flags and spellings are taken too: one that has "
    "no effect here is logged, and one that asks for what Octavo lacks is refused."
)
_NOTES = "octavo.notes"
_KEY_VARIABLE = "VLLM_API_KEY"


class VllmCommand(TyperCommand):
    """Rewrites the arguments into the command's own flags, which typer then checks."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.epilog = _EPILOG

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--help" in args:
            return super().parse_args(ctx, ["--help"])
        own = {str(each.name): each for each in self.params}
        flags = {name: each for name, each in own.items() if isinstance(each, TyperOption)}
        takes = {name: _takes(each) for name, each in own.items()} | {"config": Takes.ONE}
        short = {opt: name for name, each in flags.items() for opt in each.opts if len(opt) == 2}
        try:
            given = CommandLine(takes, short, takes_model=own.keys() != flags.keys()).read(args)
        except UsageError as error:
            ctx.fail(str(error))
        # A client's --api-key takes one key, and a server's several.
        variable_notes = _read_variables(given, guards=takes.get("api_key") is Takes.MANY)
        options, notes = translate(given, own)
        ctx.meta[_NOTES] = notes + variable_notes
        if foreign := options.keys() - own.keys():
            ctx.fail(f"This command has no {flag_name(min(foreign))}.")
        words = [
            word for name in flags.keys() & options for word in _spell(flags[name], options[name])
        ]
        model = [str(options[name]) for name in options.keys() - flags.keys()]
        rest = super().parse_args(ctx, [*words, "--", *model])
        # typer is shown only some of the --no- forms, which would crowd its help.
        ctx.params |= {name: False for name in options if options[name] is False}
        return rest

    def invoke(self, ctx: Any) -> Any:
        if notes := ctx.meta[_NOTES]:
            style = ServiceSettings(
                log_level=ctx.params.get("log_level", "warning"),
                log_format=ctx.params.get("log_format", "text"),
            )
            logs.configure(str(self.name), style)
            for note in notes:
                logger.warning("%s", note)
        return super().invoke(ctx)


def _takes(parameter: Any) -> Takes:
    if parameter.multiple:
        return Takes.MANY
    return Takes.NOTHING if getattr(parameter, "is_flag", False) else Takes.ONE


def _spell(option: TyperOption, value: Any) -> Iterator[str]:
    if option.is_flag:
        yield from option.opts[:1] if value else ()
        return
    for each in value if option.multiple else [value]:
        yield option.opts[0]
        yield json.dumps(each, default=str) if isinstance(each, dict) else str(each)


def _read_variables(given: dict[str, Any], *, guards: bool) -> list[str]:
    """Take the key from VLLM_API_KEY if nothing else gives one, and name what else is set."""
    unused = {name for name, value in os.environ.items() if name.startswith("VLLM_") and value}
    other_key = "api_key" in given or os.environ.get(variable_name("api_key"), "").strip()
    if guards and _KEY_VARIABLE in unused and not other_key:
        unused.remove(_KEY_VARIABLE)
        given["api_key"] = os.environ[_KEY_VARIABLE].split()
        if len(given["api_key"]) != 1:
            raise StartupError(f"{_KEY_VARIABLE} must be one word.")
    return [f"These variables have no effect: {', '.join(sorted(unused))}."] if unused else []

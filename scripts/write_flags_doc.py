"""Rewrite the tables of docs/configuration.md from the definitions of the flags.

python scripts/write_flags_doc.py    # or `make docs`
"""

import inspect
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from octavo.cli import services
from octavo_core.settings.flags import Settings, flag_name
from octavo_core.settings.peers import KVPortSettings
from octavo_core.settings.service import DialSettings

PAGE = Path(__file__).resolve().parent.parent / "docs/configuration.md"
MARK = "<!-- `make docs` writes the rest of this page. -->\n"
COMMANDS = services.serve, services.router, services.scheduler, services.worker
# A group is otherwise headed by its class's name.
HEADINGS: dict[type[Settings], str] = {
    DialSettings: "Finding schedulers",
    KVPortSettings: "Serving KV to other workers",
}


def _row(setting: Field[Any]) -> str:
    default, meaning = setting.default, setting.metadata["help"]
    if get_origin(setting.type) is Literal:
        meaning += " One of " + ", ".join(f"`{each}`" for each in get_args(setting.type)) + "."
    if isinstance(default, bool):
        shown = "on" if default else "off"
    else:
        value = " ".join(default) if isinstance(default, tuple) else default
        shown = "" if value in (None, "") else f"`{value}`"
    return f"| `{flag_name(setting.name)}` | {shown} | {meaning} |\n"


def render() -> str:
    takers: dict[type[Settings], list[str]] = {}
    for command in COMMANDS:
        for parameter in inspect.signature(command).parameters.values():
            if parameter.name != "model":
                takers.setdefault(parameter.annotation, []).append(f"`{command.__name__}`")
    page = PAGE.read_text().partition(MARK)[0] + MARK
    for group, commands in takers.items():
        heading = HEADINGS.get(group, group.__name__.removesuffix("Settings"))
        page += f"\n## {heading}\n\nFor {', '.join(commands)}.\n\n"
        page += "| Flag | Default | Meaning |\n|---|---|---|\n" + "".join(map(_row, fields(group)))
    return page


if __name__ == "__main__":
    PAGE.write_text(render())

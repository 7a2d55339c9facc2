"""Record what users may rely on: the v1 protos, the flags, the HTTP routes and `octavo.__all__`.

The record has one fact a line. Whatever can be added without harm (a field, a flag, an optional
parameter) has a line of its own, and what cannot (a required parameter) is part of its owner's
line. So a change that could break users takes a line away, which a test forbids.

    python scripts/public_surface.py              record additions
    python scripts/public_surface.py --breaking   also drop lines that no longer hold
"""

import argparse
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Unpack, get_args, get_origin
from unittest.mock import Mock

import typer
from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from google.protobuf.descriptor import Descriptor, EnumDescriptor, FileDescriptor

import octavo
from octavo.cli.main import build_app as build_cli
from octavo_core.pb import inference_pb2
from octavo_core.settings.router import RouterSettings
from router.http.app import build_app as build_http

RECORD = Path(__file__).resolve().parent.parent / "tests/install/public_surface.txt"

_PAGE_PARTS = ("/dashboard/", "/docs/")  # only our own pages ask for these
_PROTOCOL = {"__init__", "__enter__", "__exit__", "__aenter__", "__aexit__"}
_SCALARS = (
    "double float int64 uint64 int32 fixed64 fixed32 bool string group message bytes uint32 enum "
    "sfixed32 sfixed64 sint32 sint64"
)


def surface() -> set[str]:
    parts = {
        "grpc": proto_facts(inference_pb2.DESCRIPTOR),
        "cli": command_facts("octavo", typer.main.get_command(build_cli())),
        "http": route_facts(build_http(Mock(), RouterSettings())),
        "python": chain(*(python_facts(name, getattr(octavo, name)) for name in octavo.__all__)),
    }
    return {f"{part} {fact}" for part, facts in parts.items() for fact in facts}


def recorded() -> set[str]:
    return set(RECORD.read_text().splitlines())


def proto_facts(file: FileDescriptor) -> Iterator[str]:
    for service in file.services_by_name.values():
        for method in service.methods:
            takes = "stream " * method.client_streaming + method.input_type.name
            gives = "stream " * method.server_streaming + method.output_type.name
            yield f"{method.full_name}({takes}) returns ({gives})"
    for message in file.message_types_by_name.values():
        yield from _message_facts(message)
    for enum in file.enum_types_by_name.values():
        yield from _enum_facts(enum)


def _message_facts(message: Descriptor) -> Iterator[str]:
    yield f"message {message.full_name}"
    for field in message.fields:
        named = field.message_type or field.enum_type
        kind = named.name if named else _SCALARS.split()[field.type - 1]
        rule = "repeated " if field.is_repeated else "optional " if field.has_presence else ""
        oneof = field.containing_oneof
        group = f" in {oneof.name}" if oneof and not oneof.name.startswith("_") else ""
        yield f"{field.full_name} = {field.number}: {rule}{kind}{group}"
    for nested in message.nested_types:
        yield from _message_facts(nested)
    for enum in message.enum_types:
        yield from _enum_facts(enum)


def _enum_facts(enum: EnumDescriptor) -> Iterator[str]:
    return (f"{enum.full_name}.{value.name} = {value.number}" for value in enum.values)


def command_facts(name: str, command: Any) -> Iterator[str]:
    yield f"{name} requires [{', '.join(each.name for each in command.params if each.required)}]"
    for position, parameter in enumerate(command.params):
        aliases = [*parameter.opts, *parameter.secondary_opts]
        if parameter.param_type_name == "argument":
            aliases = [f"<{position}: {parameter.name}>"]
        annotation = parameter.type_descriptor.annotation
        choices = get_args(annotation) if get_origin(annotation) is Literal else ()
        kind = "choice" if choices else _format(annotation)
        variable = f", or {parameter.envvar}" if parameter.envvar else ""
        for alias in aliases:
            yield f"{name} {alias}: {kind} = {parameter.default!r}{variable}"
        for choice in choices:
            yield f"{name} {aliases[0]} may be {choice}"
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from command_facts(f"{name} {word}", subcommand)


def route_facts(app: FastAPI) -> Iterator[str]:
    """Each route, and the fields of every body that the OpenAPI document describes."""
    for route in iter_route_contexts(app.routes):
        if not (route.path or "").startswith(_PAGE_PARTS):
            yield from (f"{method} {route.path}" for method in route.methods or ())
    for name, schema in app.openapi()["components"]["schemas"].items():
        yield from (f"body {name}.{field}" for field in schema.get("properties", ()))


def python_facts(name: str, thing: Any) -> Iterator[str]:
    if not inspect.isclass(thing):
        yield from _function_facts(name, thing) if callable(thing) else [name]
        return
    yield f"class {name}"
    for base in thing.__mro__[1:-1]:
        if not base.__name__.startswith("_"):
            yield f"{name} derives from {base.__name__}"
    for field in fields(thing) if is_dataclass(thing) else ():
        yield f"{name}.{field.name}: {_format(field.type)}"
    for attribute, member in inspect.getmembers(thing):
        if attribute in _PROTOCOL or not attribute.startswith("_"):
            if isinstance(member, property):
                yield f"{name}.{attribute}: property"
            elif inspect.isfunction(member) or inspect.ismethod(member):
                yield from _function_facts(f"{name}.{attribute}", member)


def _function_facts(name: str, function: Callable[..., Any]) -> Iterator[str]:
    signature = inspect.signature(function)
    required = []
    for position, parameter in enumerate(signature.parameters.values()):
        by_keyword = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
        if get_origin(parameter.annotation) is Unpack:  # **options, listed in a TypedDict
            for key, kind in get_args(parameter.annotation)[0].__annotations__.items():
                yield f"{name} takes by keyword {key}: {_format(kind)}"
        elif parameter.default is parameter.empty and not str(parameter).startswith("*"):
            required.append("by keyword " * by_keyword + _format(parameter))
        else:
            place = "by keyword" if by_keyword else f"at {position}"
            yield f"{name} takes {place} {_format(parameter)}"
    returns = signature.return_annotation
    yield (
        f"{name}({', '.join(required)})"
        + " async" * inspect.iscoroutinefunction(function)
        + ("" if returns is signature.empty else f" -> {_format(returns)}")
    )


def _format(annotated: Any) -> str:
    """Without the names of modules, which are private or differ between Pythons."""
    is_parameter = isinstance(annotated, inspect.Parameter)
    text = str(annotated) if is_parameter else inspect.formatannotation(annotated)
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Z])", "", text)


def main() -> None:
    parser = argparse.ArgumentParser(description="Record the public surface.")
    parser.add_argument("--breaking", action="store_true", help="drop lines that no longer hold")
    breaking = parser.parse_args().breaking
    before, now = recorded(), surface()
    if (lost := sorted(before - now)) and not breaking:
        sys.exit("\n".join(["These no longer hold; --breaking records that too:", *lost]))
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(now)))
    print(f"Added {len(now - before)} lines to {RECORD.name} and dropped {len(lost)}.")


if __name__ == "__main__":
    main()

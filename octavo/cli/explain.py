"""`octavo explain`: where one request's time went."""

import json
from typing import Annotated, Any

import typer

from octavo.cli.diagnostics import LOCAL_URL, fetch, printable
from octavo.cli.options import ApiKey
from octavo_core.api.limits import MAX_LABEL_CHARS
from octavo_core.errors import OctavoError, Unavailable


def explain(
    request_id: Annotated[str, typer.Argument(help="The reply's id, or its X-Request-Id.")],
    urls: Annotated[
        list[str] | None,
        typer.Argument(metavar="[URL]...", help="The HTTP address of each router to ask."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    api_key: ApiKey = None,
) -> None:
    """Tell where a request's time went and what held it back, even after it has ended."""
    if not 0 < len(request_id) <= MAX_LABEL_CHARS or not _is_unicode(request_id):
        raise OctavoError(f"A request's id is 1 to {MAX_LABEL_CHARS} characters of text.")
    found: list[dict[str, Any]] = []
    silent: list[Unavailable] = []
    for url in (urls := list(dict.fromkeys(urls or [LOCAL_URL]))):
        try:
            answer = json.loads(fetch(url, "/explain", {"request_id": request_id}, api_key))
        except Unavailable as error:
            silent.append(error)
            continue
        found += answer["requests"]
        for number in answer["silent_processes"]:
            typer.echo(f"Process {number} of {url} did not answer.", err=True)
    if len(silent) == len(urls):
        raise silent[0]
    for unreachable in silent:
        typer.echo(unreachable, err=True)
    if not found:
        raise OctavoError(
            f"No request {request_id!r} is on record for this key. Only the router that served "
            "a request has it, until it restarts or newer records take its place. If there are "
            "several routers, give the address of each: octavo explain REQUEST_ID URL URL..."
        )
    found.sort(key=lambda each: -each["record"]["arrived"])
    if as_json:
        typer.echo(json.dumps({"requests": found}, indent=2))
    else:
        typer.echo("\n\n".join("\n  ".join(map(printable, each["text"])) for each in found))


def _is_unicode(argument: str) -> bool:
    """Bytes that are not UTF-8 reach Python as surrogates."""
    return not any("\ud800" <= each <= "\udfff" for each in argument)

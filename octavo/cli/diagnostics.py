"""The commands that ask a running server what it is doing."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from octavo.cli.options import ApiKey
from octavo_core.errors import OctavoError, Unauthenticated, Unavailable
from octavo_core.settings.service import ROUTER_PORTS

Url = Annotated[str, typer.Argument(help="The router's HTTP address.")]
Seconds = Annotated[float, typer.Option(min=1, max=86_400, help="How far back to look.")]

LOCAL_URL = f"http://127.0.0.1:{ROUTER_PORTS.http}"
_PATIENCE = 30  # seconds; a router waits a third of this for its schedulers
_STYLES = {"outage": "bold red", "warning": "bold yellow", "notice": "bold", "tuning": "bold blue"}


def doctor(
    url: Url = LOCAL_URL,
    seconds: Seconds = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    api_key: ApiKey = None,
) -> None:
    """Name what is broken or slows a server down, with the evidence and the flag to try."""
    diagnosis = json.loads(fetch(url, "/doctor", {"seconds": seconds}, api_key))
    if as_json:
        typer.echo(json.dumps(diagnosis, indent=2))
        return
    console = Console(highlight=False)
    if diagnosis["healthy"]:
        console.print(Text.assemble(("Healthy. ", "green"), diagnosis.get("summary", "")))
    for number, finding in enumerate(diagnosis["findings"], 1):
        severity = finding.get("severity", "tuning")  # a router of 0.1.0 gives none
        console.print(Text(f"{number}. {severity.title()}: {finding['title']}", _STYLES[severity]))
        console.print(Padding(_explain(finding), (0, 0, 1, 3), expand=False))


def printable(line: str) -> str:
    """Clients, peers and disks have a say in these lines, and must not command the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)


def _explain(finding: dict[str, Any]) -> Text:
    text = Text(f"{printable(finding['evidence'])}\n{finding['advice']}")
    if finding["value"] is not None:
        text.append("\nTry: ").append(f"{finding['flag']} {finding['value']}", "bold cyan")
    elif finding["flag"]:
        text.append("\nCheck: ").append(finding["flag"], "bold cyan")
    if replicas := finding["replicas"]:
        more = f" and {len(replicas) - 4} more" * (len(replicas) > 4)
        text.append(f"\nSeen on {', '.join(replicas[:4])}{more}", "dim")
    return text


def trace(
    url: Url = LOCAL_URL,
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("octavo-trace.json"),
    seconds: Seconds = 60,
    api_key: ApiKey = None,
) -> None:
    """Save a server's recent steps as a timeline that Perfetto opens."""
    timeline = fetch(url, "/trace", {"seconds": seconds}, api_key)
    try:
        output.write_bytes(timeline)
    except OSError as error:
        raise OctavoError(f"Cannot write {output}: {error.strerror}.") from None
    typer.echo(f"Saved {output}. Open it in Perfetto (ui.perfetto.dev).")


def fetch(url: str, path: str, query: dict[str, Any], api_key: str | None) -> bytes:
    import httpx2

    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    key = (api_key or "").strip()
    if not key.isprintable():  # the library's own error would quote it
        raise Unauthenticated("The --api-key has a control character.")
    headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
    try:
        reply = httpx2.get(base + path, params=query, headers=headers, timeout=_PATIENCE)
    except httpx2.ReadTimeout:
        silence = f"took the connection but has not answered in {_PATIENCE} s"
        raise Unavailable(f"{base} {silence}; its router is stopped or hung.") from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise Unavailable(f"No router's HTTP port answers at {base} ({error}).") from None
    if reply.status_code == 401:
        raise Unauthenticated(f"{base} needs a valid --api-key.")
    if reply.status_code == 403:
        raise Unauthenticated(f"{base}{path} needs an --api-key with the admin right.")
    if reply.status_code != 200:
        raise Unavailable(f"{base}{path} answered {reply.status_code}; is that an Octavo router?")
    return reply.content

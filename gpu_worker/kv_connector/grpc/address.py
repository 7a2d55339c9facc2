"""Whether a rank may serve its peers, and the address at which they will find it."""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, filterfalse

import psutil

from octavo_core.errors import StartupError
from octavo_core.runtime import rpc
from octavo_core.settings.parallel import WILDCARDS
from octavo_core.settings.peers import PeerSettings


def check_safe(settings: PeerSettings) -> None:
    """Raises if serving would give KV to strangers, or send it in the clear despite TLS flags."""
    service = settings.service
    tls = service.internal_tls_cert, service.internal_tls_key, service.internal_tls_ca
    if any(tls) and not all(tls):
        raise StartupError(
            "To serve KV over TLS, a worker needs --internal-tls-cert, --internal-tls-key and "
            "--internal-tls-ca."
        )
    if settings.port.kv_serve == "auto" and is_open(settings):
        raise StartupError(
            f"Anyone could read KV at --host {service.host}; give every service the same "
            f"--internal-token, or allow that with --kv-serve on."
        )


def is_open(settings: PeerSettings) -> bool:
    return not settings.service.internal_token and not _is_loopback(settings.service.host)


def needs_proxy(settings: PeerSettings) -> bool:
    """Whether it gives out an address at which it cannot be listening."""
    advertised = settings.port.kv_advertise_host
    return bool(advertised and not _is_loopback(advertised) and _is_loopback(settings.service.host))


def advertised_host(settings: PeerSettings) -> str:
    """Raises if it would be of no use to the fleet."""
    host = settings.service.host
    if settings.port.kv_advertise_host:
        return settings.port.kv_advertise_host
    if host in WILDCARDS:
        # A headless Service has no record until its first scheduler is ready.
        owns = [own for own, _ in _routes(settings.toward)]
        # A scheduler on this machine may have workers on others, to whom loopback is of no use.
        found = chain(filterfalse(_is_loopback, owns), _interfaces(), owns)
        if (best := next(found, None)) is None:
            raise StartupError("Found no address of this machine; give --kv-advertise-host.")
        return best
    if _is_loopback(host) and settings.toward and settings.port.kv_serve == "auto":
        # A worker on another machine would dial a port of its own.
        routes = _routes(settings.toward)
        if not any(own == far or _is_loopback(far) for own, far in routes):
            raise StartupError(
                f"The fleet is on other machines, which cannot reach --host {host}; widen that, "
                f"or pass --kv-serve on if all workers are on this one."
            )
    return host


def _routes(addresses: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """This machine's end of the route to each address, and the far end. IPv4 comes first."""
    for address in addresses:
        host, port = rpc.split_address(address)
        try:
            infos = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
        except (OSError, UnicodeError):
            continue
        for family, kind, _, _, far in sorted(infos, key=lambda info: info[0] != socket.AF_INET):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(far)  # for UDP this only looks up a route, and sends nothing
                yield probe.getsockname()[0], str(far[0])


def _interfaces() -> list[str]:
    """This machine's addresses that others may be able to reach. IPv4 comes first."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = [
        ipaddress.ip_address(entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    usable = [each for each in found if not (each.is_loopback or each.is_link_local)]
    return [str(each) for each in sorted(usable, key=lambda each: each.version)]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

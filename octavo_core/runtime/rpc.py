"""gRPC as every service uses it: options that hold under load, TLS, and finding schedulers."""

import asyncio
import hmac
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import grpc

from octavo_core.errors import StartupError
from octavo_core.protocol.images import PREPARE_SECONDS
from octavo_core.protocol.version import PROTOCOL_VERSION, describe_mismatch
from octavo_core.runtime.probes import listen_socket
from octavo_core.settings.service import ServiceSettings

TOKEN_HEADER = "x-octavo-token"
MAX_MESSAGE_BYTES = 256 << 20

_SIZES = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]
SERVER_OPTIONS = [
    *_SIZES,
    ("grpc.so_reuseport", 0),  # or two servers share a port without a word
    # Past these, gRPC cancels calls with no reason given. Our own admission sheds load instead.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ("grpc.server_max_unrequested_time_in_server", 3600),  # seconds; 30 by default
    # Let peers ping a quiet connection.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_permit_without_calls", 1),
]
CHANNEL_OPTIONS = [
    *_SIZES,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),  # by default it grows to two minutes
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel inherits no back-off
]


def new_server(options: Sequence[tuple[str, int]] = ()) -> grpc.aio.Server:
    merged = dict(SERVER_OPTIONS) | dict(options)
    return grpc.aio.server(options=list(merged.items()))


def listen(
    server: grpc.Server | grpc.aio.Server,
    host: str,
    port: int,
    cert: str | None = None,
    key: str | None = None,
    shared: bool = False,
    flag: str = "--grpc-port",
    renews: bool = False,
) -> int:
    """Bind the server, with TLS if given a certificate and its key. Returns the port.

    `shared` says that other processes are meant to listen there too. If it `renews`, each new
    connection gets the certificate that is then in the files.
    """
    if (cert is None) != (key is None):
        raise StartupError("TLS needs both a certificate and its private key.")
    if not shared:
        listen_socket(host, port, flag).close()  # gRPC would not say why a bind failed
    address = join_address(host, port)
    try:
        if cert is None or key is None:
            return server.add_insecure_port(address)
        if renews:
            credentials = _renewing_credentials(cert, key)
        else:
            credentials = grpc.ssl_server_credentials([(read_pem(key), read_pem(cert))])
        return server.add_secure_port(address, credentials)
    except RuntimeError:
        reason = f"check that {cert} and {key} are a PEM pair" if cert else "the port is in use"
        raise StartupError(f"Cannot serve gRPC on {address}: {reason}.") from None


def _renewing_credentials(cert: str, key: str) -> grpc.ServerCredentials:
    """While the files are missing or no pair, as amid a renewal, gRPC keeps the last good one."""
    pair = read_pem(key), read_pem(cert)

    def if_changed() -> grpc.ServerCertificateConfiguration | None:
        nonlocal pair
        earlier = pair
        with suppress(StartupError):
            pair = read_pem(key), read_pem(cert)
        return None if pair == earlier else grpc.ssl_server_certificate_configuration([pair])

    first = grpc.ssl_server_certificate_configuration([pair])
    # The stubs leave out None, which gRPC takes for "no change".
    return grpc.dynamic_ssl_server_credentials(first, if_changed)  # type: ignore[arg-type]


def read_pem(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise StartupError(f"{address!r} is not an address of the form HOST:PORT.")
    return host.strip("[]"), int(port)


def check_dialling(addresses: Iterable[str], settings: ServiceSettings) -> None:
    """Raise `StartupError` for what would make every dial fail."""
    for address in addresses:
        split_address(address)
    if settings.internal_tls_ca:
        read_pem(settings.internal_tls_ca)


async def resolve(addresses: Iterable[str]) -> set[str]:
    """Every IP:PORT behind the names now. gRPC itself looks again only when a connection drops."""
    found: set[str] = set()
    for address in addresses:
        host, port = split_address(address)
        try:
            infos = await asyncio.get_running_loop().getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )
        except (OSError, UnicodeError):
            continue  # a headless Service has no record until its first pod is ready
        # A host with addresses of both families is still one scheduler.
        infos = [info for info in infos if info[0] == socket.AF_INET] or infos
        found.update(join_address(str(info[4][0]), port) for info in infos)
    return found


def keepalive_options(settings: ServiceSettings) -> list[tuple[str, int]]:
    """Pings that notice a peer which is frozen or cut off while its connection stays open."""
    timeout_ms = int(settings.heartbeat_timeout * 1000)
    return [
        ("grpc.keepalive_time_ms", 1000),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def dial_options(settings: ServiceSettings) -> list[tuple[str, int | str]]:
    options: list[tuple[str, int | str]] = [*CHANNEL_OPTIONS, ("grpc.enable_http_proxy", 0)]
    if settings.internal_tls_ca is not None:
        # Peers are dialled by IP address, which no certificate can know beforehand.
        options.append(("grpc.ssl_target_name_override", settings.internal_tls_name))
    return options


def dial_for_images(address: str, settings: ServiceSettings) -> grpc.aio.Channel:
    """A connection of their own, so that no plan, token or heartbeat waits behind a large file."""
    patience = max(settings.heartbeat_timeout, PREPARE_SECONDS)  # its own pings do
    return dial_scheduler(address, replace(settings, heartbeat_timeout=patience))


def dial_scheduler(address: str, settings: ServiceSettings) -> grpc.aio.Channel:
    options = [*dial_options(settings), *keepalive_options(settings)]
    if settings.internal_tls_ca is None:
        return grpc.aio.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(read_pem(settings.internal_tls_ca))
    return grpc.aio.secure_channel(address, credentials, options)


def dial_blocking(
    address: str, settings: ServiceSettings, more: Sequence[tuple[str, int]] = ()
) -> grpc.Channel:
    """A channel for threads, to a server that has the internal certificate if TLS is on."""
    options = list((dict(dial_options(settings)) | dict(more)).items())
    if settings.internal_tls_ca is None:
        return grpc.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(read_pem(settings.internal_tls_ca))
    return grpc.secure_channel(address, credentials, options)


def version_mismatch(error: grpc.aio.AioRpcError) -> str | None:
    """If a call to a scheduler failed for its protocol version, the reason, with both versions."""
    if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
        return error.details()
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:  # from protocol 2 on, a scheduler explains
        reason = describe_mismatch(scheduler=1, caller=PROTOCOL_VERSION)
        return f"{reason} (or --scheduler-address names a gRPC server that is no scheduler)"
    return None


def token_metadata(settings: ServiceSettings) -> tuple[tuple[str, str], ...]:
    # In hex, since metadata takes only printable ASCII.
    token = settings.internal_token
    return ((TOKEN_HEADER, token.encode().hex()),) if token else ()


def shows_token(metadata: Any, settings: ServiceSettings) -> bool:
    """Whether a call with this metadata may go on. With no token, any may."""
    shown = str(dict(metadata or ()).get(TOKEN_HEADER, "")).encode()
    return all(hmac.compare_digest(shown, token.encode()) for _, token in token_metadata(settings))

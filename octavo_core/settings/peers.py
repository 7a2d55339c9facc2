"""How a worker's ranks offer their KV to other workers, and reach theirs."""

from dataclasses import dataclass, field
from typing import Literal

from octavo_core.errors import StartupError
from octavo_core.settings.flags import Settings, flag
from octavo_core.settings.parallel import HOST, WILDCARDS
from octavo_core.settings.service import ServiceSettings


@dataclass(frozen=True, kw_only=True)
class KVPortSettings(Settings):
    """For workers."""

    kv_serve: Literal["auto", "on", "off"] = flag(
        "auto",
        "Let other workers pull KV from this one. auto does so unless --host is open to the "
        "network and there is no --internal-token.",
    )
    kv_port: int = flag(
        0,
        "Port at which this machine's first rank serves KV; its other ranks take the next ones. "
        "With 0, the system picks them.",
        least=0,
        most=65535,
    )
    kv_advertise_host: str | None = flag(
        None,
        "Address at which other workers reach the KV ports. By default it is --host or, if that is "
        "a wildcard, this machine's address towards the scheduler.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        host = self.kv_advertise_host
        if host is not None and (not HOST.fullmatch(host) or host in WILDCARDS):
            raise StartupError(
                f"--kv-advertise-host must be one name or IP address, with no port, not {host!r}."
            )


@dataclass(frozen=True, kw_only=True)
class PeerSettings:
    """All that a rank's transport is told. It can be pickled."""

    service: ServiceSettings = field(default_factory=ServiceSettings)
    port: KVPortSettings = field(default_factory=KVPortSettings)
    toward: tuple[str, ...] = ()  # HOST:PORT of the schedulers, or of node 0: where the fleet is
    silence_seconds: float = 2.0  # after which a peer counts as frozen

"""Flags of the router."""

from dataclasses import dataclass
from typing import Literal

from octavo_core.settings.flags import Settings, flag


@dataclass(frozen=True, kw_only=True)
class RouterSettings(Settings):
    routing_policy: Literal["prefix", "hash-only", "least-loaded", "round-robin"] = flag(
        "prefix", "How to choose a replica."
    )
    replica_timeout: float = flag(
        60.0, "Seconds that a request waits for a replica when it has none.", least=0
    )
    api_key: tuple[str, ...] = flag(
        (), "Key that clients must show. Repeat for several; each has its own cache.", secret=True
    )
    ssl_certfile: str | None = flag(None, "Certificate (PEM) of the public gRPC and HTTP ports.")
    ssl_keyfile: str | None = flag(None, "Private key (PEM) for --ssl-certfile.")

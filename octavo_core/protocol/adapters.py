"""LoRA adapters, as the services speak of them.

Clients know an adapter by its name. Between services it is its digest, which covers its weights and
settings, so a request keeps its weights whatever becomes of the name. Only workers read the files.

What a name means is a versioned record, and an unload is a record too. Every replica keeps its
latest for each name, and routers pass the newest that they have seen to the replicas that lag.
"""

import hashlib
from dataclasses import dataclass
from enum import StrEnum

MAX_UNLOADED = 4096  # records of unloads that a service keeps; the oldest go first


@dataclass(frozen=True, slots=True, kw_only=True)
class AdapterSpec:
    """What a name means, as of one version."""

    name: str
    path: str = ""  # a folder, or a hub repository with its commit
    digest: str = ""  # in hex; empty if the name has been unloaded
    version: int = 0  # 0 is from --lora-modules
    rank: int = 0
    error: str = ""  # from a replica: why it cannot serve this version. It then serves no other

    @property
    def is_served(self) -> bool:
        return bool(self.digest) and not self.error

    def supersedes(self, other: "AdapterSpec") -> bool:
        """The digest breaks ties, so that all services settle on one record in any order."""
        return (self.version, self.digest) > (other.version, other.digest)


def forget_oldest_unloads(records: dict[str, AdapterSpec]) -> None:
    """Leave `MAX_UNLOADED` of them in these records, which are by name."""
    if len(records) > MAX_UNLOADED:
        unloads = sorted((each.version, each.name) for each in records.values() if not each.digest)
        for _, name in unloads[:-MAX_UNLOADED]:
            del records[name]


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplicaAdapters:
    """All that one replica knows of adapters. Each report replaces the one before."""

    replica_id: str = ""
    specs: tuple[AdapterSpec, ...] = ()  # one for each name
    # What a request may name: the digests of those served, and some that have lost their names.
    held: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True, kw_only=True)
class AdapterRead:
    """Asks a replica to read an adapter and hold it for a while. No name changes its meaning."""

    replica_id: str
    name: str  # that it will get
    path: str


@dataclass(frozen=True, slots=True, kw_only=True)
class AdapterChange:
    """Gives a replica records. It takes those that supersede its own, and retries its errors.

    An adapter that it does not hold is read from the record's path, and must have the digest.
    """

    replica_id: str
    specs: tuple[AdapterSpec, ...]


class AdapterFault(StrEnum):
    NOT_ALLOWED = "not_allowed"  # LoRA is off, or the path is in no allowed place
    NOT_FOUND = "not_found"
    INVALID = "invalid"  # the files are broken, or do not suit the model or its flags
    LIMIT = "limit"
    UNAVAILABLE = "unavailable"  # the replica has gone; the adapter may be sound


@dataclass(frozen=True, slots=True, kw_only=True)
class AdapterReply:
    """To a read or a change. A record that cannot be served is no fault: the report has it."""

    spec: AdapterSpec | None = None  # what was read, at version 0, with the path to pass on
    fault: AdapterFault | None = None
    error: str = ""


def identity_with(identity: str, adapter: AdapterSpec | None) -> str:
    """A model's identity as clients are shown it, which changes with its adapter too."""
    if adapter is None:
        return identity
    return hashlib.sha256(f"{identity}+{adapter.digest}".encode()).hexdigest()

"""When a replica may move from one scheduler to another. Workers and schedulers apply one rule."""

import hashlib
import os
import socket
from dataclasses import dataclass

from octavo_core.pb import internal_pb2 as pb

ROUTER_HEADER = "x-octavo-router"  # on Connect: tells one router process from the others
ATTACHED_HEADER = "x-octavo-attached"  # in the answer to Attach, once the replica is accepted


@dataclass(frozen=True, slots=True)
class ReplicaCount:
    """One scheduler's share of the fleet."""

    replicas: int  # not counting those that drain
    routers: frozenset[str]  # the ones connected to it

    def should_give_to(self, other: "ReplicaCount") -> bool:
        """Such a move narrows the gap, so none is ever undone, and no router loses the replica."""
        return self.replicas - other.replicas >= 2 and self.routers <= other.routers

    def encode(self) -> pb.ReplicaCount:
        return pb.ReplicaCount(replicas=self.replicas, routers=self.routers)

    @classmethod
    def decode(cls, message: pb.ReplicaCount) -> "ReplicaCount":
        return cls(message.replicas, frozenset(message.routers))


def router_header() -> tuple[str, str]:
    process = f"{socket.gethostname()} {os.getpid()}"
    return ROUTER_HEADER, hashlib.sha256(os.fsencode(process)).hexdigest()[:16]

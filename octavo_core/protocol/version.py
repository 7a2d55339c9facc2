"""The protocol's version, which is the last part of the package name in internal.proto.

That makes it part of every call's path. So no call goes unchecked, and a scheduler of protocol 1,
which checks nothing, finds no method for a later protocol's calls and acts on none of them.
"""

import re

from octavo_core.pb import internal_pb2 as pb

PROTOCOL_VERSION = int(pb.DESCRIPTOR.package.rpartition(".v")[2])

_PATH = re.compile(r"/octavo\.internal\.v(\d{1,4})\.Scheduler/\w+")


def version_of_call(path: str) -> int | None:
    """The protocol that a gRPC method belongs to, or None if it is no scheduler's."""
    return int(found[1]) if (found := _PATH.fullmatch(path)) else None


def describe_mismatch(*, scheduler: int, caller: int) -> str:
    return (
        f"the scheduler speaks internal protocol {scheduler} and its caller speaks protocol "
        f"{caller}, so run routers, schedulers and workers of one release"
    )

"""Refuses the calls of routers and workers that speak another version of the protocol."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import lru_cache, partial
from typing import Any

import grpc

from octavo_core.protocol.version import PROTOCOL_VERSION, describe_mismatch, version_of_call

logger = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

# A refused caller tries again several times a second. So many are remembered, and logged once.
REMEMBERED_CALLERS = 4096


class OtherVersions(grpc.GenericRpcHandler):
    """Handles every method of every other version, once the caller has shown the token."""

    def __init__(self, authenticate: Callable[[Context], Awaitable[None]]) -> None:
        self._authenticate = authenticate
        self._log_once = lru_cache(REMEMBERED_CALLERS)(_log_refusal)

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        version = version_of_call(details.method)
        if version is None or version == PROTOCOL_VERSION:
            return None
        return grpc.stream_stream_rpc_method_handler(partial(self._refuse, version))

    async def _refuse(self, version: int, _: AsyncIterator[bytes], context: Context) -> None:
        await self._authenticate(context)
        reason = describe_mismatch(scheduler=PROTOCOL_VERSION, caller=version)
        self._log_once(context.peer().rpartition(":")[0], reason)  # each try has a new port
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)


def _log_refusal(host: str, reason: str) -> None:
    logger.warning("Refusing a router or worker at %s: %s", host, reason)

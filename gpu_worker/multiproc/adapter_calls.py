"""Adapters on a replica with several ranks: each rank has a store, and every call goes to all.

Each reads the files for itself, on its own machine, and keeps its shard. An adapter counts as read
only if all ranks found the same digest.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from gpu_worker.engine import AdapterStore
from gpu_worker.multiproc.calls import RankCalls
from gpu_worker.multiproc.channel import Channel
from octavo_core.pb import internal_pb2 as pb
from octavo_core.pb.ranks_pb2 import AdapterAnswer, AdapterCall, RankMessage
from octavo_core.protocol import codec
from octavo_core.protocol.adapters import AdapterFault, AdapterReply
from octavo_core.protocol.plan import AdapterLoad

_BROKEN = AdapterReply(fault=AdapterFault.UNAVAILABLE, error="The replica has lost a rank.")


class RankStores(RankCalls[AdapterReply]):
    """The executor's `AdapterStore`."""

    def __init__(self, ranks: Mapping[int, Channel]) -> None:
        def decode(reply: bytes) -> AdapterReply:
            return codec.decode_adapter_reply(pb.AdapterReply.FromString(reply))

        super().__init__([ranks[rank] for rank in sorted(ranks)], "adapter_answer", decode, _BROKEN)

    def read(self, path: str, *, trusted: bool) -> AdapterReply:
        replies = self._ask(read=path, trusted=trusted)
        digests = [reply.spec.digest if reply.spec else "" for reply in replies]
        if all(digests) and len(set(digests)) == 1:
            return replies[0]
        for channel, digest in zip(self._channels, digests, strict=True):
            if digest:
                channel.send(RankMessage(adapter_call=AdapterCall(drop=digest)))
        if not all(digests):
            return _first_fault(replies)
        other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        reason = f"Rank {other} and rank 0 have different files at {path}."
        return AdapterReply(fault=AdapterFault.INVALID, error=reason)

    def fetch(self, load: AdapterLoad) -> AdapterReply:
        return _first_fault(self._ask(fetch=load.digest, slot=load.slot))

    def drop(self, digest: str) -> None:
        for channel in self._channels:
            channel.send(RankMessage(adapter_call=AdapterCall(drop=digest)))

    def _ask(self, **call: Any) -> list[AdapterReply]:
        return self._call(lambda id: RankMessage(adapter_call=AdapterCall(id=id, **call)))


def _first_fault(replies: list[AdapterReply]) -> AdapterReply:
    """It names the rank, unless all have the same."""
    rank, reply = next(((i, each) for i, each in enumerate(replies) if each.fault), (0, replies[0]))
    if all(each == reply for each in replies):
        return reply
    return AdapterReply(fault=reply.fault, error=f"Rank {rank}: {reply.error}")


class AdapterCallServer:
    """A rank's end: runs the executor's calls on its store, in threads."""

    def __init__(self, store: AdapterStore, channel: Channel) -> None:
        self._store, self._channel = store, channel
        self._readers = ThreadPoolExecutor(4, "adapter-read")
        self._pager = ThreadPoolExecutor(1, "adapter-fetch")

    def start(self, call: AdapterCall) -> None:
        if call.HasField("drop"):
            self._pager.submit(self._store.drop, call.drop)
            return
        if call.HasField("read"):
            done = self._readers.submit(partial(self._store.read, call.read, trusted=call.trusted))
        else:
            load = AdapterLoad(slot=call.slot, digest=call.fetch)
            done = self._pager.submit(self._store.fetch, load)
        done.add_done_callback(lambda _: self._answer(call.id, done.result()))

    def _answer(self, call_id: int, reply: AdapterReply) -> None:
        body = codec.encode_adapter_reply(reply).SerializeToString()
        self._channel.send(RankMessage(adapter_answer=AdapterAnswer(id=call_id, reply=body)))

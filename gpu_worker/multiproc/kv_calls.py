"""KV on a replica with several ranks: each has a connector, and the executor speaks for them all.

Only names and block ids pass through the executor. Each rank keeps its shard in tiers of its own,
and pulls it from the same shard of a peer.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from queue import Queue
from threading import Condition, Lock, Thread

from gpu_worker.distributed.kv_parts import ReportJoiner, Shards
from gpu_worker.kv_connector.connector import RankConnector
from gpu_worker.multiproc.channel import Channel
from octavo_core.pb import internal_pb2 as pb
from octavo_core.pb.ranks_pb2 import KVCall, KVLeave, RankMessage
from octavo_core.protocol import codec
from octavo_core.protocol.kv_transfer import KVQuery, KVReport
from octavo_core.protocol.plan import Plan

_CLOSE_SECONDS = 1.0  # for a rank that has left to close its tiers


class RankConnectors:
    """The executor's `KVConnector`. Once a rank is lost it says no more: the replica has ended."""

    def __init__(self, ranks: Mapping[int, Channel], shards: Shards, snapshot_blocks: int) -> None:
        self._channels, self._shards, self._snapshot_blocks = ranks, shards, snapshot_blocks
        self._rank_of = {channel: rank for rank, channel in ranks.items()}
        self._joiner = ReportJoiner(shards, snapshot_blocks)
        self._report: Callable[[KVReport], None] | None = None
        self._attachments = 0
        self._left: set[int] = set()
        self._broken = False
        self._attaching, self._arrived = Lock(), Condition()

    def attach(self, report: Callable[[KVReport], None]) -> None:
        with self._attaching, self._arrived:
            self._joiner, self._report = ReportJoiner(self._shards, self._snapshot_blocks), report
            self._attachments += 1
            self._call_all(KVCall(attach=True))
            self._arrived.wait_for(lambda: self._broken or self._joiner.has_inventory)

    def ask(self, query: KVQuery) -> None:
        body = codec.encode_kv_query(replace(query, attention_rank=0)).SerializeToString()
        call = KVCall(query=body, attachment=self._attachments)
        for rank in self._shards[query.attention_rank]:
            self._channels[rank].send(RankMessage(kv_call=call))

    def leave(self, seconds: float, awaits_peers: bool) -> None:
        with self._arrived:
            self._call_all(KVCall(leave=KVLeave(seconds=seconds, awaits_peers=awaits_peers)))
            self._arrived.wait_for(
                lambda: self._broken or len(self._left) == len(self._channels),
                seconds + _CLOSE_SECONDS,
            )

    def amend(self, plan: Plan) -> Plan:
        """Every plan passes through here before the ranks get it."""
        strays, self._joiner.strays = self._joiner.strays, []
        return replace(plan, kv_changes=[*strays, *plan.kv_changes]) if strays else plan

    def take(self, channel: Channel, message: RankMessage) -> bool:
        """Sees every message, in the thread of its channel. Returns whether it has used it up."""
        if (rank := self._rank_of.get(channel)) is None:
            return False
        if message.lost or message.failed:
            self.close()
        if not (message.HasField("kv_report") or message.kv_left):
            return False
        with self._arrived:
            if message.kv_left:
                self._left.add(rank)
            elif self._report:
                report = codec.decode_kv_report(pb.KVReport.FromString(message.kv_report))
                for joined in self._joiner.take(rank, report):
                    self._report(joined)
            self._arrived.notify_all()
        return True

    def close(self) -> None:
        with self._arrived:
            self._broken = True
            self._arrived.notify_all()

    def _call_all(self, call: KVCall) -> None:
        call.attachment = self._attachments
        for channel in self._channels.values():
            channel.send(RankMessage(kv_call=call))


class KVCallServer:
    """A rank's end. Queries have a thread of their own, so that none waits for a step."""

    def __init__(self, connector: RankConnector, channel: Channel, queries: Queue[KVCall]) -> None:
        self._connector, self._channel = connector, channel
        self._attachment = 0
        self._lock = Lock()
        Thread(target=self._ask, args=[queries], name="kv-queries", daemon=True).start()

    def run(self, call: KVCall) -> None:
        """From the steps' thread, and so after every earlier plan."""
        with self._lock:
            self._attachment = call.attachment if call.attach else 0
        if call.attach:
            self._connector.attach(self._report)
            return
        self._connector.leave(call.leave.seconds, call.leave.awaits_peers)
        self._connector.close()  # the rank is about to be killed
        self._channel.send(RankMessage(kv_left=True))

    def _ask(self, queries: Queue[KVCall]) -> None:
        while True:
            call = queries.get()
            with self._lock:
                if call.attachment == self._attachment:  # another scheduler's ids mean nothing
                    self._connector.ask(codec.decode_kv_query(pb.KVQuery.FromString(call.query)))

    def _report(self, report: KVReport) -> None:
        body = codec.encode_kv_report(report).SerializeToString()
        self._channel.send(RankMessage(kv_report=body))

"""The scheduler's end of one replica's adapters: its latest report, and its tasks under way.

The scheduler keeps no record of its own. It passes routers' calls on, and replicas' reports back.
"""

from functools import partial

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.adapters import AdapterFault, AdapterReply
from octavo_core.protocol.plan import AdapterLoad
from scheduler_svc.core.planner import Planner
from scheduler_svc.links.outbox import Tasks

GONE = AdapterReply(fault=AdapterFault.UNAVAILABLE, error="The replica has left its scheduler.")


class AdapterLink:
    def __init__(self, planner: Planner) -> None:
        self.report: pb.ReplicaAdapters | None = None
        self.held: frozenset[str] = frozenset()
        self.tasks: Tasks[pb.AdapterTask, AdapterReply] = Tasks()
        self._planner = planner
        self._in_use: frozenset[str] = frozenset()  # as the replica was last told

    def take_report(self, report: pb.ReplicaAdapters) -> None:
        report.replica_id = self._planner.spec.id
        self.report, self.held = report, frozenset(report.held)

    def take_answer(self, answer: pb.AdapterAnswer) -> None:
        self.tasks.answer(answer.id, codec.decode_adapter_reply(answer.reply))

    def send_fetches(self) -> None:
        for fetch in self._planner.adapters.take_fetches():
            task = pb.AdapterTask(fetch=codec.encode_adapter_load(fetch))
            self.tasks.send(task, partial(self._fetched, fetch))

    def send_in_use(self) -> None:
        """The replica keeps the adapters of requests here, whatever becomes of their names."""
        if (in_use := self._planner.adapters.requests.keys()) != self._in_use:
            self._in_use = frozenset(in_use)
            self.tasks.send(pb.AdapterTask(in_use=pb.Digests(digests=in_use)))

    def close(self) -> None:
        """Call it once the planner is empty."""
        self.tasks.close(GONE)

    def _fetched(self, fetch: AdapterLoad, reply: AdapterReply) -> None:
        self._planner.adapter_fetched(fetch, reply.error)

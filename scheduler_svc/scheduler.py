"""One planner for each replica, between any number of routers and any number of workers.

Every event ends in `_advance`: fill the replica's window of plans, then pass on what came of it.
"""

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import count

from kv_registry.publisher import Publisher
from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.features import KNOWN_FEATURES
from octavo_core.protocol.images import REPLICA_GONE, ImageReply
from octavo_core.protocol.kv_transfer import KVReport
from octavo_core.protocol.plan import StepResult
from octavo_core.protocol.replica import Load, ReplicaSpec
from octavo_core.protocol.request import End, Submission
from octavo_core.protocol.room import Room
from octavo_core.protocol.step_stats import Departure, Record
from octavo_core.protocol.updates import REQUEST_ID_LIMIT
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.service import ServiceSettings
from scheduler_svc.core.planner import Planner
from scheduler_svc.image_memory import ImageMemory
from scheduler_svc.stats.departures import DepartureLog
from scheduler_svc.streams import ReplicaStream, RouterStream, send_loads, send_replicas

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.4
# Once its time to drain is up, a replica may take this long to end its steps and name their KV.
HANDOVER_SECONDS = 2.0
_TIME_IS_UP = "its time to drain is up (--drain-timeout)"


class Scheduler:
    def __init__(
        self, service: ServiceSettings, planning: PlannerSettings, publisher: Publisher | None
    ) -> None:
        self.replicas: dict[str, ReplicaStream] = {}
        self.tokenizers: dict[str, bytes] = {}  # by digest, while a replica uses them
        self.departures = DepartureLog()
        self.image_memory = ImageMemory(planning.max_image_memory)
        self.draining = False
        self.cpu_share = 0.0
        self._service = service
        self._planning = planning
        self._publisher = publisher
        self._routers: dict[int, RouterStream] = {}
        self._loads_changed = False
        self._quiet_seconds = 0.0

    # ---- Workers ----

    def attach(
        self, spec: ReplicaSpec, tokenizer: bytes, adapters: pb.ReplicaAdapters | None = None
    ) -> ReplicaStream:
        # Requests pass through this process, which drops the fields that it does not know.
        spec = replace(spec, features=spec.features & KNOWN_FEATURES)
        planner = Planner(spec, self._planning, publishes=self._publisher is not None)
        self.replicas[spec.id] = replica = ReplicaStream(planner)
        self.departures.note_arrival(spec.model.name)
        if tokenizer:
            self.tokenizers[spec.model.tokenizer_digest] = tokenizer
        if self._publisher:
            self._publisher.attach(spec.id, replica.planner.kv_cache.published.snapshot)
        kv = f" with {spec.tokens_in(spec.num_blocks)} tokens of KV" if spec.kv_groups else ""
        logger.info("Replica %s serves %s%s", spec.id, spec.model.name, kv)
        self._send_replicas()
        if adapters is not None:
            self.report_adapters(replica, adapters)
        return replica

    def complete(self, replica: ReplicaStream, result: StepResult, held_seconds: float) -> None:
        if replica.id in self.replicas:
            replica.stalled_seconds = 0.0
            replica.planner.pacing.observe_round_trip(replica.answered() - held_seconds)
            replica.planner.complete(result)
            replica.kv.note_result(result.number)
            self._advance(replica)
            replica.recorder.record(result, time.time())

    def report_adapters(self, replica: ReplicaStream, report: pb.ReplicaAdapters) -> None:
        if replica.id in self.replicas:
            replica.adapters.take_report(report)
            for router in self._routers.values():
                router.set_adapters(report)

    def answer_adapter_task(self, replica: ReplicaStream, answer: pb.AdapterAnswer) -> None:
        if replica.id in self.replicas:
            replica.adapters.take_answer(answer)
            self._advance(replica)

    def answer_image_task(self, replica: ReplicaStream, answer: pb.ImageAnswer) -> None:
        if replica.id in self.replicas:
            replica.images.take_answer(answer)
            self._advance(replica)

    def report_kv(self, replica: ReplicaStream, report: KVReport) -> None:
        if replica.id not in self.replicas or not replica.planner.spec.kv:
            return
        if replica.kv.awaits_inventory:
            replica.stalled_seconds = 0.0
        replica.kv.take_report(report)
        replica.recorder.kv.take_report(report)
        if self._publisher and self._planning.enable_prefix_caching:
            for changes in report.changes:
                self._publisher.record_tiers(replica.id, changes)
        if report.inventory or report.holdings or report.loaded:
            self._advance(replica)

    def drain(self, replica: ReplicaStream, seconds: float) -> None:
        """Take no more requests for a replica, and give the running ones `seconds` to end."""
        if replica.id in self.replicas and replica.drain_seconds is None:
            replica.drain_seconds = seconds
            self._send_loads()
            self._advance(replica)

    def detach(self, replica: ReplicaStream, end: End, reason: str) -> None:
        """Drop a replica. Its routers resume its requests elsewhere."""
        if self.replicas.pop(replica.id, None) is None:
            return
        level = logging.WARNING if end is End.LOST else logging.INFO
        logger.log(level, "Replica %s is gone: %s", replica.id, reason)
        self.departures.add(
            Departure(
                replica_id=replica.id,
                model=replica.planner.spec.model.name,
                lost=end is End.LOST,
                reason=reason,
                lifetime=time.time() - replica.attached_at,
            )
        )
        replica.close()
        if self._publisher:
            self._publisher.detach(replica.id)
        used = {other.planner.spec.model.tokenizer_digest for other in self.replicas.values()}
        self.tokenizers = {key: data for key, data in self.tokenizers.items() if key in used}
        self._send_replicas()
        replica.planner.evict_all(end_running=end)
        replica.adapters.close()
        replica.images.close(lost=end is End.LOST)
        self._deliver(replica)

    # ---- Routers ----

    def connect(self) -> RouterStream:
        # Numbers are reused, so that ids stay within 64 bits. A router leaves no request behind.
        router = RouterStream(next(number for number in count() if number not in self._routers))
        self._routers[router.number] = router
        send_replicas([router], self._specs())
        send_loads([router], self._loads())
        for replica in self.replicas.values():
            if (report := replica.adapters.report) is not None:
                router.set_adapters(report)
        return router

    def receive(
        self,
        router: RouterStream,
        submissions: Iterable[Submission],
        aborts: Iterable[int] = (),
        withdrawals: Iterable[int] = (),
        prefills_ended: Iterable[int] = (),
    ) -> None:
        """Apply all of a message before planning, so that what came together runs together."""
        touched = [self._submit(router, submission) for submission in submissions]
        touched += [self._abort(router, request_id) for request_id in aborts]
        touched += [self._withdraw(router, request_id) for request_id in withdrawals]
        touched += [self._end_prefill(router, request_id) for request_id in prefills_ended]
        for replica in dict.fromkeys(filter(None, touched)):
            self._advance(replica)

    def claim_room(self, replica_id: str, tokens: Iterable[int]) -> int:
        """Reserve room for requests of these lengths. Returns how many could start at once."""
        replica = self.replicas.get(replica_id)
        if replica is None or replica.drain_seconds is not None:
            return 0
        room = Room(replica.planner.spec, replica.load())
        return replica.claims.grant(room, tokens, time.monotonic())

    async def expand_image(self, query: pb.ImageQuery) -> ImageReply:
        replica = self.replicas.get(query.replica_id)
        if replica is None or replica.drain_seconds is not None or not replica.planner.spec.encoder:
            return REPLICA_GONE
        file = codec.decode_image_file(query.file)
        if (held := self.image_memory.hold_file(query.tenant, len(file.data))) is None:
            return ImageReply(error=f"found that {self.image_memory.refusal}", unavailable=True)
        # The file is on its way, and so counts, even if its router has stopped waiting.
        reply = replica.images.ask(file, query.tenant)
        reply.add_done_callback(lambda _: held.release())
        return await asyncio.shield(reply)

    def disconnect(self, router: RouterStream) -> None:
        self.receive(router, (), aborts=list(router.placements))
        del self._routers[router.number]

    def _submit(self, router: RouterStream, submission: Submission) -> ReplicaStream | None:
        router.submissions_seen += 1
        self._loads_changed = True
        replica, choices = self.replicas.get(submission.replica_id), submission.requests
        if replica is None or replica.drain_seconds is not None:
            router.turn_away(choices, End.MOVED)
            return None
        if missing := sorted(submission.features - replica.planner.spec.features):
            reason = f"it uses {', '.join(missing)}, which replica {replica.id} does not support"
            router.turn_away(choices, End.FAILED, reason)
            return None
        if choices[0].adapter and choices[0].adapter not in replica.adapters.held:
            reason = f"replica {replica.id} does not hold its adapter"
            router.turn_away(choices, End.NO_ADAPTER, reason)
            return None
        if choices[0].image_files and not self._hold_images(router, submission):
            router.turn_away(choices, End.REFUSED, self.image_memory.refusal)
            return None
        logger.debug("Queued for %s", replica.id, extra={"request_id": choices[0].label})
        router.placements.update({request.id: replica for request in choices})
        replica.note_tenant(choices[0].tenant)
        # Routers number their requests independently, so each has a range of the planner's ids.
        base = router.number * REQUEST_ID_LIMIT
        if submission.requeued:
            replica.claims.redeem(len(choices), time.monotonic())
        renumbered = [replace(request, id=base + request.id) for request in choices]
        replica.planner.submit(renumbered, submission.requeued)
        return replica

    def _hold_images(self, router: RouterStream, submission: Submission) -> bool:
        """As with the queue's limits, a request that has had a place somewhere is not refused."""
        choices = submission.requests
        is_new = not (submission.requeued or any(each.output for each in choices))
        if held := self.image_memory.hold_prompt(choices, limited=is_new):
            router.images.update({request.id: held for request in choices})
        return held is not None

    def _abort(self, router: RouterStream, request_id: int) -> ReplicaStream | None:
        if replica := router.forget(request_id):
            replica.planner.abort(router.number * REQUEST_ID_LIMIT + request_id)
        return replica

    def _withdraw(self, router: RouterStream, request_id: int) -> ReplicaStream | None:
        if replica := router.placements.get(request_id):
            replica.planner.withdraw(router.number * REQUEST_ID_LIMIT + request_id)
        return replica

    def _end_prefill(self, router: RouterStream, request_id: int) -> ReplicaStream | None:
        if replica := router.placements.get(request_id):
            replica.planner.prefill_ended(router.number * REQUEST_ID_LIMIT + request_id)
        return replica

    # ---- Steps ----

    def _advance(self, replica: ReplicaStream) -> None:
        planner, drain_seconds = replica.planner, replica.drain_seconds
        if drain_seconds is not None:
            planner.evict_all(end_running=None)
            if drain_seconds <= 0 and self._keeps_kv(replica):
                planner.hand_over()
        if not replica.kv.awaits_inventory:
            while not replica.puts_off_planning(self._advance) and (plan := planner.plan()):
                replica.send(plan)
            replica.kv.send_queries()
        if planner.spec.max_loras:
            replica.adapters.send_fetches()
        if planner.spec.encoder:
            replica.images.send_tasks()
        self._deliver(replica)
        if (changes := planner.kv_cache.published.take_changes()) and self._publisher:
            self._publisher.record(replica.id, changes)
        self._loads_changed = True
        if drain_seconds is not None and planner.idle:
            self.detach(replica, End.MOVED, "it has drained")
        elif drain_seconds is not None and planner.has_handed_over:
            self.detach(replica, End.MOVED, _TIME_IS_UP)

    def _keeps_kv(self, replica: ReplicaStream) -> bool:
        """Whether KV can outlast its place in the pool, or go from one replica to another."""
        return replica.planner.spec.kv is not None and self._planning.enable_prefix_caching

    def _deliver(self, replica: ReplicaStream) -> None:
        if not (batch := replica.planner.take_updates()):
            return
        ids = batch.request_ids
        batch.request_ids = ids & (REQUEST_ID_LIMIT - 1)
        for update in batch.details.values():
            update.request_id %= REQUEST_ID_LIMIT
        if len(self._routers) == 1:
            next(iter(self._routers.values())).send_updates(batch)
            return
        numbers = ids // REQUEST_ID_LIMIT
        for number in set(numbers.tolist()):
            self._routers[number].send_updates(batch.select(numbers == number))

    async def record(self, seconds: float, most_steps: int) -> Record:
        replicas = [await each.record(seconds, most_steps) for each in list(self.replicas.values())]
        fault = self._publisher.fault if self._publisher else None
        return Record(
            replicas=tuple(replace(each, spec=self._as_offered(each.spec)) for each in replicas),
            plan_window=self._planning.plan_window,
            cpu_share=self.cpu_share,
            redis_fault=fault.message if fault else "",
            draining=self.draining,
            departures=self.departures.read(),
        )

    # ---- Time ----

    def tick(self, seconds: float) -> None:
        """Let time pass: drop replicas that have stopped, and report loads."""
        for replica in list(self.replicas.values()):
            self._watch(replica, seconds)
        self._quiet_seconds += seconds
        if self._loads_changed or self._quiet_seconds >= _HEARTBEAT_SECONDS:
            self._send_loads()

    def start_draining(self) -> None:
        self.draining = True
        for replica in list(self.replicas.values()):
            self.drain(replica, self._service.drain_timeout)

    def close(self) -> None:
        for router in self._routers.values():
            router.close()

    def _watch(self, replica: ReplicaStream, seconds: float) -> None:
        replica.adapters.send_in_use()
        replica.silent_seconds += seconds
        # A worker gives its inventory once its last scheduler's steps have ended.
        if replica.planner.in_flight or replica.kv.awaits_inventory:
            replica.stalled_seconds += seconds
        if replica.drain_seconds is not None:
            replica.drain_seconds -= seconds
        has_news = replica.kv.tick(seconds) | replica.images.tick(seconds)
        if replica.silent_seconds > self._service.heartbeat_timeout:
            self.detach(replica, End.LOST, "it has fallen silent (--heartbeat-timeout)")
        elif replica.stalled_seconds > self._service.step_timeout:
            self.detach(replica, End.LOST, "its step has not finished (--step-timeout)")
        elif replica.kv.overdue_seconds > self._service.step_timeout:
            self.detach(replica, End.LOST, "a load of KV has not ended (--step-timeout)")
        elif replica.drain_seconds is not None and replica.drain_seconds <= 0:
            if self._keeps_kv(replica) and replica.drain_seconds > -HANDOVER_SECONDS:
                self._advance(replica)
            else:
                self.detach(replica, End.MOVED, _TIME_IS_UP)
        elif has_news:
            self._advance(replica)

    def _specs(self) -> list[ReplicaSpec]:
        return [self._as_offered(replica.planner.spec) for replica in self.replicas.values()]

    def _as_offered(self, spec: ReplicaSpec) -> ReplicaSpec:
        """Without a prefix cache, a replica neither offers KV nor takes any."""
        return spec if self._planning.enable_prefix_caching else replace(spec, kv=None)

    def _loads(self) -> list[Load]:
        return [replica.load() for replica in self.replicas.values()]

    def _send_replicas(self) -> None:
        send_replicas(self._routers.values(), self._specs())
        self._send_loads()

    def _send_loads(self) -> None:
        self._loads_changed, self._quiet_seconds = False, 0.0
        send_loads(self._routers.values(), self._loads())

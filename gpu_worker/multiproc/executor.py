"""The `Engine` of a replica with several ranks: it relays plans to them and results back.

The executor is the process that the scheduler or `LLM` talks to, and it is no rank itself. A rank
can be stuck in a collective with a frozen peer, and nothing short of killing it gets it out. The
executor never is, so it can always end the ranks and raise.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace

from gpu_worker.distributed.kv_parts import join_specs
from gpu_worker.distributed.plan_parts import PartialResult, ResultJoiner
from gpu_worker.engine import LaunchedStep
from gpu_worker.multiproc.adapter_calls import RankStores
from gpu_worker.multiproc.channel import Channel
from gpu_worker.multiproc.image_calls import RankImages
from gpu_worker.multiproc.kv_calls import RankConnectors
from gpu_worker.multiproc.members import Members
from gpu_worker.multiproc.node import ReplicaBroken
from octavo_core.errors import StartupError
from octavo_core.pb import internal_pb2 as pb
from octavo_core.pb.ranks_pb2 import RankMessage
from octavo_core.protocol import codec
from octavo_core.protocol.plan import Plan, StepResult
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.settings.parallel import ParallelSettings


class MultiprocExecutor:
    def __init__(
        self, members: Members, parallel: ParallelSettings, leaving: Future[float]
    ) -> None:
        """Returns once every rank has loaded its share."""
        self._members, self._leaving = members, leaving
        count, width = parallel.data_parallel_attention_size, parallel.tensor_parallel_size
        self._attention_rank = {each: rank // width % count for rank, each in members.ranks.items()}
        before_last_stage = range(parallel.ranks - parallel.stage_ranks)
        self._earlier_stages = [members.ranks[rank] for rank in before_last_stage]
        self._joiner = ResultJoiner(count)
        self._running: deque[_RelayedStep] = deque()
        self._draft_seconds = [0.0] * count
        self._ended: str | None = None
        self.tokenizer_bundle = b""
        specs = self._await_ranks()
        self.spec = specs[0].with_attention_ranks(count)
        self.adapters = RankStores(members.ranks) if self.spec.max_loras else None
        leaders = [members.ranks[each * width] for each in range(count)]
        self.images = RankImages(leaders) if self.spec.encoder else None
        self.kv_connector: RankConnectors | None = None
        if kv_specs := [each.kv for each in specs if each.kv]:
            ranks = range(parallel.ranks)
            shards = [[r for r in ranks if r // width % count == each] for each in range(count)]
            self.spec = replace(self.spec, kv=join_specs(kv_specs, shards))
            self.kv_connector = RankConnectors(members.ranks, shards, self.spec.snapshot_blocks)
        self._beside_steps = [x for x in (self.adapters, self.images, self.kv_connector) if x]
        members.intercepts = [each.take for each in self._beside_steps]

    def launch(self, plan: Plan) -> LaunchedStep:
        self.check()
        if self.kv_connector:
            plan = self.kv_connector.amend(plan)
        message = RankMessage(plan=codec.encode_plan(plan).SerializeToString())
        with self._all_or_none():
            for channel in self._members.ranks.values():
                channel.send(message)
            self._running.append(step := _RelayedStep(self, self._joiner.expect(plan)))
        return step

    def check(self) -> None:
        while self.poll(timeout=0):
            pass

    def close(self) -> None:
        if not self._ended:
            self._ended = "The replica has been closed."
            self._close_ranks(None)

    def poll(self, timeout: float | None) -> bool:
        """Act on the next message from the ranks, if one comes in time."""
        if self._ended:
            raise ReplicaBroken(self._ended)
        try:
            received = self._members.receive(timeout)
        except ReplicaBroken as error:
            self._break(str(error))
            raise
        if received is None:
            return False
        channel, message = received
        if message.HasField("result"):
            with self._all_or_none():
                self._finish_part(self._attention_rank[channel], message)
        elif message.HasField("draft_seconds"):
            self._draft_seconds[self._attention_rank[channel]] += message.draft_seconds
        elif message.HasField("drain_seconds") and not self._leaving.done():
            self._leaving.set_result(message.drain_seconds)
        return True

    def _break(self, reason: str) -> None:
        self._ended = reason
        self._close_ranks(reason)

    def _close_ranks(self, failure: str | None) -> None:
        for each in self._beside_steps:
            each.close()
        self._members.close(failure)

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        """If Ctrl-C let only some ranks get a message, they would wait for the rest for ever."""
        try:
            yield
        except BaseException:
            self._break("The replica was interrupted in the middle of a message to its ranks.")
            raise

    def _finish_part(self, attention_rank: int, message: RankMessage) -> None:
        for channel in self._earlier_stages:
            if self._attention_rank[channel] == attention_rank:
                channel.send(message)
        result = codec.decode_result(pb.StepResult.FromString(message.result))
        # Waiting for the first stage's drafting time would stall the pipeline, so it is counted
        # with a later step.
        drafting, self._draft_seconds[attention_rank] = self._draft_seconds[attention_rank], 0.0
        step = next(each for each in self._running if each.partial.parts[attention_rank] is None)
        step.partial.parts[attention_rank] = replace(
            result,
            device_seconds=result.device_seconds + drafting,
            draft_seconds=result.draft_seconds + drafting,
        )
        if joined := step.partial.joined():
            self._running.popleft().output = joined

    def _await_ranks(self) -> list[ReplicaSpec]:
        specs: dict[Channel, ReplicaSpec] = {}
        while len(specs) < len(self._members.ranks):
            received = self._members.receive(timeout=None)
            assert received
            channel, message = received
            if message.HasField("tokenizer"):
                self.tokenizer_bundle = message.tokenizer
            elif message.HasField("replica"):
                specs[channel] = codec.decode_replica(pb.Replica.FromString(message.replica))
        first = specs[self._members.ranks[0]]
        for rank, channel in self._members.ranks.items():
            if specs[channel].model.identity != first.model.identity:
                raise StartupError(
                    f"Rank {rank} and rank 0 differ in tokenizer or dtype; give every node the "
                    f"same files and the same --dtype."
                )
        self._members.declare_ready()
        return [specs[channel] for _, channel in sorted(self._members.ranks.items())]


@dataclass
class _RelayedStep:
    executor: MultiprocExecutor
    partial: PartialResult
    output: StepResult | None = None

    def done(self) -> bool:
        if self.output is None:
            self.executor.check()
        return self.output is not None

    def result(self) -> StepResult:
        while self.output is None:
            self.executor.poll(timeout=None)
        return self.output

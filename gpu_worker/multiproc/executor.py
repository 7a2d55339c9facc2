"""The `Engine` of a replica with several ranks: it relays plans to them and results back.

The leader is the process that the scheduler or `LLM` talks to, and it is no rank itself. A rank
can be stuck in a collective with a frozen peer, and nothing short of killing it gets it out. The
leader never is, so it can always end the ranks and raise.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace

from gpu_worker.engine import LaunchedStep
from gpu_worker.multiproc.channel import Kind, Line, Message
from gpu_worker.multiproc.members import Members
from gpu_worker.multiproc.node import ReplicaBroken
from octavo_core.errors import StartupError
from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.plan import Plan, StepResult
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.settings.parallel import ParallelSettings


class MultiprocExecutor:
    def __init__(self, roster: Members, parallel: ParallelSettings, leaving: Future[float]) -> None:
        """Returns once every rank has loaded its share."""
        self._members, self._leaving = roster, leaving
        before_last_stage = range(parallel.ranks - parallel.tensor_parallel_size)
        self._earlier_stages = [roster.ranks[rank] for rank in before_last_stage]
        self._running: deque[_RelayedStep] = deque()
        self._draft_seconds = 0.0
        self._ended: str | None = None
        self.tokenizer_bundle = b""
        self.spec = self._await_ranks()

    def launch(self, plan: Plan) -> LaunchedStep:
        self.check()
        body = codec.encode_plan(plan).SerializeToString()
        with self._all_or_none():
            for line in self._members.ranks.values():
                line.send(Kind.PLAN, body)
            self._running.append(step := _RelayedStep(self))
        return step

    def check(self) -> None:
        while self.hear(timeout=0):
            pass

    def close(self) -> None:
        if not self._ended:
            self._ended = "The replica has been closed."
            self._members.dismiss()

    def hear(self, timeout: float | None) -> bool:
        """Act on the next message from the ranks, if one comes in time."""
        if self._ended:
            raise ReplicaBroken(self._ended)
        try:
            message = self._members.next(timeout)
        except ReplicaBroken as error:
            self._break(str(error))
            raise
        if message and message.kind is Kind.RESULT:
            with self._all_or_none():
                self._finish_step(message)
        elif message and message.kind is Kind.DRAFTED:
            self._draft_seconds += message.json()
        elif message and message.kind is Kind.DRAIN and not self._leaving.done():
            self._leaving.set_result(message.json())
        return message is not None

    def _break(self, reason: str) -> None:
        self._ended = reason
        self._members.dismiss(reason)

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        """If Ctrl-C let only some ranks hear a message, they would wait for the rest for ever."""
        try:
            yield
        except BaseException:
            self._break("The replica was interrupted in the middle of a message to its ranks.")
            raise

    def _finish_step(self, message: Message) -> None:
        for line in self._earlier_stages:
            line.send(Kind.RESULT, message.body)
        result = codec.decode_result(pb.StepResult.FromString(message.body))
        # Waiting for the first stage's drafting time would stall the pipeline, so it is counted
        # with a later step.
        drafting, self._draft_seconds = self._draft_seconds, 0.0
        self._running.popleft().output = replace(
            result,
            device_seconds=result.device_seconds + drafting,
            draft_seconds=result.draft_seconds + drafting,
        )

    def _await_ranks(self) -> ReplicaSpec:
        specs: dict[Line, ReplicaSpec] = {}
        while len(specs) < len(self._members.ranks):
            message = self._members.next(timeout=None)
            if message and message.kind is Kind.TOKENIZER:
                self.tokenizer_bundle = message.body
            elif message and message.kind is Kind.READY:
                specs[message.line] = codec.decode_replica(pb.Replica.FromString(message.body))
        first = specs[self._members.ranks[0]]
        for rank, line in self._members.ranks.items():
            if specs[line].model.identity != first.model.identity:
                raise StartupError(
                    f"Rank {rank} and rank 0 differ in tokenizer or dtype; give every node the "
                    f"same files and the same --dtype."
                )
        self._members.declare_ready()
        return first


@dataclass
class _RelayedStep:
    leader: MultiprocExecutor
    output: StepResult | None = None

    def done(self) -> bool:
        if self.output is None:
            self.leader.check()
        return self.output is not None

    def result(self) -> StepResult:
        while self.output is None:
            self.leader.hear(timeout=None)
        return self.output

"""A rank's step loop. Every rank gets every plan, in one order, and decides nothing itself.

A stage that is not last runs its layers, starts sending their output on, and turns to the next
plan at once. That is all it takes for stages to overlap: the scheduler keeps several plans over
disjoint requests in flight. Only the last stage samples, so each result goes back through the
executor to the earlier stages, ahead of any plan that needs it.

Under data-parallel attention a rank runs its own part of the plan, and the executor joins the
parts' results.
"""

from collections import deque
from queue import Empty, Queue

import torch.distributed as dist

from gpu_worker.batch.dp_metadata import DPMetadata
from gpu_worker.distributed.group import Group
from gpu_worker.distributed.plan_parts import part_of
from gpu_worker.engine import LaunchedStep
from gpu_worker.multiproc.adapter_calls import AdapterCallServer
from gpu_worker.multiproc.channel import Channel
from gpu_worker.multiproc.image_calls import ImageCallServer
from gpu_worker.multiproc.kv_calls import KVCallServer
from gpu_worker.runner.model_runner import ForwardPass, ModelRunner
from octavo_core.pb import internal_pb2 as pb
from octavo_core.pb.ranks_pb2 import KVCall, RankMessage
from octavo_core.protocol import codec
from octavo_core.protocol.plan import Plan, StepResult

_BUSY_POLL_SECONDS = 0.0001  # blocking on a step instead would leave the next plan unlaunched


class RankLoop:
    def __init__(
        self, runner: ModelRunner, group: Group, channel: Channel, kv_queries: Queue[KVCall]
    ) -> None:
        self._runner, self._group, self._channel = runner, group, channel
        self._sampling: deque[LaunchedStep] = deque()  # on the last stage
        self._passed_on: deque[tuple[ForwardPass, list[dist.Work]]] = deque()  # on the others
        self._adapters = AdapterCallServer(runner.adapters, channel) if runner.adapters else None
        self._images = ImageCallServer(runner.images, channel) if runner.images else None
        connector = runner.kv_connector
        self._kv = KVCallServer(connector, channel, kv_queries) if connector else None

    def serve(self, inbox: Queue[RankMessage]) -> None:
        while True:
            self._report_finished()
            try:
                message = inbox.get(timeout=_BUSY_POLL_SECONDS if self._sampling else None)
            except Empty:
                continue
            if message.HasField("plan"):
                self._launch(codec.decode_plan(pb.Plan.FromString(message.plan)))
            elif message.HasField("result"):
                self._absorb(codec.decode_result(pb.StepResult.FromString(message.result)))
            elif message.HasField("adapter_call") and self._adapters:
                self._adapters.start(message.adapter_call)
            elif message.HasField("image_call") and self._images:
                self._images.start(message.image_call)
            elif message.HasField("kv_call") and self._kv:
                self._kv.run(message.kv_call)

    def _launch(self, plan: Plan) -> None:
        group, dp = self._group, None
        if group.dp_size > 1:
            dp = DPMetadata.of(plan, group.dp_size)
            plan = part_of(plan, group.dp_rank, group.dp_size)
        launched = self._runner.forward(plan, group.receive if group.pp_rank > 0 else None, dp)
        if group.pp_rank == group.pp_size - 1:
            self._sampling.append(self._runner.collect(launched))
        else:
            self._passed_on.append((launched, [group.send(part) for part in launched.outgoing]))

    def _report_finished(self) -> None:
        while self._sampling and self._sampling[0].done():
            result = self._sampling.popleft().result()
            if self._group.tp_rank == 0:  # the others have drawn the same tokens
                body = codec.encode_result(result).SerializeToString()
                self._channel.send(RankMessage(result=body))

    def _absorb(self, result: StepResult) -> None:
        launched, sends = self._passed_on.popleft()
        for send in sends:
            send.wait()
        drafting = self._runner.absorb(launched, result).draft_seconds - result.draft_seconds
        if drafting and self._group.leads:
            self._channel.send(RankMessage(draft_seconds=drafting))

"""An encoder's `Engine`. A plan holds whole prompts, so nothing is kept from one to the next."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.models.encoder import Encoder, EncoderBatch
from gpu_worker.platform.copies import Array, Event, to_host
from gpu_worker.platform.device import make_current
from gpu_worker.pooling.encoder_replay import EncoderReplay
from gpu_worker.pooling.output import by_entry
from gpu_worker.pooling.pooler import Pooler
from octavo_core.protocol.plan import Plan, StepResult
from octavo_core.protocol.replica import ReplicaSpec


@dataclass(frozen=True, slots=True, eq=False)
class EncoderStep:
    """A `LaunchedStep`."""

    number: int
    vectors: Array  # [entries, dimensions]: a copy in flight, until `end`
    previous_end: Event
    start: Event
    end: Event

    def done(self) -> bool:
        return self.end.reached()

    def result(self) -> StepResult:
        self.end.wait()
        pooled, errors = by_entry(range(len(self.vectors)), self.vectors)
        return StepResult.without_tokens(
            self.number,
            len(self.vectors),
            pooled=pooled,
            errors=errors,
            device_seconds=self.end.seconds_since(self.start),
            idle_seconds=self.start.seconds_since(self.previous_end),
        )


class EncoderRunner:
    adapters = images = kv_connector = None

    def __init__(
        self, spec: ReplicaSpec, tokenizer_bundle: bytes, model: Encoder, pooler: Pooler
    ) -> None:
        self.spec = spec
        self.tokenizer_bundle = tokenizer_bundle
        self._model, self._pooler, self._device = model, pooler, model.device
        self._last_end = Event(self._device)
        self.replay_with(None)

    @torch.inference_mode()
    def replay_with(self, launcher: Launcher | None) -> None:
        """Record the step that all later plans replay. With None, they run eagerly."""
        model, first_only = self._model, self._pooler.first_token_only
        self._forward: Callable[[EncoderBatch], Tensor] = (
            EncoderReplay(model, launcher, self.spec, first_only)
            if launcher
            else partial(model.forward, first_only=first_only)
        )

    @torch.inference_mode()
    def launch(self, plan: Plan) -> EncoderStep:
        """It only queues work on a GPU, so the next plan can be launched while this one runs."""
        make_current(self._device)
        previous_end, start = self._last_end, Event(self._device)
        vectors = self._compute(plan) if len(plan.rows) else np.zeros((0, 0), np.float32)
        self._last_end = Event(self._device)
        return EncoderStep(plan.number, vectors, previous_end, start, self._last_end)

    def _compute(self, plan: Plan) -> Array:
        by_row, pooler = {request.row: request for request in plan.new_requests}, self._pooler
        hidden = self._forward(self._model.batch([by_row[row] for row in plan.rows.tolist()]))
        if pooler.first_token_only:
            return to_host(pooler.project(hidden))
        return to_host(pooler(hidden, plan.counts))

    def check(self) -> None:
        """Nothing of it can break while it is idle."""

    def close(self) -> None:
        """Let go of the weights, even if someone still holds the runner."""
        if hasattr(self, "_model"):
            self._last_end.wait()
            del self._model, self._pooler, self._forward
            torch.cuda.empty_cache()

"""One step of one model, from the request table to the tokens written back to it.

It is plain Python over `Ops` that never waits for the device. So it can run as it is, be captured
in a CUDA graph, or be recorded for C to replay.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from torch import Tensor

from gpu_worker.batch.layout import Layout
from gpu_worker.batch.request_table import RequestTable
from gpu_worker.kernels.forward_batch import ForwardBatch, ImageTokens
from gpu_worker.kernels.ops import Ops
from gpu_worker.kernels.step import BatchTensors, Requests, Samples
from gpu_worker.kv_cache.spec import LayerCache
from gpu_worker.lora.slots import LoRASlots
from gpu_worker.models.model import AdaptableModel, ForwardOutput, Model


class StepOutput(NamedTuple):
    """Both may have more rows than the batch has, and the next step may overwrite them."""

    states: ForwardOutput
    logits: Tensor | None  # by sample, as choosing left them


# Runs a step on the inputs that were last uploaded.
RunStep = Callable[[], StepOutput]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Step:
    model: Model
    caches: Sequence[LayerCache]
    table: RequestTable
    ops: Ops
    aux_layers: Sequence[int] = ()
    drafting: bool = False  # the model is a draft model
    ngrams: bool = False  # the step fills its own places for drafts
    lora: LoRASlots | None = None  # those that the model was loaded with

    def __call__(
        self,
        layout: Layout,
        incoming: Tensor | None,
        images: ImageTokens | None = None,
        samples_only: bool = False,
    ) -> StepOutput:
        """If `samples_only`, the hidden states that it gives may be just those of its samples."""
        inputs = self.table.inputs
        requests, tensors = inputs.requests(layout.num_requests), layout.empty_tensors(self.table)
        self.apply_writes()
        if self.ngrams and layout.max_decode_len > 1:
            self.ops.draft_ngrams(self.table.tensors, requests.rows, requests.drafts)
        self.build_batch(requests, tensors)
        batch = layout.batch(tensors, requests, images)
        if not (self.chooses and layout.num_samples):
            return StepOutput(self.forward(batch, incoming), None)
        samples = inputs.samples(layout.num_samples)
        if samples_only and not self.lora:  # adapters' tokens are sorted for the whole batch
            batch = replace(batch, sampled=samples.tokens)
        states = self.forward(batch, incoming)
        picked = samples_only and len(states.hidden) < layout.num_tokens
        gather = self.drafting or (bool(layout.prefill_lens) and not picked)
        return StepOutput(states, self.choose(states.hidden, samples, gather))

    @property
    def chooses(self) -> bool:
        return self.model.last_stage and self.table.generates

    def apply_writes(self) -> None:
        self.ops.apply_writes(self.table.memory, self.table.inputs.writes)

    def build_batch(self, requests: Requests, out: BatchTensors) -> None:
        tensors = self.table.unshifted if self.drafting else self.table.tensors
        self.ops.build_batch(tensors, self.table.block_size, requests, out, self.drafting)

    def forward(self, batch: ForwardBatch, incoming: Tensor | None) -> ForwardOutput:
        if self.lora:
            batch = self.lora.sort_batch(self.table.adapter_slots, batch)
        return self.model.forward(batch, self.caches, incoming, self.aux_layers)

    def logits(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """`tokens` says which of the last batch each row of `hidden` belongs to."""
        if not self.lora:
            return self.model.logits(hidden)
        return cast(AdaptableModel, self.model).logits(hidden, self.lora.sort_picked(tokens))

    def choose(self, hidden: Tensor, samples: Samples, gather: bool) -> Tensor | None:
        """Returns the logits. Unless `gather`, every token has a sample."""
        table = self.table
        picked = self.ops.embed(hidden, samples.tokens) if gather else hidden
        logits = self.logits(picked, samples.tokens)
        self.ops.choose(
            logits, table.tensors, table.settings, samples, table.results, None, self.drafting
        )
        return logits

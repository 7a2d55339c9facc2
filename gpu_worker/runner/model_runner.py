"""The model runner: everything between a `Plan` and a `StepResult`.

A plan is `forward`, then `collect`. Both only queue work on the device and read nothing back, so
the next plan can be launched while this one runs. The one exception is sampling under a grammar.
Mostly that work is one upload, one replay for each step, and one download.

In a pipeline every stage runs `forward`, the last one collects, and the others `absorb` its result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.dp_metadata import DPMetadata
from gpu_worker.batch.layout import Layout, ragged
from gpu_worker.batch.request_table import RequestTable, RowState
from gpu_worker.batch.step_inputs import StepInputs
from gpu_worker.distributed.group import Receive
from gpu_worker.engine import ImageStore, LaunchedStep
from gpu_worker.forward.cuda_graph import GraphCapture
from gpu_worker.forward.model_forward import ModelForward
from gpu_worker.forward.step import RunStep
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kv_connector.connector import RankConnector
from gpu_worker.lora.adapter import Adapter
from gpu_worker.lora.store import HostStore
from gpu_worker.models.model import ForwardOutput
from gpu_worker.platform.copies import Array, Event, to_device
from gpu_worker.platform.device import make_current
from gpu_worker.runner.async_output import AsyncOutput, Timeline
from gpu_worker.runner.image_inputs import ImageInputs, StepImages
from gpu_worker.runner.plan_checks import check_plan
from gpu_worker.runner.state_copies import clear_states, restore_states, save_states
from gpu_worker.sampling.grammar_bitmask import GrammarMasks, GrammarOutcome
from gpu_worker.sampling.logprobs import LogprobsReporter
from gpu_worker.sampling.sampler import Sampler
from gpu_worker.speculation.speculator import Drafts, Speculator
from octavo_core.protocol.plan import Plan, StateCopy, StepResult
from octavo_core.protocol.replica import ReplicaSpec


@dataclass(slots=True, eq=False)
class ForwardPass:
    """A plan whose steps have been launched."""

    number: int
    inputs: StepInputs
    states: ForwardOutput  # of its last step; on the last stage, padded, or only the samples'
    drafts: Drafts | None
    grammars: GrammarOutcome
    timeline: Timeline
    images: StepImages | None

    @property
    def outgoing(self) -> list[Tensor]:
        """What the next stage receives, in order."""
        hidden = [self.states.hidden, *self.states.aux] if len(self.inputs.rows) else []
        hidden += [self.images.tokens.embeddings] if self.images else []
        shared = self.drafts.shared if self.drafts else None
        return hidden if shared is None else [shared, *hidden]


class ModelRunner:
    def __init__(
        self,
        *,
        spec: ReplicaSpec,
        tokenizer_bundle: bytes,
        request_table: RequestTable,
        model_forward: ModelForward,
        speculator: Speculator,
        masks: GrammarMasks,
        image_inputs: ImageInputs | None = None,
    ) -> None:
        self.spec = spec
        self.tokenizer_bundle = tokenizer_bundle
        self.request_table = request_table
        self.model_forward = model_forward
        self.lora = model_forward.lora
        self.speculator = speculator
        self.image_inputs = image_inputs
        self.adapters: HostStore[Adapter] | None = None
        self.images: ImageStore | None = None
        self.kv_connector: RankConnector | None = None
        self._sampler = Sampler(request_table, spec.model.vocab_size)
        self._masks = masks
        self._logprobs = LogprobsReporter(
            request_table, model_forward.logits, spec.model.vocab_size
        )
        last_stage = model_forward.model.last_stage
        self._row_states: list[RowState] = [self._masks, self._logprobs] if last_stage else []
        self._inputs: StepInputs | None = None  # of the last plan
        self._last_end = Event(request_table.device)

    def launch(self, plan: Plan) -> LaunchedStep:
        return self.collect(self.forward(plan))

    @torch.inference_mode()
    def forward(
        self, plan: Plan, receive: Receive | None = None, dp: DPMetadata | None = None
    ) -> ForwardPass:
        """Apply a plan and run its steps. Later stages must pass `receive`.

        Attention ranks must pass `dp` with their parts of a plan, unless all parts are alike.
        """
        request_table, model_forward = self.request_table, self.model_forward
        make_current(request_table.device)
        self._apply(plan)
        encoding = self.image_inputs.apply(plan) if self.image_inputs else None
        computes = bool(len(plan.rows) or dp)
        grammars = GrammarOutcome(tasks=self._masks.release_matchers(plan, computes))

        masked = self._masks.constrain(plan.rows)
        drafting = Event(request_table.device) if np.count_nonzero((dp or plan).drafts) else None
        drafts = self.speculator.draft(plan, receive, masked, dp) if drafting else None
        inputs = self._inputs_of(plan, drafts.places if drafts else plan.drafts, dp)
        received = self._receive(receive, inputs) if receive and len(plan.rows) else None
        images = self.image_inputs.of_step(inputs, receive) if self.image_inputs else None
        prepare = partial(self._prepare, received, images)
        run_step = prepare(inputs.layout, inputs.steps - 1) if computes and not masked else None

        # To the device, the host's work so far is idle time, as is waiting for the stage before.
        drafted = Event(request_table.device)
        start = drafting if drafting and drafts and not receive else drafted
        if run_step:
            states = self._run(run_step, inputs, received, plan.saves)
        elif masked:
            states = self._run_masked(prepare, inputs, received, grammars, plan.saves)
        else:  # the plan only releases rows
            request_table.flush()
            states = ForwardOutput(model_forward.blank_hidden(0))
        inputs.advance(request_table)
        if self.kv_connector:
            self.kv_connector.after_launch(plan)

        timeline = Timeline(self._last_end, start, drafted, drafted, encoding)
        if not model_forward.model.last_stage:  # they are sent later, and a replay reuses them
            states = states.copy_of_first(inputs.layout.num_tokens)
            self._finish(timeline)
        return ForwardPass(plan.number, inputs, states, drafts, grammars, timeline, images)

    def _apply(self, plan: Plan) -> None:
        check_plan(plan, self.spec)
        self.request_table.apply(plan)
        self.request_table.check_room(plan.rows, plan.counts * plan.steps + plan.drafts)
        restore_states(self.model_forward.pool, plan.restores)
        if self.kv_connector:
            clear_states(self.model_forward.pool, plan)  # since snapshots may leave the pool
            self.kv_connector.before_launch(plan)
        for load in plan.adapter_loads:
            assert self.lora is not None
            self.lora.load(load.slot, load.digest)
        self.speculator.track(plan)
        if plan.new_requests:
            self._sampler.admit(plan.new_requests)
        self._masks.start_tasks(plan)
        for part in self._row_states:
            for row in self.request_table.released_by(plan):
                part.release(row)
            for new_request in plan.new_requests:
                part.admit(new_request)

    def _inputs_of(self, plan: Plan, places: Array, dp: DPMetadata | None) -> StepInputs:
        envelope = dp.envelope() if dp else None
        if not (self._inputs and self._inputs.reusable_for(plan, places, envelope)):
            self._inputs = StepInputs(plan, places, self.request_table, envelope)
        return self._inputs

    def _receive(self, receive: Receive, inputs: StepInputs) -> ForwardOutput:
        model_forward, tokens = self.model_forward, inputs.layout.num_tokens
        first = model_forward.model.layer_indices.start
        count = 1 + sum(layer < first for layer in self.speculator.aux_layers)
        hidden, *aux = parts = [model_forward.blank_hidden(tokens) for _ in range(count)]
        for part in parts:
            receive(part)
        return ForwardOutput(hidden, tuple(aux))

    def _prepare(
        self, received: ForwardOutput | None, images: StepImages | None, layout: Layout, growth: int
    ) -> RunStep:
        incoming = received.hidden if received else None
        if images:
            return self.model_forward.prepare_with_images(layout, incoming, images.tokens)
        reads_hidden = self._logprobs.scores_prompts or self.speculator.drafter is not None
        return self.model_forward.prepare(layout, incoming, growth, samples_only=not reads_hidden)

    def _run(
        self,
        run_step: RunStep,
        inputs: StepInputs,
        received: ForwardOutput | None,
        saves: Sequence[StateCopy],
    ) -> ForwardOutput:
        for step in range(inputs.steps):
            states = run_step().states.after(received)
            save_states(self.model_forward.pool, saves, step)
            if self.model_forward.model.last_stage and len(inputs.rows):
                self.speculator.observe(inputs, states)
        return states

    def _run_masked(
        self,
        prepare: Callable[[Layout, int], RunStep],
        inputs: StepInputs,
        received: ForwardOutput | None,
        grammars: GrammarOutcome,
        saves: Sequence[StateCopy],
    ) -> ForwardOutput:
        """Each step stops at its logits, and its tokens are chosen once the masks are built."""
        layout = inputs.layout.without_choices(self.request_table)
        for step in range(inputs.steps):
            if not (newest := self._masks.fetch_newest(inputs)):  # they are amid their prompts
                return self._run(prepare(inputs.layout, inputs.steps - 1), inputs, received, saves)
            states, logits = prepare(layout, step)()
            assert logits is not None
            save_states(self.model_forward.pool, saves, step)
            self._masks.choose(logits, inputs, newest, step, grammars)
            self.speculator.observe(inputs, states.after(received))
        return states

    def collect(self, forward: ForwardPass) -> LaunchedStep:
        """Start copying a plan's results back. Call it before the next `forward`."""
        inputs = forward.inputs
        output = AsyncOutput(
            number=forward.number,
            request_table=self.request_table,
            inputs=inputs,
            timeline=forward.timeline,
            token_ids=inputs.download_tokens(),
            logprobs=self._logprobs.of_outputs(inputs),
            prompt_logprobs=self._logprobs.of_prompts(forward.states.hidden, inputs),
            grammars=forward.grammars,
            images=forward.images,
        )
        self._finish(forward.timeline)
        return output

    def _finish(self, timeline: Timeline) -> None:
        timeline.end = self._last_end = Event(self.request_table.device)

    @torch.inference_mode()
    def absorb(self, forward: ForwardPass, result: StepResult) -> StepResult:
        """On a stage that does not sample, learn what was sampled. Adds this stage's seconds."""
        request_table, inputs = self.request_table, forward.inputs
        # A later plan may already have given a row to another request.
        counts = result.counts * (request_table.generations[inputs.rows] == inputs.generations)
        owners, offsets = ragged(result.counts)
        kept = counts[owners] > 0
        if kept.any():
            accepted = np.maximum(counts - 1, 0).astype(np.int32)
            arrays = [result.token_ids[kept], inputs.rows, accepted]
            token_ids, rows, device_accepted = to_device(arrays, request_table.device)
            request_table.write(inputs.rows[owners[kept]], offsets[kept], token_ids)
            request_table.computed.index_add_(0, rows, device_accepted)
            request_table.record_accepted(inputs.rows, inputs.generations, inputs.drafts, accepted)
        forward.timeline.end.wait()
        return replace(
            result,
            device_seconds=result.device_seconds + forward.timeline.device_seconds,
            draft_seconds=result.draft_seconds + forward.timeline.draft_seconds,
        )

    @torch.inference_mode()
    def capture(self, record: GraphCapture) -> None:
        """Record the graphs that small steps will replay from now on."""
        self.model_forward.capture(
            record, 1 + self.spec.spec_tokens, self.spec.max_num_batched_tokens
        )
        self.speculator.capture(record)

    @torch.inference_mode()
    def record(self, launcher: Launcher) -> None:
        """`capture` for a CPU: record the native calls that every step will replay from now on."""
        self.model_forward.record(launcher, self.spec.max_num_batched_tokens)
        self.speculator.record(launcher)

    def check(self) -> None:
        """One rank has no peer to lose, so it cannot break while idle."""

    def close(self) -> None:
        """Let go of the weights and the pool, even if someone still holds the runner."""
        if not hasattr(self, "request_table"):
            return
        self._masks.close()
        self._last_end.wait()
        if self.kv_connector:
            self.kv_connector.close()
            self.kv_connector = None
        if self.adapters:
            self.adapters.close()
            self.adapters = None
        del (
            self.request_table,
            self.model_forward,
            self.lora,
            self.speculator,
            self.image_inputs,
            self._sampler,
            self._masks,
            self._logprobs,
            self._row_states,
            self._inputs,
        )
        torch.cuda.empty_cache()

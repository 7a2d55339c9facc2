"""The model runner: everything between a `Plan` and a `StepResult`.

A step is `forward`, then `sample`. Both only queue work on the device and read nothing back, so
the next step can be launched while this one runs. The one exception is sampling under a grammar.
On a CPU one native call usually does both, and `sample` only finds the tokens already chosen.

In a pipeline every stage runs `forward`, the last one samples, and the others `absorb` its result.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.layout import ragged
from gpu_worker.batch.request_table import RequestTable, RowState
from gpu_worker.batch.step_inputs import StepInputs
from gpu_worker.engine import LaunchedStep
from gpu_worker.forward.cuda_graph import GraphCapture
from gpu_worker.forward.model_forward import ModelForward
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.models.model import ForwardOutput
from gpu_worker.platform.copies import Array, Event, to_device, to_host
from gpu_worker.platform.device import make_current
from gpu_worker.platform.openmp import serial_pytorch
from gpu_worker.runner.async_output import AsyncOutput, JoinedOutput, Timeline
from gpu_worker.sampling.grammar_bitmask import GrammarCompiler, GrammarMasks, NewestTokens
from gpu_worker.sampling.logprobs import LogprobsReporter
from gpu_worker.sampling.sampler import Sampler
from gpu_worker.speculation.speculator import Drafts, Speculator
from octavo_core.protocol.plan import Plan, StepResult
from octavo_core.protocol.replica import ReplicaSpec

# Fills a tensor with the next one that the stage before has sent.
Receive = Callable[[Tensor], None]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class ForwardPass:
    """A forward pass that has been launched."""

    number: int
    inputs: StepInputs
    output: ForwardOutput
    token_ids: Array | None  # by sample, if a native replay has chosen them
    drafts: Drafts | None
    newest: NewestTokens | None
    timeline: Timeline

    @property
    def outgoing(self) -> list[Tensor]:
        """What the next stage receives, in order."""
        hidden = [self.output.hidden] if len(self.inputs.rows) else []
        return [self.drafts.token_ids, *hidden] if self.drafts else hidden


class ModelRunner:
    def __init__(
        self,
        *,
        spec: ReplicaSpec,
        tokenizer_bundle: bytes,
        request_table: RequestTable,
        model_forward: ModelForward,
        sampler: Sampler,
        speculator: Speculator,
        grammars: GrammarCompiler,
    ) -> None:
        self.spec = spec
        self.tokenizer_bundle = tokenizer_bundle
        self.request_table = request_table
        self.model_forward = model_forward
        self.speculator = speculator
        self._sampler = sampler
        self._grammars = grammars
        self._masks = GrammarMasks(request_table, grammars, spec.spec_tokens)
        self._logprobs = LogprobsReporter(request_table, model_forward.model)
        self._row_states: list[RowState] = [sampler]
        if model_forward.model.last_stage:
            self._row_states += [self._masks, self._logprobs]
        self._last_end = Event(request_table.device)

    def launch(self, plan: Plan) -> LaunchedStep:
        outputs = [self.sample(self.forward(plan))]
        if plan.steps == 1:
            return outputs[0]
        none = plan.rows[:0]
        blocks = dict.fromkeys(("block_groups", "block_rows", "block_columns", "block_ids"), none)
        again = replace(plan, released_rows=none, new_requests=(), **blocks)  # type: ignore[arg-type]
        outputs += [self.sample(self.forward(again)) for _ in range(plan.steps - 1)]
        return JoinedOutput(outputs)

    @torch.inference_mode()
    def forward(self, plan: Plan, receive: Receive | None = None) -> ForwardPass:
        """Apply a plan and run the model over its batch. Later stages must pass `receive`."""
        request_table, last_stage = self.request_table, self.model_forward.model.last_stage
        make_current(request_table.device)
        start = Event(request_table.device)
        self._apply(plan)

        drafts = self.speculator.draft(plan, receive)
        drafted = Event(request_table.device) if drafts else start
        inputs = StepInputs(plan, drafts.places if drafts else plan.drafts, request_table)
        newest = self._masks.fetch_newest(inputs)

        incoming = None
        if receive and len(plan.rows):
            receive(incoming := self.model_forward.blank_hidden(inputs.layout.num_tokens))
            start = drafted = Event(incoming.device)  # waiting for the stage before is idle time
        output, token_ids = self._run_model(inputs, incoming, masked=newest is not None)
        request_table.advance(inputs.rows, inputs.counts, inputs.drafts)

        timeline = Timeline(self._last_end, start, drafted, end=drafted)
        if not last_stage:
            output = ForwardOutput(output.hidden.clone())  # sent later, and a replay reuses it
            self._finish(timeline)
        return ForwardPass(
            number=plan.number,
            inputs=inputs,
            output=output,
            token_ids=token_ids,
            drafts=drafts,
            newest=newest,
            timeline=timeline,
        )

    def _run_model(
        self, inputs: StepInputs, incoming: Tensor | None, masked: bool
    ) -> tuple[ForwardOutput, Array | None]:
        """A native replay goes on to choose the tokens, unless the host must see the logits."""
        model_forward, rows = self.model_forward, inputs.rows
        if not len(rows):  # the plan only releases rows
            return ForwardOutput(model_forward.blank_hidden(0)), None
        replay = model_forward.replay if model_forward.model.last_stage else None
        if not replay or masked or self._logprobs.wanted(rows) or self._sampler.has_biases(rows):
            return model_forward.run(inputs.layout, incoming), None
        return replay.run_and_choose(inputs.layout, incoming, inputs.sampled_tokens())

    def _apply(self, plan: Plan) -> None:
        _check_ids(plan, self.spec)
        self.request_table.apply(plan)
        self.speculator.track(plan)
        for part in self._row_states:
            for row in plan.released_rows.tolist():
                part.release(row)
            for new_request in plan.new_requests:
                part.admit(new_request)

    @torch.inference_mode()
    def sample(self, forward: ForwardPass) -> AsyncOutput:
        """Choose the pass's tokens, check its drafts, and start copying the results back."""
        inputs = forward.inputs
        no_drafts = np.zeros(len(inputs.counts), np.int32)
        output = AsyncOutput(
            number=forward.number,
            request_table=self.request_table,
            inputs=inputs,
            timeline=forward.timeline,
            proposed=no_drafts,
            accepted=no_drafts,
            prompt_logprobs=self._logprobs.of_prompts(forward.output.hidden, inputs),
        )
        accepted = None
        if inputs.samples.any():
            token_ids = self._choose_tokens(forward, output)
            if forward.drafts:
                proposed, accepted = self.speculator.verify(forward.drafts, inputs, token_ids)
                output.proposed, output.accepted = to_host(proposed), to_host(accepted)
        if len(inputs.rows):
            self.speculator.observe(inputs, forward.output, accepted)
        self._finish(forward.timeline)
        return output

    def _choose_tokens(self, forward: ForwardPass, output: AsyncOutput) -> Tensor:
        if forward.token_ids is not None:
            output.token_ids = forward.token_ids
            return torch.from_numpy(forward.token_ids)
        with serial_pytorch() if self.model_forward.replay else nullcontext():
            return self._choose_from_logits(forward, output)

    def _choose_from_logits(self, forward: ForwardPass, output: AsyncOutput) -> Tensor:
        inputs, logits = forward.inputs, self._logits(forward)
        distributions = self._logprobs.keep(logits, inputs)
        if forward.newest:
            output.errors = self._masks.apply(logits, inputs, forward.newest)
        rows = inputs.rows[inputs.sample_entries]
        token_ids = self._sampler.choose(logits, rows, inputs.sample_offsets)
        output.token_ids = to_host(token_ids)
        if distributions:
            output.logprobs = distributions.report(token_ids)
        return token_ids

    def _logits(self, forward: ForwardPass) -> Tensor:
        hidden, tokens = forward.output.hidden, forward.inputs.sampled_tokens()
        if len(tokens) < len(hidden):
            [index] = to_device([tokens], hidden.device)
            hidden = hidden[index]
        return self.model_forward.model.logits(hidden)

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
    def record(self, ops: NativeOps) -> None:
        """`capture` for a CPU: record the native calls that every step will replay from now on."""
        width, budget = 1 + self.spec.spec_tokens, self.spec.max_num_batched_tokens
        self.model_forward.record(ops, self._sampler.settings, width, budget)
        self.speculator.record(ops)

    def check(self) -> None:
        """One rank has no peer to lose, so it cannot break while idle."""

    def close(self) -> None:
        """Let go of the weights and the pool, even if someone still holds the runner."""
        if not hasattr(self, "request_table"):
            return
        self._grammars.close()
        self._last_end.wait()
        del (
            self.request_table,
            self.model_forward,
            self.speculator,
            self._sampler,
            self._masks,
            self._logprobs,
            self._row_states,
        )
        torch.cuda.empty_cache()


def _check_ids(plan: Plan, spec: ReplicaSpec) -> None:
    """Kernels use these as addresses, unchecked."""
    limits = [(plan.block_ids, spec.num_blocks, "block")]
    limits += [(new.token_ids, spec.model.vocab_size, "token") for new in plan.new_requests]
    for ids, limit, kind in limits:
        if len(ids) and not 0 <= ids.min() <= ids.max() < limit:
            raise ValueError(f"Plan {plan.number} holds a {kind} id that is not below {limit}")

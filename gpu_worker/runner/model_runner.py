"""The runner: everything between a `Plan` and a `StepResult`.

A step is `forward`, then `sample`. Both only queue work on the device and read nothing back, so
the next step can be launched while this one runs. The one exception is sampling under a grammar.

In a pipeline every stage runs `forward`, the last one samples, and the others `absorb` its result.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.layout import ragged
from gpu_worker.batch.request_table import Rows
from gpu_worker.batch.step_inputs import Entries
from gpu_worker.forward.cuda_graph import Recorder
from gpu_worker.forward.model_forward import Executor
from gpu_worker.platform.copies import Mark, download, upload
from gpu_worker.platform.device import make_current
from gpu_worker.runner.async_output import Outcome, Timeline
from gpu_worker.sampling.grammar_bitmask import GrammarCompiler, GrammarMasks, Tails
from gpu_worker.sampling.logprobs import LogprobsReporter
from gpu_worker.sampling.sampler import Sampler
from gpu_worker.speculation.speculator import Drafts, Speculator
from octavo_core.protocol.plan import Plan, StepResult
from octavo_core.protocol.replica import ReplicaSpec

# Fills a tensor with the next one that the stage before has sent.
Receive = Callable[[Tensor], None]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Pass:
    """A forward pass that has been launched."""

    number: int
    entries: Entries
    hidden: Tensor  # [tokens, hidden]
    drafts: Drafts | None
    tails: Tails | None
    timeline: Timeline

    @property
    def outgoing(self) -> list[Tensor]:
        """What the next stage receives, in order."""
        return [self.drafts.token_ids, self.hidden] if self.drafts else [self.hidden]


class Runner:
    def __init__(
        self,
        *,
        spec: ReplicaSpec,
        tokenizer_bundle: bytes,
        tables: Rows,
        executor: Executor,
        sampler: Sampler,
        speculator: Speculator,
        grammars: GrammarCompiler,
    ) -> None:
        self.spec = spec
        self.tokenizer_bundle = tokenizer_bundle
        self.tables = tables
        self.executor = executor
        self.speculator = speculator
        self._sampler = sampler
        self._grammars = grammars
        self._masks = GrammarMasks(tables, grammars, spec.spec_tokens)
        self._logprobs = LogprobsReporter(tables, executor.model)
        self._last_end = Mark(tables.device)

    def launch(self, plan: Plan) -> Outcome:
        return self.sample(self.forward(plan))

    @torch.inference_mode()
    def forward(self, plan: Plan, receive: Receive | None = None) -> Pass:
        """Apply a plan and run the model over its batch. Later stages must pass `receive`."""
        tables, last_stage = self.tables, self.executor.model.last_stage
        make_current(tables.device)
        start = Mark(tables.device)
        self._apply(plan)

        drafts = self.speculator.draft(plan, receive)
        drafted = Mark(tables.device) if drafts else start
        entries = Entries(plan, drafts.places if drafts else plan.drafts, tables)
        tails = self._masks.fetch_tails(entries)

        incoming = None
        if receive:
            receive(incoming := self.executor.blank_hidden(entries.layout.num_tokens))
            start = drafted = Mark(tables.device)  # waiting for the stage before is idle time
        hidden = self.executor.run(entries.layout, incoming)
        tables.advance(entries.rows, entries.counts, entries.drafts)

        timeline = Timeline(self._last_end, start, drafted, end=drafted)
        if not last_stage:
            hidden = hidden.clone()  # it is sent later, and a graph reuses its output
            self._finish(timeline)
        return Pass(
            number=plan.number,
            entries=entries,
            hidden=hidden,
            drafts=drafts,
            tails=tails,
            timeline=timeline,
        )

    def _apply(self, plan: Plan) -> None:
        self.speculator.track(plan, fresh_blocks=self.tables.apply(plan))
        for admission in plan.admissions:
            self._sampler.admit(admission)
            if self.executor.model.last_stage:
                self._masks.admit(admission)
                self._logprobs.admit(admission)

    @torch.inference_mode()
    def sample(self, forward: Pass) -> Outcome:
        """Choose the pass's tokens, check its drafts, and start copying the results back."""
        entries = forward.entries
        no_drafts = np.zeros_like(entries.counts)
        outcome = Outcome(
            number=forward.number,
            tables=self.tables,
            entries=entries,
            timeline=forward.timeline,
            proposed=no_drafts,
            accepted=no_drafts,
            prompt_logprobs=self._logprobs.of_prompts(forward.hidden, entries),
        )
        if entries.samples.any():
            logits = self._logits(forward)
            distributions = self._logprobs.keep(logits, entries)
            if forward.tails:
                outcome.errors = self._masks.apply(logits, entries, forward.tails)
            rows = entries.rows[entries.sample_entries]
            token_ids = self._sampler.choose(logits, rows, entries.sample_offsets)
            outcome.token_ids = download(token_ids)
            if distributions:
                outcome.logprobs = distributions.report(token_ids)
            if forward.drafts:
                verdict = self.speculator.verify(forward.drafts, entries, token_ids)
                outcome.proposed, outcome.accepted = map(download, verdict)
        self._finish(forward.timeline)
        return outcome

    def _logits(self, forward: Pass) -> Tensor:
        hidden, tokens = forward.hidden, forward.entries.sampled_tokens()
        if len(tokens) < len(hidden):
            [index] = upload([tokens], hidden.device)
            hidden = hidden[index]
        return self.executor.model.logits(hidden)

    def _finish(self, timeline: Timeline) -> None:
        timeline.end = self._last_end = Mark(self.tables.device)

    @torch.inference_mode()
    def absorb(self, forward: Pass, result: StepResult) -> StepResult:
        """On a stage that does not sample, learn what was sampled. Adds this stage's seconds."""
        tables, entries = self.tables, forward.entries
        # A later plan may already have given a row to another request.
        counts = result.counts * (tables.tenancies[entries.rows] == entries.tenancies)
        owners, offsets = ragged(result.counts)
        kept = counts[owners] > 0
        if kept.any():
            accepted = np.maximum(counts - 1, 0).astype(np.int32)
            arrays = [result.token_ids[kept], entries.rows, accepted]
            token_ids, rows, device_accepted = upload(arrays, tables.device)
            tables.write(entries.rows[owners[kept]], offsets[kept], token_ids)
            tables.computed.index_add_(0, rows, device_accepted)
            tables.settle(entries.rows, entries.tenancies, entries.drafts, accepted)
        forward.timeline.end.wait()
        return replace(
            result,
            device_seconds=result.device_seconds + forward.timeline.device_seconds,
            draft_seconds=result.draft_seconds + forward.timeline.draft_seconds,
        )

    @torch.inference_mode()
    def capture(self, record: Recorder) -> None:
        """Record the graphs that small steps will replay from now on."""
        self.executor.capture(record, 1 + self.spec.spec_tokens, self.spec.max_num_batched_tokens)
        self.speculator.capture(record)

    def check(self) -> None:
        """One rank has no peer to lose, so it cannot break while idle."""

    def close(self) -> None:
        """Let go of the weights and the pool, even if someone still holds the runner."""
        if not hasattr(self, "tables"):
            return
        self._grammars.close()
        self._last_end.wait()
        del self.tables, self.executor, self.speculator, self._sampler, self._masks, self._logprobs
        torch.cuda.empty_cache()

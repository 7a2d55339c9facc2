"""Grammar masks: which tokens a constrained request may choose next.

llguidance runs on the host and must see each token before it can allow the next, while the host
is a step ahead of the device. So a step starts by copying the constrained rows' newest tokens
back, and runs as far as its logits behind that copy. The masks are built meanwhile, and only the
choice of tokens waits for them.

One rank of a tensor group has the matchers and sends its masks to the others. So they agree,
although what is deferred or fails goes by the time that a mask has taken.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from llguidance.numpy import allocate_token_bitmask
from torch import Tensor

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.batch.step_inputs import StepInputs
from gpu_worker.distributed.group import Group
from gpu_worker.kernels.step import Bitmask, Samples
from gpu_worker.platform.copies import Array, Event, to_device, to_host
from gpu_worker.sampling.mask_builder import MaskBuilder, MaskJob
from gpu_worker.sampling.matchers import GrammarCompiler, Matcher, MatcherReport, Matchers
from octavo_core.protocol.plan import NewRequest, Plan


@dataclass(slots=True, eq=False)
class GrammarOutcome:
    """What a plan's result has to say of grammars."""

    # By entry and step of the plan, why its grammar allowed no token.
    errors: dict[tuple[int, int], str] = field(default_factory=dict)
    deferred: set[int] = field(default_factory=set)
    tasks: MatcherReport | None = None


@dataclass(slots=True, eq=False)
class _Constraint:
    matcher: Matcher
    seen: int  # the row's tokens that the matcher is past
    masks_ahead: bool


@dataclass(frozen=True, slots=True, eq=False)
class NewestTokens:
    """The newest tokens of a step's constrained entries, on their way to the host."""

    entries: Array  # [constrained]
    computed: Array  # [constrained]
    tokens: Array  # [constrained, 2 * width]: from the first that the matcher has not seen
    arrival: Event


def builds_masks(group: Group) -> bool:
    return group.tp_rank == 0 and group.pp_rank == group.pp_size - 1


class GrammarMasks:
    def __init__(
        self, request_table: RequestTable, compiler: GrammarCompiler, max_drafts: int, group: Group
    ) -> None:
        self._request_table = request_table
        self._compiler = compiler
        self._group = group
        self._builds = builds_masks(group)
        # What the row's last step may have produced, then this step's drafts.
        self._tail = np.arange(2 * (1 + max_drafts))
        self._constraints: dict[int, _Constraint] = {}
        self.matchers = Matchers(compiler)
        self._builder = MaskBuilder(torch.get_num_threads())

    def start_tasks(self, plan: Plan) -> None:
        """Call it before the plan's requests are admitted."""
        if plan.number == 0:  # from another scheduler
            self.matchers.release_all()
            self.matchers = Matchers(self._compiler)
        if self._builds:
            self.matchers.start(plan.matcher_tasks)

    def release_matchers(self, plan: Plan, computes: bool) -> MatcherReport | None:
        """Call it after they are admitted. A plan `computes` if any rank has entries in it."""
        if not self._builds:
            return None
        self.matchers.release(plan.released_matchers)
        return self.matchers.report(computes)

    def admit(self, new_request: NewRequest) -> None:
        self.release(new_request.row)
        if new_request.matcher or new_request.sampling.grammar:
            matcher, ahead = self.matchers.get(new_request.matcher), new_request.masks_ahead
            self._constraints[new_request.row] = _Constraint(
                matcher if ahead else matcher.copy(), len(new_request.token_ids), ahead
            )

    def release(self, row: int) -> None:
        self._constraints.pop(row, None)

    def close(self) -> None:
        self.matchers.release_all()
        self._builder.close()
        self._compiler.close()

    def constrain(self, rows: Array) -> bool:
        return bool(self._constraints) and not self._constraints.keys().isdisjoint(rows.tolist())

    def fetch_newest(self, inputs: StepInputs) -> NewestTokens | None:
        """Call it once the drafts are in the request table, and before the step."""
        chosen = np.flatnonzero(np.isin(inputs.rows, list(self._constraints)) & (inputs.spans > 0))
        if not len(chosen):
            return None
        request_table, host_rows = self._request_table, inputs.rows[chosen]
        request_table.flush()
        seen = np.array([self._constraints[row].seen for row in host_rows.tolist()])
        places = np.minimum(seen[:, None] + self._tail, request_table.max_len - 1)
        rows, columns = to_device([host_rows.astype(np.int64), places], request_table.device)
        computed, tokens = (
            request_table.computed[rows],
            request_table.tokens[rows[:, None], columns],
        )
        return NewestTokens(chosen, to_host(computed), to_host(tokens), Event(request_table.device))

    def choose(
        self,
        logits: Tensor,
        inputs: StepInputs,
        newest: NewestTokens,
        step: int,
        outcome: GrammarOutcome,
    ) -> None:
        """Finish a step that ran `without_choices`."""
        table, spans = self._request_table, inputs.spans[newest.entries]
        firsts = spans.cumsum() - spans
        words = allocate_token_bitmask(int(spans.sum()), self._compiler.vocab_size)
        if self._builds:
            jobs = self._build(inputs, newest, firsts.tolist(), words)
            for entry, job in zip(newest.entries.tolist(), jobs, strict=True):
                if job.deferred:
                    outcome.deferred.add(entry)
                elif error := job.matcher.error or job.draft_error:
                    outcome.errors[entry, step] = error
        starts = np.full(len(inputs.rows), -1, np.int32)
        starts[newest.entries] = firsts
        own = starts[inputs.sample_entries]
        indices = np.where(own < 0, own, own + inputs.sample_offsets)
        lines = dict(zip(Samples._fields, inputs.layout.samples, strict=True))
        lines["result_indices"] = lines["result_indices"] + step
        tensors = to_device([*lines.values(), indices, words], table.device)
        samples, bitmask = Samples(*tensors[:-2]), Bitmask(*tensors[-2:])
        self._group.broadcast(bitmask.words)
        logits = logits[: len(indices)]
        table.ops.choose(logits, table.tensors, table.settings, samples, table.results, bitmask)

    def _build(
        self, inputs: StepInputs, newest: NewestTokens, firsts: list[int], bitmask: Array
    ) -> list[MaskJob]:
        """The masks of the i-th constrained entry begin at firsts[i]."""
        newest.arrival.wait()
        bitmask[:] = 0  # where no matcher gets to, nothing is allowed
        jobs = []
        for index, (entry, first) in enumerate(zip(newest.entries.tolist(), firsts, strict=True)):
            constraint = self._constraints[int(inputs.rows[entry])]
            unseen = int(newest.computed[index] + inputs.counts[entry]) - constraint.seen
            constraint.seen += unseen
            tail = newest.tokens[index].tolist()
            tokens = [] if constraint.masks_ahead else tail[:unseen]
            drafts = tail[unseen : unseen + inputs.drafts[entry]]
            jobs.append(MaskJob(constraint.matcher, first, tokens, drafts))
        self._builder.build(jobs, bitmask)
        return jobs

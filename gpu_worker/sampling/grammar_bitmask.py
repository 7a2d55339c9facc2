"""Grammar masks: which tokens a constrained request may choose next.

llguidance runs on the host and must see each token before it can allow the next, while the host
is a step ahead of the device. So a step starts by copying the constrained rows' newest tokens
back, and runs as far as its logits behind that copy. The masks are built meanwhile, and only the
choice of tokens waits for them.
"""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from torch import Tensor

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.batch.step_inputs import StepInputs
from gpu_worker.kernels.step import Bitmask, Samples
from gpu_worker.platform.copies import Array, Event, to_device, to_host
from octavo_core.protocol.plan import NewRequest
from octavo_core.structured.grammar import grammar_tokenizer, new_matcher
from octavo_core.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class GrammarCompiler:
    """Compiling can take a second, so it runs in threads while the prompt is computed."""

    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, eos_ids: Sequence[int]
    ) -> None:
        self.vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="grammar")
        self._tokenizer: Future[LLTokenizer] | None = None
        if tokenizer is not None:
            self._tokenizer = self._threads.submit(
                grammar_tokenizer, tokenizer, vocab_size, tuple(eos_ids)
            )

    def start(self, grammar: str, output: list[int]) -> Future[LLMatcher]:
        """A matcher that has replayed the output from before a preemption or a failover."""
        return self._threads.submit(self._compile, grammar, output)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str, output: list[int]) -> LLMatcher:
        if self._tokenizer is None:
            raise ValueError("the model has no tokenizer")
        # Afresh for every request: copies of a matcher share a lexer, and so share its failures.
        matcher = new_matcher(self._tokenizer.result(), grammar)
        matcher.consume_tokens(output)
        return matcher


@dataclass(slots=True, eq=False)
class _Constraint:
    matcher: Future[LLMatcher]
    seen: int  # the row's tokens that the matcher is past


@dataclass(frozen=True, slots=True, eq=False)
class NewestTokens:
    """The newest tokens of a step's constrained entries, on their way to the host."""

    entries: Array  # [constrained]
    computed: Array  # [constrained]
    tokens: Array  # [constrained, 2 * width]: from the first that the matcher has not seen
    arrival: Event


@dataclass(frozen=True, slots=True, eq=False)
class _Cursor:
    """A matcher, the row of the bitmask that it fills next, and the drafts still ahead of it."""

    matcher: LLMatcher
    index: int
    drafts: list[int]


class GrammarMasks:
    def __init__(
        self, request_table: RequestTable, compiler: GrammarCompiler, max_drafts: int
    ) -> None:
        self._request_table = request_table
        self._compiler = compiler
        # What the row's last step may have produced, then this step's drafts.
        self._tail = np.arange(2 * (1 + max_drafts))
        self._constraints: dict[int, _Constraint] = {}
        self._workers = LLExecutor(torch.get_num_threads())

    def admit(self, new_request: NewRequest) -> None:
        row, grammar = new_request.row, new_request.sampling.grammar
        self.release(row)
        if grammar:
            matcher = self._compiler.start(
                grammar, new_request.token_ids[new_request.prompt_len :].tolist()
            )
            self._constraints[row] = _Constraint(matcher, len(new_request.token_ids))

    def release(self, row: int) -> None:
        if constraint := self._constraints.pop(row, None):
            constraint.matcher.cancel()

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
        self, logits: Tensor, inputs: StepInputs, newest: NewestTokens, step: int
    ) -> dict[int, str]:
        """Finish a step that ran `without_choices`. Returns the entries whose grammars broke."""
        table, spans = self._request_table, inputs.spans[newest.entries]
        firsts = spans.cumsum() - spans
        words, errors = self._build(inputs, newest, firsts.tolist(), int(spans.sum()))
        starts = np.full(len(inputs.rows), -1, np.int32)
        starts[newest.entries] = firsts
        own = starts[inputs.sample_entries]
        indices = np.where(own < 0, own, own + inputs.sample_offsets)
        lines = dict(zip(Samples._fields, inputs.layout.samples, strict=True))
        lines["result_indices"] = lines["result_indices"] + step
        tensors = to_device([*lines.values(), indices, words], table.device)
        samples, bitmask = Samples(*tensors[:-2]), Bitmask(*tensors[-2:])
        logits = logits[: len(indices)]
        table.ops.choose(logits, table.tensors, table.settings, samples, table.results, bitmask)
        return errors

    def _build(
        self, inputs: StepInputs, newest: NewestTokens, firsts: list[int], count: int
    ) -> tuple[Array, dict[int, str]]:
        """`count` masks, of which those of the i-th constrained entry begin at firsts[i]."""
        newest.arrival.wait()
        bitmask = allocate_token_bitmask(count, self._compiler.vocab_size)
        bitmask[:] = 0  # where no matcher gets to, nothing is allowed
        errors, lines, matchers = {}, [], {}
        for index, (entry, first) in enumerate(zip(newest.entries.tolist(), firsts, strict=True)):
            constraint = self._constraints[int(inputs.rows[entry])]
            if failure := constraint.matcher.exception():
                log.error("A grammar could not be compiled: %s", type(failure).__name__)
                errors[entry] = "the grammar could not be compiled for this model"
                continue
            unseen = int(newest.computed[index] + inputs.counts[entry]) - constraint.seen
            tail = newest.tokens[index].tolist()
            matchers[entry] = matcher = constraint.matcher.result()
            matcher.consume_tokens(tail[:unseen])
            constraint.seen += unseen
            lines.append(_Cursor(matcher, first, tail[unseen : unseen + inputs.drafts[entry]]))
        self._fill(bitmask, lines)
        for entry, matcher in matchers.items():
            if matcher.is_error():
                errors[entry] = f"the grammar failed: {matcher.get_error().splitlines()[0]:.200}"
        return bitmask, errors

    def _fill(self, bitmask: Array, lines: list[_Cursor]) -> None:
        """One round of masks for the known tokens, then one for each draft that they allow."""
        speculative = False
        while lines := [line for line in lines if not line.matcher.is_error()]:
            jobs = [(line.matcher, line.index) for line in lines]
            fill_next_token_bitmask_par(self._workers, jobs, bitmask)
            following = []
            for line in lines:
                if line.matcher.is_error():
                    bitmask[line.index] = 0
                elif line.drafts and _allows(bitmask[line.index], line.drafts[0]):
                    # Drafts go into a copy, for not every grammar can take a token back.
                    matcher = line.matcher if speculative else line.matcher.deep_copy()
                    matcher.consume_token(line.drafts[0])
                    following.append(_Cursor(matcher, line.index + 1, line.drafts[1:]))
            lines, speculative = following, True


def _allows(mask: Array, token: int) -> bool:
    return bool(mask[token // 32] >> (token % 32) & 1)

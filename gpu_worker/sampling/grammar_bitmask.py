"""Grammar masks: which tokens a constrained request may choose next.

llguidance runs on the host and must see each token before it can allow the next, while the host
is a step ahead of the device. So a step starts by copying the constrained rows' newest tokens
back, and launches its forward pass behind that copy. The masks are built while the pass runs, and
only sampling waits for them.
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

from gpu_worker.batch.layout import ragged
from gpu_worker.batch.request_table import RequestTable
from gpu_worker.batch.step_inputs import StepInputs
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

    inputs: Array  # [constrained]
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
        self._constrained = np.zeros(request_table.count, np.bool_)
        self._workers = LLExecutor(torch.get_num_threads())

    def admit(self, new_request: NewRequest) -> None:
        row, grammar = new_request.row, new_request.sampling.grammar
        self.release(row)
        self._constrained[row] = bool(grammar)
        if grammar:
            matcher = self._compiler.start(
                grammar, new_request.token_ids[new_request.prompt_len :].tolist()
            )
            self._constraints[row] = _Constraint(matcher, len(new_request.token_ids))

    def release(self, row: int) -> None:
        if constraint := self._constraints.pop(row, None):
            constraint.matcher.cancel()

    def fetch_newest(self, inputs: StepInputs) -> NewestTokens | None:
        """Call it once the drafts are in the request table, and before the forward pass."""
        chosen = np.flatnonzero(self._constrained[inputs.rows] & (inputs.samples > 0))
        if not len(chosen):
            return None
        request_table, host_rows = self._request_table, inputs.rows[chosen]
        seen = np.array([self._constraints[row].seen for row in host_rows.tolist()])
        places = np.minimum(seen[:, None] + self._tail, request_table.max_len - 1)
        rows, columns = to_device([host_rows, places], request_table.device)
        computed, tokens = (
            request_table.computed[rows],
            request_table.tokens[rows[:, None], columns],
        )
        return NewestTokens(chosen, to_host(computed), to_host(tokens), Event(request_table.device))

    def apply(self, logits: Tensor, inputs: StepInputs, newest: NewestTokens) -> dict[int, str]:
        """Forbid tokens in place. Returns the entries whose grammars have broken."""
        newest.arrival.wait()
        owners, offsets = ragged(inputs.samples[newest.inputs])
        bitmask = allocate_token_bitmask(len(owners), self._compiler.vocab_size)
        bitmask[:] = 0  # where no matcher gets to, nothing is allowed
        errors, lines, matchers = {}, [], {}
        firsts = np.flatnonzero(offsets == 0).tolist()
        for index, (entry, first) in enumerate(zip(newest.inputs.tolist(), firsts, strict=True)):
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
        _forbid(logits, inputs.first_samples[newest.inputs][owners] + offsets, bitmask)
        return errors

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


def _forbid(logits: Tensor, host_samples: Array, bitmask: Array) -> None:
    samples, words = to_device([host_samples, bitmask], logits.device)
    # Unpacked by the byte: as int32, each temporary would be as large as the logits, and the
    # profile run that sized the KV pool had no grammar.
    octets = words.view(torch.uint8)
    bits = torch.arange(8, dtype=torch.uint8, device=logits.device)
    forbidden = ((octets[:, :, None] >> bits) & 1 == 0).flatten(1)[:, : logits.shape[1]]
    logits[samples] = logits[samples].masked_fill_(forbidden, -torch.inf)

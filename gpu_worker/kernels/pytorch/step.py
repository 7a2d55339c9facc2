"""`StepOps` in PyTorch, a row at a time: the references for the two ends of a step.

They also serve where no faster backend does. They read values, so on a GPU they wait for it.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from gpu_worker.kernels.ops import SamplingMetadata
from gpu_worker.kernels.step import (
    LOOK_BACK,
    MAX_MATCH,
    NO_TOKEN,
    NOT_DRAFTED,
    REJECTED,
    SHORTEST_MATCH,
    BatchTensors,
    Bitmask,
    LogitSettings,
    Requests,
    Results,
    RowSettings,
    Samples,
    TableTensors,
    Writes,
)
from octavo_core.api.limits import MAX_LOGPROBS


class TorchStepOps(ABC):
    @abstractmethod
    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor: ...

    def apply_writes(self, memory: Tensor, writes: Writes) -> None:
        indices, words = writes.pairs[: int(writes.length)].T
        memory[indices] = words.int()
        writes.length.zero_()

    def draft_ngrams(self, table: TableTensors, rows: Tensor, wanted: Tensor) -> None:
        for row, most in zip(rows.tolist(), wanted.tolist(), strict=True):
            if most:
                known = int(table.computed[row]) + 1
                drafts = _continuation(table.tokens[row, :known], most)
                table.tokens[row, known : known + len(drafts)] = drafts
                table.drafted[row] = len(drafts)

    def build_batch(
        self,
        table: TableTensors,
        block_size: int,
        requests: Requests,
        out: BatchTensors,
        drafting: bool = False,
    ) -> None:
        rows, starts = requests.rows, requests.query_start_loc
        live, lens = rows != len(table.computed) - 1, starts.diff()
        firsts = table.computed[rows] + requests.offsets + table.drafted[rows] * drafting
        tokens = torch.arange(len(out.token_ids), dtype=torch.int32, device=rows.device)
        owners = (torch.searchsorted(starts, tokens, right=True) - 1).clamp(max=len(rows) - 1)
        real = live[owners] & (tokens < starts[-1])
        positions = (firsts[owners] + tokens - starts[owners]) * real
        blocks = table.block_tables[:, rows[owners], positions // block_size].long()

        out.token_ids.copy_(table.tokens[rows[owners], positions] * real)
        out.positions.copy_(positions + table.rope_shifts[rows[owners]] * real)
        out.seq_lens.copy_((firsts + lens) * live)
        out.slot_mappings.copy_(torch.where(real, blocks * block_size + positions % block_size, -1))
        out.block_tables.copy_(table.block_tables[:, rows, : out.block_tables.shape[2]])
        if not drafting:
            table.computed.index_add_(0, rows, (lens - requests.drafts) * live)

    def choose(
        self,
        logits: Tensor,
        table: TableTensors,
        settings: RowSettings,
        samples: Samples,
        results: Results,
        bitmask: Bitmask | None = None,
        drafting: bool = False,
    ) -> None:
        rows, by_row = samples.rows, settings.logits
        positions = table.computed[rows] + samples.offsets + (1 + table.drafted[rows]) * drafting
        asking = by_row.logprob_counts[rows].nonzero()[:, 0].tolist()
        logprobs = {sample: logits[sample].log_softmax(0) for sample in asking}
        for sample, row in enumerate(rows.tolist()):
            _adjust(logits[sample], table.tokens[row, : positions[sample]], _of_row(by_row, row))
            if bitmask and (index := int(bitmask.indices[sample])) >= 0:
                _apply_bitmask(logits[sample], bitmask.words[index])
        draws = {name: column[rows] for name, column in settings.draws._asdict().items()}
        metadata = SamplingMetadata(**draws, positions=positions - by_row.prompt_lens[rows])
        drawn = self.sample(logits, metadata)
        sound = logits.gather(1, drawn.long()[:, None])[:, 0].isfinite()
        chosen = torch.where(sound, drawn, NO_TOKEN).tolist()

        for first in samples.spans.nonzero()[:, 0].tolist():
            row, span = int(rows[first]), int(samples.spans[first])
            index = int(samples.result_indices[first])
            if drafting:
                _add_draft(table, row, chosen[first])
                continue
            outcome = _verify(table, row, chosen[first : first + span])
            results.token_ids[index : index + span] = torch.tensor(outcome)
            samples.result_indices[first] += 1
            for at, token in enumerate(outcome):
                if first in logprobs and token >= 0:
                    own = _of_row(by_row, row)
                    _report(logprobs[first + at], token, own, results.logprobs[index + at])


def _continuation(tokens: Tensor, most: int) -> Tensor:
    known = len(tokens)
    for length in range(min(MAX_MATCH, known - 1), SHORTEST_MATCH - 1, -1):
        earlier = tokens[:-1].unfold(0, length, 1)[-LOOK_BACK:].flip(0)  # the nearest first
        found = (earlier == tokens[-length:]).all(dim=1).nonzero()
        if len(found):
            count = most if length == MAX_MATCH else min(most, length - 1)
            return tokens[known - 1 - int(found[0]) :][:count].repeat(count)[:count]
    return tokens[:0]


def _of_row(settings: LogitSettings, row: int) -> LogitSettings:
    return LogitSettings(*(each[row] for each in settings))


def _adjust(logits: Tensor, history: Tensor, own: LogitSettings) -> None:
    output = history[own.prompt_lens :]
    if own.bias_counts:
        logits[own.bias_ids[: own.bias_counts]] += own.biases[: own.bias_counts]
    if len(history) < own.min_lens:
        logits[own.stop_ids[: own.stop_counts]] = -torch.inf
    for last, length in enumerate(own.bad_lens[: own.bad_counts].tolist()):
        start = own.bad_ids[last + 1 - length : last]
        if length and torch.equal(start, output[max(len(output) - len(start), 0) :]):
            logits[own.bad_ids[last]] = -torch.inf
    if own.restricted:
        _apply_bitmask(logits, own.allowed)
    if own.penalised:
        # Repetition counts the prompt and the output; frequency and presence, the output alone.
        repetition, frequency, presence = own.penalties
        produced, x = torch.bincount(output, minlength=len(logits))[history], logits[history]
        lowered = torch.where(x > 0, x / repetition, x * repetition)
        logits[history] = lowered - frequency * produced - presence * (produced > 0)


def _apply_bitmask(logits: Tensor, words: Tensor) -> None:
    bits = words[:, None] >> torch.arange(32, dtype=torch.int32, device=words.device) & 1
    logits.masked_fill_(bits.flatten()[: len(logits)] == 0, -torch.inf)


def _add_draft(table: TableTensors, row: int, token: int) -> None:
    position = int(table.computed[row] + 1 + table.drafted[row])
    if token != NO_TOKEN and position < table.tokens.shape[1]:
        table.tokens[row, position] = token
        table.drafted[row] += 1


def _verify(table: TableTensors, row: int, chosen: list[int]) -> list[int]:
    """Move the row past the drafts that stand, and give it its next input."""
    position, accepted = int(table.computed[row]), 0
    drafts = table.tokens[row, position:][: min(int(table.drafted[row]), len(chosen) - 1)].tolist()
    for draft, token, following in zip(drafts, chosen, chosen[1:], strict=False):
        if draft != token or following == NO_TOKEN:
            break
        accepted += 1
    table.tokens[row, position + accepted :][:1] = max(chosen[accepted], 0)
    table.computed[row] += accepted
    rest = [REJECTED] * (len(drafts) - accepted) + [NOT_DRAFTED] * (len(chosen) - 1 - len(drafts))
    return chosen[: accepted + 1] + rest


def _report(logprobs: Tensor, token: int, own: LogitSettings, out: Tensor) -> None:
    ids = own.logprob_ids[: own.logprob_id_counts]
    if len(ids) < own.logprob_counts - 1:
        ids = logprobs.argsort(descending=True, stable=True)[: own.logprob_counts - 1]
    out[0] = logprobs[token]
    out[1:][: len(ids)] = logprobs[ids]
    out[1 + MAX_LOGPROBS :][: len(ids)] = ids

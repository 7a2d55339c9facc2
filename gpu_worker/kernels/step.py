"""The two ends of a step, where kernels read the request table and write to it.

These tensors stay on the device, and every length in them is read there. So a recorded step serves
any batch that fits it, and can run again on the tokens that it has just chosen. They are int32
unless a comment says otherwise, and named tuples because Triton kernels take those whole.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from gpu_worker.platform.copies import Array
from octavo_core.api.limits import MAX_BAD_WORD_TOKENS, MAX_LOGIT_BIASES, MAX_LOGPROBS

# What a result holds in place of a token.
NO_TOKEN = -1  # the logits held a NaN, or every token was forbidden
REJECTED = -2  # the sample follows a draft that did not stand
NOT_DRAFTED = -3  # it follows a place that held no draft

# The chosen token's logprob, those of the alternatives, then their ids, which float32 holds.
LOGPROB_COLUMNS = 1 + 2 * MAX_LOGPROBS
LIST_WIDTH = max(MAX_LOGIT_BIASES, MAX_BAD_WORD_TOKENS)  # and far more than there are stop ids
MAX_SPAN = 16  # samples of one row in one step

# An n-gram draft copies what followed an earlier match of the row's last tokens.
SHORTEST_MATCH = 2
MAX_MATCH = 6
LOOK_BACK = 32_768  # tokens


class TableTensors(NamedTuple):
    """Where each request stands. The last row is spare: padding points at it."""

    tokens: Tensor  # [rows, max_len]; past a row's known tokens stale, but always valid ids
    computed: Tensor  # [rows]: tokens with KV, which is the position of the next input
    drafted: Tensor  # [rows]: in a step with places for drafts, how many of them hold one
    block_tables: Tensor  # [cache groups, rows, blocks]
    rope_shifts: Tensor  # [rows]: added to the batch's `positions`, and to nothing else


class DrawSettings(NamedTuple):
    """Those of `SamplingMetadata`, by row of the table."""

    temperatures: Tensor
    top_ks: Tensor
    top_ps: Tensor
    min_ps: Tensor
    seeds: Tensor
    choices: Tensor


class LogitSettings(NamedTuple):
    """What happens to a row's logits before the draw, in this order. Zeros mean nothing does.

    Each is [rows], but for the lists, which are all [rows, LIST_WIDTH].
    """

    prompt_lens: Tensor
    logprob_counts: Tensor  # the chosen token and the alternatives to report
    logprob_id_counts: Tensor  # 0, or all of the alternatives: these take the place of the best
    logprob_ids: Tensor  # a list
    bias_counts: Tensor
    bias_ids: Tensor  # a list of distinct tokens
    biases: Tensor  # a list, float32
    min_lens: Tensor  # before this position, the stop ids are forbidden
    stop_counts: Tensor
    stop_ids: Tensor  # a list
    bad_counts: Tensor
    bad_ids: Tensor  # a list: the sequences that the output may not hold, end to end
    bad_lens: Tensor  # a list: at the last token of each its length, and 0 elsewhere
    restricted: Tensor  # whether `allowed` applies
    allowed: Tensor  # [rows, vocabulary / 32]: a bit for each token
    penalised: Tensor  # whether `penalties` applies
    penalties: Tensor  # [rows, 3] float32: repetition, frequency and presence


class RowSettings(NamedTuple):
    draws: DrawSettings
    logits: LogitSettings


def settings_shapes(rows: int, vocab_size: int) -> list[Array]:
    """Arrays with the shape and type of each tensor of `RowSettings`, in order."""
    lists = ("logprob_ids", "bias_ids", "biases", "stop_ids", "bad_ids", "bad_lens")
    shapes = dict.fromkeys(lists, (rows, LIST_WIDTH))
    shapes |= {"allowed": (rows, -(-vocab_size // 32)), "penalties": (rows, 3)}
    floats = ("temperatures", "top_ps", "min_ps", "biases", "penalties")
    types: dict[str, type] = {**dict.fromkeys(floats, np.float32), "seeds": np.int64}
    names = DrawSettings._fields + LogitSettings._fields
    return [np.empty(shapes.get(name, rows), types.get(name, np.int32)) for name in names]


def join_settings(tensors: Sequence[Tensor]) -> RowSettings:
    split = len(DrawSettings._fields)
    return RowSettings(DrawSettings(*tensors[:split]), LogitSettings(*tensors[split:]))


class Writes(NamedTuple):
    """Changes to the memory that holds the table and the settings."""

    length: Tensor  # [1]
    pairs: Tensor  # [at least that many, 2] int64: a distinct index, and the word to put there


class Requests(NamedTuple):
    """Request i computes tokens of row rows[i], from its next input plus offsets[i]."""

    rows: Tensor  # [requests], distinct but for the spare row
    offsets: Tensor
    drafts: Tensor  # how many of its tokens, the last ones, are places for drafts
    query_start_loc: Tensor  # [requests + 1]


class BatchTensors(NamedTuple):
    """Those of `ForwardBatch`, for all cache groups."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    seq_lens: Tensor  # [requests]
    slot_mappings: Tensor  # [cache groups, tokens] int64
    block_tables: Tensor  # [cache groups, requests, blocks]


class Samples(NamedTuple):
    """The places that need a token. A row's are consecutive: one, and one after each draft."""

    rows: Tensor  # [samples]
    offsets: Tensor  # its place among those of its row
    spans: Tensor  # at a row's first sample, how many it has; 0 at the others and for padding
    result_indices: Tensor  # at a row's first sample, where its results begin
    tokens: Tensor  # the token of the batch whose logits it is drawn from


class Bitmask(NamedTuple):
    """The tokens that grammars allow."""

    indices: Tensor  # [samples]: a row of `words`, or -1 for none
    words: Tensor  # [masks, vocabulary / 32]


class Results(NamedTuple):
    token_ids: Tensor  # [results]
    logprobs: Tensor  # [results, LOGPROB_COLUMNS] float32, written only as far as rows ask


class StepOps(Protocol):
    """The part of `Ops` that works on the request table. `pytorch/step.py` is its reference.

    A pass of a draft model is `drafting`. It starts behind the drafts that a row already has,
    leaves `computed` alone, and adds the token that it chooses to those drafts.
    """

    def apply_writes(self, memory: Tensor, writes: Writes) -> None:
        """Make the changes, and set their length to 0, so that a replay does not repeat them."""

    def draft_ngrams(self, table: TableTensors, rows: Tensor, wanted: Tensor) -> None:
        """Draft up to wanted[i] tokens for rows[i]: what followed its longest, nearest match.

        A copy that reaches the newest token goes round again, as a repeating text would. A match
        of n < MAX_MATCH tokens is weak evidence, so it earns only n - 1 drafts.
        """

    def build_batch(
        self,
        table: TableTensors,
        block_size: int,
        requests: Requests,
        out: BatchTensors,
        drafting: bool = False,
    ) -> None:
        """Look up tokens, positions and slots, then count all but the drafts as computed."""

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
        """From [samples, vocabulary] float32, which it overwrites, to each row's next input.

        A draft stands if it and those before it are the tokens chosen for their places, and the
        sample after it is sound: else the next step fails there, as plain decoding would. The row
        moves past those that stand. Result indices rise by one, for the plan's next step.
        """

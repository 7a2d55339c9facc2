"""The flat, unpadded batch that one forward pass computes."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

T = TypeVar("T")


class SortedTokens(NamedTuple):
    """The tokens that have a LoRA adapter, by its slot."""

    order: Tensor  # [tokens] int32; arbitrary from the last of `starts` on
    starts: Tensor  # [slots + 1] int32: where each slot's tokens begin in it


class Piece(NamedTuple):
    """A run of the batch's tokens that stand for one piece of an image."""

    request: int
    token: int  # the first, in the batch
    position: int  # of that token, in its request
    length: int

    @property
    def tokens(self) -> slice:
        return slice(self.token, self.token + self.length)


class ImageTokens(NamedTuple):
    """The tokens whose embeddings come from a vision tower."""

    indices: Tensor  # [image tokens] int64, in the batch
    # [image tokens, hidden * (1 + n)]: the input, then what joins the output of n first layers.
    embeddings: Tensor
    pieces: tuple[Piece, ...]  # the same tokens
    # [tokens, 3] int32, under M-RoPE: from `positions` to each token's time, row and column.
    rope_offsets: Tensor | None = None


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class ForwardBatch:
    """The tokens of many requests end to end, and where each request's KV lives.

    Decoding requests come first, prompt chunks after them. Under a CUDA graph the batch is
    padded: a padding token has slot -1 and a padding request has context length 0.
    """

    token_ids: Tensor  # [tokens] int32
    positions: Tensor  # [tokens] int32, for rope: under M-RoPE they fall behind after an image
    slot_mapping: Tensor  # [tokens] int64: block id * block size + offset; -1 writes nothing
    query_start_loc: Tensor  # [requests + 1] int32: where each request's tokens begin
    seq_lens: Tensor  # [requests] int32: its tokens in the cache, this step's included
    block_tables: Tensor  # [requests, blocks] int32; arbitrary outside context and window

    # The host knows these, so choosing a kernel and its grid never waits for the device.
    num_decodes: int  # leading requests that have one token, plus any drafts
    decode_tokens: int  # the tokens of those requests
    max_decode_len: int  # the most that one of them has: 1 without drafts
    prefill_lens: tuple[int, ...]  # the tokens of each request after them
    max_context: int  # an upper bound on seq_lens
    prefill_contexts: tuple[int, ...] = ()  # the same for each prompt chunk alone, if known
    # A graph with prompt chunks serves any lengths, so there the host knows only upper bounds:
    # of `prefill_lens`, just their number and their sum. Only `TritonOps` takes such a batch.
    bounds_only: bool = False
    most_tokens: int = 0  # of any attention rank in this step, where that may be more than its own
    # The slot mapping and block tables of each cache group after the first, whose own are above.
    other_groups: tuple[tuple[Tensor, Tensor], ...] = ()
    # [requests] int32: each one's row of the request table, which is its slot of recurrent state.
    rows: Tensor | None = None
    adapters: SortedTokens | None = None  # only on a worker that serves them
    images: ImageTokens | None = None  # only in an eager step
    # [samples] int32: if given, no other token's output is read, and a model may return only these.
    sampled: Tensor | None = None

    memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def for_group(self, group: int) -> "ForwardBatch":
        """The batch as the layers of one cache group see it. Kernels are given only these."""
        if group == 0:
            return self
        slots, tables = self.other_groups[group - 1]
        return self.once(
            ("group", group),
            lambda: replace(self, slot_mapping=slots, block_tables=tables, other_groups=()),
        )

    def once(self, key: Hashable, derive: Callable[[], T]) -> T:
        """Let the first layer work something out from this batch for all the later ones.

        So a batch serves one step. When its tensors change, make another: `replace` will do.
        """
        if key not in self.memo:
            self.memo[key] = derive()
        value: T = self.memo[key]
        return value

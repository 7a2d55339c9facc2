"""What a replica announces about itself, and what its scheduler reports about its load."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from octavo_core.protocol.features import KNOWN_FEATURES
from octavo_core.protocol.images import EncoderSpec, ImageSpec
from octavo_core.protocol.kv_transfer import KVRates, KVSpec, Role
from octavo_core.protocol.pooling import PoolingSpec, Task


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    """All that a router must know of a model to serve it without its weights."""

    name: str
    # A digest of weights, tokenizer, template, rope settings, dtypes and block size. Replicas
    # with one identity compute the same tokens, so a request may move between them.
    identity: str
    vocab_size: int
    # Prompt plus output. Never more than the replica's KV pool holds.
    max_model_len: int
    block_size: int
    eos_ids: tuple[int, ...] = ()
    # From generation_config.json, under the names of `SamplingParams`.
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)
    # SHA-256 of the tokenizer bundle, in hex. Empty when the model serves token ids only.
    tokenizer_digest: str = ""
    aliases: tuple[str, ...] = ()  # other names that a request may use; replies carry `name`
    template_kwargs: str = ""  # a JSON object: the chat template's variables, under a request's own
    images: ImageSpec | None = None  # None if it takes text only
    no_images: str = ""  # why, if its checkpoint does: "it was started with --language-model-only"
    pooling: PoolingSpec | None = None  # None if it generates

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else Task.GENERATE


@dataclass(frozen=True, slots=True, kw_only=True)
class KVGroupSpec:
    """A cache group: layers that keep the same tokens, and so share one block table.

    All groups draw on one pool. A block holds `block_size` tokens for the layers of one group.
    """

    window: int | None = None  # a token reads this many positions, its own among them; None is all

    def max_blocks(self, tokens: int, step_tokens: int, block_size: int) -> int:
        """The most that one request needs at once, to give `tokens` KV in steps of that size."""
        total = -(-tokens // block_size)
        if self.window is None:
            return total
        return min(total, -(-(self.window - 1 + step_tokens) // block_size) + 1)


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplicaSpec:
    """One copy of a model and the limits that every plan for it must keep."""

    # New for every attachment, so that whatever was recorded about an earlier one is void.
    id: str
    model: ModelSpec
    # Block ids run from 0 to num_blocks - 1. None is reserved.
    num_blocks: int
    max_num_seqs: int
    max_num_batched_tokens: int
    pp_size: int = 1  # pipeline stages
    spec_tokens: int = 0  # the most it can draft for one request in one step
    # It drafts with a head, which follows every step, and whose KV in a block depends on the token
    # after that block too.
    draft_head: bool = False
    kv_groups: tuple[KVGroupSpec, ...] = (KVGroupSpec(),)
    # For a recurrent model, each row has state as well, and a copy of it fills so many blocks.
    snapshot_blocks: int = 0
    # The parts that failed their check at start, each with what serves in its place.
    step_downs: Mapping[str, str] = field(default_factory=dict)
    features: frozenset[str] = KNOWN_FEATURES  # it is sent no request that needs another
    # Under data-parallel attention, each has an equal part of the blocks, the rows and the budget.
    # A row's blocks are those of its attention rank, which numbers them from 0.
    attention_ranks: int = 1
    max_loras: int = 0  # slots for LoRA adapters, which all attention ranks fill alike
    kv: KVSpec | None = None  # without one, no KV enters or leaves its pool
    role: Role = Role.BOTH
    encoder: EncoderSpec | None = None  # if its model takes images

    @property
    def tier_blocks(self) -> int:
        """The room in host memory and on disk, over all attention ranks."""
        return (self.kv.host_blocks + self.kv.disk_blocks) * self.attention_ranks if self.kv else 0

    def tokens_in(self, blocks: int) -> int:
        """The tokens whose KV so many blocks hold. An encoder has neither blocks nor groups."""
        return blocks // max(1, len(self.kv_groups)) * self.model.block_size

    def of_attention_rank(self) -> "ReplicaSpec":
        """The limits of each one."""
        return self.with_attention_ranks(1)

    def with_attention_ranks(self, count: int) -> "ReplicaSpec":
        """A replica of so many, each like one of these."""
        own = self.attention_ranks
        return replace(
            self,
            attention_ranks=count,
            num_blocks=self.num_blocks // own * count,
            max_num_seqs=self.max_num_seqs // own * count,
            max_num_batched_tokens=self.max_num_batched_tokens // own * count,
        )

    def rows_of(self, attention_rank: int) -> range:
        """The rows are dealt out in turn."""
        return range(attention_rank, self.max_num_seqs, self.attention_ranks)


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """The work that a replica has in hand."""

    replica_id: str
    running: int
    waiting: int
    prefill_tokens: int  # known but not yet planned, over running and waiting requests
    free_blocks: int  # held by no request, whether or not they still cache a prefix
    draining: bool = False
    # While requests wait: the `BlockedReason` of the latest plan, if it had one, in lower case;
    # and the API key whose turn it is.
    blocked_by: str = ""
    next_tenant: str = ""
    most_free_blocks: int | None = None  # on any one attention rank, if there are several
    adapters_in_slots: tuple[str, ...] = ()  # their digests
    free_adapter_slots: int = 0  # used by no request, whether or not they hold an adapter
    loading: int = 0  # of the waiting requests, those whose KV is on its way
    kv_rates: KVRates | None = None

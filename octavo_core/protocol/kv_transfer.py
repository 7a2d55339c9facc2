"""How KV gets into and out of a replica's pool: what its scheduler and its ranks tell each other.

The scheduler decides which block holds what, and its plans say so by name. So each rank knows its
own pool. It keeps what is evicted in its lower tiers, serves any of that to peers, and can tell a
new scheduler what it has. Nothing is pinned for a reader, who finds a block or misses.

To bring a prefix back, the scheduler first *asks* who holds its blocks. It then allocates blocks
and has them *loaded* beside the steps. What arrives joins the prefix cache, where the request finds
it like any other hit. What does not arrive is computed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum

import numpy as np
from numpy.typing import NDArray

STATE = -1  # in place of a cache group: a snapshot of recurrent state


class Tier(IntEnum):
    """Where KV is, or came from. The slower comes later."""

    NONE = 0
    DEVICE = 1
    HOST = 2
    DISK = 3
    PEER = 4


Tiers = NDArray[np.uint8]


class Role(StrEnum):
    """What routers prefer to give a replica. Any replica can do the whole job."""

    BOTH = "both"
    PREFILL = "prefill"
    DECODE = "decode"


@dataclass(frozen=True, slots=True, kw_only=True)
class KVSpec:
    """A replica's KV as others see it. A *shard* is one of the ranks that share a request's KV."""

    # A digest of the model's identity and of all else that gives a block's bytes their meaning.
    layout: str
    block_bytes: int  # summed over the shards
    shards: int = 1
    # HOST:PORT of each shard, attention rank after attention rank. Empty if it serves no peer.
    addresses: tuple[str, ...] = ()
    host_blocks: int = 0  # the room in each tier, for one attention rank
    disk_blocks: int = 0


class Handover(StrEnum):
    """Why a request names another replica."""

    PREFIX = "prefix"  # it has the prefix cached; pull that if it is quicker than computing
    MOVE = "move"  # the request ran there
    SPLIT = "split"  # it is computing the prompt; pull as it goes, until the router says it is done


@dataclass(frozen=True, slots=True, kw_only=True)
class KVSource:
    """A replica of the same layout from which a request's KV may be pulled."""

    replica_id: str
    addresses: tuple[str, ...]  # as in its `KVSpec`
    handover: Handover


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class KVEntries:
    """Entries of a prefix cache, as columns. A group and a name identify one in every tier."""

    groups: NDArray[np.int32]  # or `STATE`
    names: Sequence[bytes]  # the block's hash; with a draft head, and then the next token
    depths: NDArray[np.int32]  # 1 for a prompt's first block
    block_ids: NDArray[np.int32]  # entry after entry: one each, or a snapshot's `snapshot_blocks`

    def __len__(self) -> int:
        return len(self.names)


_NO_INTS = np.empty(0, np.int32)
NO_ENTRIES = KVEntries(groups=_NO_INTS, names=(), depths=_NO_INTS, block_ids=_NO_INTS)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class KVLoad:
    """Fills blocks that no plan touches until `KVLoaded` has come, as it always does."""

    id: int
    entries: KVEntries  # in the order wanted
    peer: tuple[str, ...] = ()  # by shard: who has the entries that the rank's own tiers lack
    seconds: float  # after which it ends with what it has


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class KVChanges:
    """One attention rank's part of a plan. The fields apply in order, all but the last first."""

    attention_rank: int
    dropped: NDArray[np.int32]  # the first blocks of entries that lose their names and are not kept
    # Written by earlier plans, and free for this one to overwrite. Some were never in `cached`.
    evicted: KVEntries
    spoiled: Sequence[bytes] = ()  # names whose KV may hold NaN: no lower tier keeps any of them
    loads: Sequence[KVLoad] = ()
    cancelled_loads: Sequence[int] = ()
    cached: KVEntries  # whole once this plan has run; loaded ones too


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class KVQuery:
    """Asks which entries of these names are held. It is always answered, beside the steps."""

    id: int
    attention_rank: int
    names: Sequence[bytes]
    peer: tuple[str, ...] = ()  # by shard: ask there, and not the rank's own tiers
    waits: bool = False  # the peer may take a moment, to let the first name arrive


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class KVHoldings:
    """The answer to a `KVQuery`. Of several shards the slowest counts, and any that lacks one."""

    id: int
    tiers: Tiers  # flat [groups + 1, names], so that row `STATE` is the last; the holder's own view
    error: str = ""  # why a peer gave no answer


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class KVLoaded:
    """A `KVLoad` has ended, and writes nothing more."""

    id: int
    sources: Tiers  # by entry; with `NONE`, its blocks hold rubbish
    seconds: float  # spent copying, without the wait for other loads
    error: str = ""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class TierChanges:
    """Prefixes that have entered or left the tiers below the device, for the registry.

    The last block of group 0 stands for a prefix or, if the model is recurrent, its snapshot.
    Only indexed depths are reported.
    """

    attention_rank: int
    hashes: Sequence[bytes]
    depths: NDArray[np.int32]
    tiers: Tiers  # the quickest that now has it, or `NONE`


@dataclass(frozen=True, slots=True, kw_only=True)
class TierUsage:
    """How full the tiers are, summed over attention ranks."""

    host_blocks: int = 0
    disk_blocks: int = 0
    damaged_blocks: int = 0  # found on disk since the start
    disk_fault: str = ""  # why the disk takes nothing at present


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class KVReport:
    """What a replica has to say of its KV, at any time between results."""

    # By attention rank, the first to evict first. It comes once, and no plan is made before it.
    inventory: Sequence[KVEntries] = ()
    more_inventory: bool = False  # on its way to a scheduler it is in parts, and another follows
    holdings: Sequence[KVHoldings] = ()
    loaded: Sequence[KVLoaded] = ()
    changes: Sequence[TierChanges] = ()
    usage: TierUsage | None = None


FAILED_RATE = 1.0  # is reported of a way by which nothing comes
PROBE_EVERY = 16  # of the loads that lose to computing, a replica makes one all the same


@dataclass(frozen=True, slots=True, kw_only=True)
class KVRates:
    """Tokens a second at which a replica has been getting KV, each way. 0 until it is measured."""

    compute: float = 0.0
    host: float = 0.0
    disk: float = 0.0
    peer: float = 0.0

"""What is known of the KV of one waiting prompt, and how far the loading of it has come."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from octavo_core.protocol.kv_transfer import Tier
from scheduler_svc.core.request_state import RequestState

Offer = dict[int, dict[bytes, Tier]]  # the entries that a holder has, by group and name
Peer = tuple[str, ...]  # the addresses of one attention rank's shards


@dataclass(slots=True, eq=False)
class LoadReceipt:
    """What the loads for one prompt have done on one attention rank."""

    sources: dict[int, Tier] = field(default_factory=dict)  # by column: the slowest of its entries
    gained: dict[int, Tier] = field(default_factory=dict)  # the columns that they added to its hit

    def note_arrival(self, column: int, tier: Tier) -> None:
        self.sources[column] = max(tier, self.sources.get(column, tier))

    def note_gain(self, columns: range, default: Tier | None) -> None:
        """`default` is for those of which nothing was loaded."""
        for column in columns:
            if tier := self.sources.get(column, default):
                self.gained[column] = tier

    def blocks(self, depth: int) -> Counter[Tier]:
        """Of a hit so deep."""
        return Counter(tier for column, tier in self.gained.items() if column < depth)


@dataclass(slots=True, eq=False)
class Prefetch:
    """It lasts until the admission or the end of the last of its requests."""

    states: list[RequestState]  # the choices that have the same tokens
    names: list[bytes]  # of the blocks that they could start with
    peers: list[Peer]  # the source's attention ranks; none once it has failed
    is_split: bool
    awaits_prefill: bool  # the source is still computing the prompt
    inner_depths: Mapping[int, int] = field(default_factory=dict)  # see `RequestState`

    # By attention rank: the replica's own tiers, and the source.
    own: dict[int, Offer] = field(default_factory=dict)
    peer: dict[int, Offer] = field(default_factory=dict)
    # The deepest hit that each has had. What the device loses of that goes to its first tier.
    had: dict[int, int] = field(default_factory=dict)
    asked_at: float = 0.0  # by `FairQueue.now`
    awaited: set[int] = field(default_factory=set)  # the queries that must be answered first

    # Another's pull of the same prefix, for which it waits, and how much they have in common.
    leader: "Prefetch | None" = None
    shared_depth: int = 0

    load: int | None = None  # that it waits for: its own, or another's of the same entries
    owner: RequestState | None = None  # for which blocks are staged
    attention_rank: int = 0  # on which they are, or last were
    depth: int = 0  # to which its latest load goes
    setbacks: int = 0  # loads that fell short, and times that it lost its blocks
    declined: bool = False  # a load has lost to computing
    probes: bool = False  # and is to be made all the same

    receipts: dict[int, LoadReceipt] = field(default_factory=dict)  # by attention rank

    @property
    def is_on_its_way(self) -> bool:
        return self.load is not None or self.awaits_prefill

    @property
    def is_pulling(self) -> bool:
        """Whether more may come from the source, without a wait for its turn."""
        if not self.states or not self.peers:
            return False
        return bool(self.is_on_its_way or self.awaited or (self.owner and self.owner.wants_load))

    def set_wants_load(self, wants: bool) -> None:
        for state in self.states:
            state.wants_load = wants

    def drop_source(self) -> None:
        self.peers, self.is_split, self.awaits_prefill = [], False, False
        self.peer.clear()

    def forget(self, attention_rank: int, group: int, name: bytes) -> None:
        """A load has not found this entry."""
        self.had.pop(attention_rank, None)
        for offer in (self.own.get(attention_rank, {}), *self.peer.values()):
            offer.get(group, {}).pop(name, None)

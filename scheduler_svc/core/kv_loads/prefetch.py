"""What is known of the KV of one waiting prompt, and how far the loading of it has come."""

from dataclasses import dataclass, field

from octavo_core.protocol.kv_transfer import Handover, KVSource, Tier
from scheduler_svc.core.request_state import RequestState

Offer = dict[int, dict[bytes, Tier]]  # the entries that a holder has, by group and name


@dataclass(slots=True, eq=False)
class Prefetch:
    """It lasts until the admission or the end of the last of its requests."""

    states: list[RequestState]  # the choices that have the same tokens
    names: list[bytes]  # of the blocks that they could start with
    source: KVSource | None  # None once it has failed
    awaits_prefill: bool  # the source is still computing the prompt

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

    # For the receipt: the hit before any load, and where the later columns came from.
    base: int = 0
    sources: dict[int, Tier] = field(default_factory=dict)

    @property
    def is_on_its_way(self) -> bool:
        return self.load is not None or self.awaits_prefill

    @property
    def is_split(self) -> bool:
        return self.source is not None and self.source.handover is Handover.SPLIT

    @property
    def is_pulling(self) -> bool:
        """Whether more may come from the source, without a wait for its turn."""
        if not self.states or not self.source:
            return False
        return bool(self.is_on_its_way or self.awaited or (self.owner and self.owner.wants_load))

    def set_wants_load(self, wants: bool) -> None:
        for state in self.states:
            state.wants_load = wants

    def stage(self, owner: RequestState, attention_rank: int, hit: int, depth: int) -> None:
        """A load is about to take its hit to `depth`."""
        if attention_rank != self.attention_rank:
            self.sources = {}
        self.base = min(self.base, hit) if self.sources else hit
        self.owner, self.attention_rank, self.depth = owner, attention_rank, depth

    def drop_source(self) -> None:
        self.source, self.awaits_prefill = None, False
        self.peer.clear()

    def forget(self, attention_rank: int, group: int, name: bytes) -> None:
        """A load has not found this entry."""
        self.had.pop(attention_rank, None)
        for offer in (self.own.get(attention_rank, {}), *self.peer.values()):
            offer.get(group, {}).pop(name, None)

"""Where this router's latest prompts were computed: whom to pull from when Redis does not say.

It never learns of an eviction, nor of another router's prompts. A wrong guess costs the puller one
question.
"""

from collections.abc import Sequence

from kv_registry.lookup import Holders
from kv_registry.prefix_keys import PrefixKey

MAX_PREFIXES = 1 << 16  # in each of two generations
MAX_REPLICAS = 8  # for each prefix, the latest


class RecentPrefixes:
    def __init__(self) -> None:
        self._young: dict[bytes, tuple[str, ...]] = {}
        self._old: dict[bytes, tuple[str, ...]] = {}

    def add(self, prefix_keys: Sequence[PrefixKey], replica_id: str) -> None:
        if len(self._young) >= MAX_PREFIXES:
            self._young, self._old = {}, self._young
        young, old, alone = self._young, self._old, (replica_id,)
        for _, block_hash in prefix_keys:
            known = young.get(block_hash) or old.get(block_hash) or alone
            young[block_hash] = known if replica_id in known else (alone + known)[:MAX_REPLICAS]

    def holders(self, prefix_keys: Sequence[PrefixKey]) -> Holders:
        depths: dict[str, int] = {}
        young, old, previous = self._young, self._old, None
        for depth, block_hash in prefix_keys:
            known = young.get(block_hash) or old.get(block_hash)
            if known and known != previous:
                depths = dict.fromkeys(known, depth) | depths
                previous = known
        return Holders(depths)

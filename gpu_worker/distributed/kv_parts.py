"""A replica's KV from that of its ranks. It does no I/O.

The ranks of one attention rank are *shards*: each has some heads or some layers of every block. So
an entry counts only if all of them have it, and then it is as slow as in the slowest.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from octavo_core.protocol.kv_transfer import (
    NO_ENTRIES,
    STATE,
    KVChanges,
    KVEntries,
    KVHoldings,
    KVLoaded,
    KVReport,
    KVSpec,
    Tier,
    TierChanges,
    Tiers,
    TierUsage,
)

Shards = Sequence[Sequence[int]]  # the ranks of each attention rank, in order


def join_specs(specs: Sequence[KVSpec], shards: Shards) -> KVSpec:
    """`specs` go by rank. Peers can pull only if every rank serves them."""
    addresses = [specs[rank].addresses for ranks in shards for rank in ranks]
    return KVSpec(
        layout=specs[0].layout,
        block_bytes=sum(specs[rank].block_bytes for rank in shards[0]),
        shards=len(shards[0]),
        addresses=tuple(each[0] for each in addresses) if all(addresses) else (),
        host_blocks=min(each.host_blocks for each in specs),
        disk_blocks=min(each.disk_blocks for each in specs),
    )


class ReportJoiner:
    """Joins the ranks' reports to one scheduler. Each rank reports as attention rank 0."""

    def __init__(self, shards: Shards, snapshot_blocks: int) -> None:
        self._shards, self._snapshot_blocks = shards, snapshot_blocks
        self._place = {r: (a, s) for a, ranks in enumerate(shards) for s, r in enumerate(ranks)}
        self._inventories: dict[int, KVEntries] = {}
        self._early: list[tuple[int, KVReport]] = []  # they wait for the others' inventories
        self._holdings: dict[tuple[int, int], list[KVHoldings]] = {}  # by attention rank and id
        self._loaded: dict[tuple[int, int], list[KVLoaded]] = {}
        self._tiers: list[dict[bytes, bytes]] = [{} for _ in shards]  # by prefix: each shard's
        self._usages = dict.fromkeys(sorted(self._place), TierUsage())
        # What only some shards have in their pools. The scheduler takes those blocks for free, and
        # will overwrite them without a word, so the next plan must drop them.
        self.strays: list[KVChanges] = []

    @property
    def has_inventory(self) -> bool:
        return len(self._inventories) == len(self._place)

    def take(self, rank: int, report: KVReport) -> list[KVReport]:
        """What there now is to tell the scheduler."""
        if self.has_inventory:
            return self._join(rank, report)
        if report.inventory:
            self._inventories[rank] = report.inventory[0]
        if rank in self._inventories:  # or else it was meant for an earlier scheduler
            self._early.append((rank, report))
        if not self.has_inventory:
            return []
        first = KVReport(inventory=[self._inventory(each) for each in range(len(self._shards))])
        early, self._early = self._early, []
        self._inventories = dict.fromkeys(self._place, NO_ENTRIES)
        return [first, *(joined for each in early for joined in self._join(*each))]

    def _join(self, rank: int, report: KVReport) -> list[KVReport]:
        attention_rank, shard = self._place[rank]
        count, holdings, loaded = len(self._shards[0]), [], []
        for answer in report.holdings:
            answers = self._holdings.setdefault((attention_rank, answer.id), [])
            answers.append(answer)
            if len(answers) == count:
                holdings.append(_join_holdings(self._holdings.pop((attention_rank, answer.id))))
        for end in report.loaded:
            ends = self._loaded.setdefault((attention_rank, end.id), [])
            ends.append(end)
            if len(ends) == count:
                loaded.append(_join_loaded(self._loaded.pop((attention_rank, end.id))))
        changes = [self._changes(attention_rank, shard, each) for each in report.changes]
        changes = [each for each in changes if each.hashes]
        usage = self._usage(rank, report.usage) if report.usage else None
        if not (holdings or loaded or changes or usage):
            return []
        return [KVReport(holdings=holdings, loaded=loaded, changes=changes, usage=usage)]

    def _inventory(self, attention_rank: int) -> KVEntries:
        parts = [self._inventories[rank] for rank in self._shards[attention_rank]]
        first, *others = (list(self._rows(each)) for each in parts)
        common = set(first).intersection(*others)
        if strays := {block_ids[0] for *_, block_ids in set(first).union(*others) - common}:
            dropped = np.array(sorted(strays), np.int32)
            self.strays.append(
                KVChanges(
                    attention_rank=attention_rank,
                    dropped=dropped,
                    evicted=NO_ENTRIES,
                    cached=NO_ENTRIES,
                )
            )
        kept = np.array([row in common for row in first], bool)
        return KVEntries(
            groups=parts[0].groups[kept],
            names=list(compress(parts[0].names, kept)),
            depths=parts[0].depths[kept],
            block_ids=parts[0].block_ids[kept.repeat([len(blocks) for *_, blocks in first])],
        )

    def _rows(self, entries: KVEntries) -> Iterator[tuple[int, bytes, tuple[int, ...]]]:
        block_ids, end = entries.block_ids.tolist(), 0
        for group, name in zip(entries.groups.tolist(), entries.names, strict=True):
            start, end = end, end + (self._snapshot_blocks if group == STATE else 1)
            yield group, name, tuple(block_ids[start:end])

    def _changes(self, attention_rank: int, shard: int, changes: TierChanges) -> TierChanges:
        """Those that change what the shards have together."""
        if (count := len(self._shards[0])) == 1:
            return replace(changes, attention_rank=attention_rank)
        known, nowhere, news = self._tiers[attention_rank], bytes(count), {}
        for i, (name, tier) in enumerate(zip(changes.hashes, changes.tiers.tolist(), strict=True)):
            before = known.pop(name, nowhere)
            after = before[:shard] + bytes([tier]) + before[shard + 1 :]
            if after != nowhere:
                known[name] = after
            if (joined := max(after) * all(after)) != max(before) * all(before):
                news[i] = joined
        return TierChanges(
            attention_rank=attention_rank,
            hashes=[changes.hashes[i] for i in news],
            depths=changes.depths[list(news)],
            tiers=np.array(list(news.values()), np.uint8),
        )

    def _usage(self, rank: int, usage: TierUsage) -> TierUsage:
        self._usages[rank] = usage
        usages = [[self._usages[rank] for rank in ranks] for ranks in self._shards]
        faults = (
            f"on rank {r}, {it.disk_fault}" for r, it in self._usages.items() if it.disk_fault
        )
        return TierUsage(
            host_blocks=sum(min(each.host_blocks for each in part) for part in usages),
            disk_blocks=sum(min(each.disk_blocks for each in part) for part in usages),
            damaged_blocks=sum(each.damaged_blocks for each in self._usages.values()),
            disk_fault=next(faults, ""),
        )


def _join_holdings(parts: Sequence[KVHoldings]) -> KVHoldings:
    error = next((each.error for each in parts if each.error), "")
    return KVHoldings(id=parts[0].id, tiers=_slowest([each.tiers for each in parts]), error=error)


def _join_loaded(parts: Sequence[KVLoaded]) -> KVLoaded:
    return KVLoaded(
        id=parts[0].id,
        sources=_slowest([each.sources for each in parts]),
        seconds=max(each.seconds for each in parts),
        error=next((each.error for each in parts if each.error), ""),
    )


def _slowest(parts: Sequence[Tiers]) -> Tiers:
    tiers = np.stack(parts)
    return np.where(tiers.all(axis=0), tiers.max(axis=0), Tier.NONE).astype(np.uint8)

"""What a router knows of the replicas of one model: who they are and how busy.

A scheduler reports load ten times a second, and a burst arrives faster than that. So the router
counts its own work as it sends it and sees it done, and takes from a report only what it could not
know: the work of other routers, and the free KV.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from hashlib import blake2b
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kv_registry.prefix_keys import PrefixKey
from kv_registry.store import MAX_HOLDERS
from octavo_core.frontend.phases import WaitClock
from octavo_core.protocol.adapters import AdapterSpec, ReplicaAdapters
from octavo_core.protocol.kv_transfer import Role
from octavo_core.protocol.replica import Load, ModelSpec, ReplicaSpec
from router.routing.kv_costs import RateEstimator
from router.routing.recent_prefixes import RecentPrefixes

SUSPECT_SECONDS = 60.0  # after a replica has failed a call, nobody is told to pull its KV


class ServedModel(NamedTuple):
    """A model of one identity, or an adapter on it, as clients are told of it."""

    model_spec: ModelSpec
    replicas: int
    adapter: AdapterSpec | None = None

    @property
    def name(self) -> str:
        return (self.adapter or self.model_spec).name

    @property
    def max_images(self) -> int:
        return images.max_per_prompt if (images := self.model_spec.images) else 0


class AdapterSlot(IntEnum):
    """What a request would find for its adapter on a replica, best first."""

    LOADED = 0  # or on its way in, for another request
    FREE = 1  # it takes a copy, and perhaps the place of an idle adapter
    TAKEN = 2  # it waits until some adapter's requests have all ended


class Replica:
    """One replica as this router sees it."""

    def __init__(self, spec: ReplicaSpec, scheduler: str) -> None:
        self.spec = spec
        self.id = spec.id
        self.scheduler = scheduler
        self.decodes = spec.role is not Role.PREFILL  # whether streams are meant for it
        self.key = int.from_bytes(blake2b(spec.id.encode(), digest_size=8).digest())
        self.leaving = False  # for good: one that comes back has a new id
        self.failed_at = 0.0  # when it last failed a call, by the wall clock
        self.prompted_at = -math.inf  # when this router last gave it a prompt for its role's sake
        self.was_ejected = False  # and has passed no probe since
        self.layout = spec.kv.layout if spec.kv else ""
        self.addresses = spec.kv.addresses if spec.kv else ()
        self.sending_until = 0.0  # when it should have sent the KV that this router has asked for
        self.waits = WaitClock()
        self.estimator = RateEstimator(spec)
        self.rates = self.estimator.estimate(None, 0.0)
        # Open requests and the prefill that they still need: this router's, and other routers'.
        self._own = self._own_prefill = 0
        self._others = self._others_prefill = 0
        self.own_incoming = 0  # of this router's prefill here, what prefill replicas are to send
        self.own_outgoing = 0  # and what this one is to send to decoders
        self._set_free_blocks(spec.num_blocks)
        self._column, self._rate_column = np.zeros(3), np.zeros(2)
        self.load = Load(  # as last reported
            replica_id=spec.id,
            running=0,
            waiting=0,
            prefill_tokens=0,
            free_blocks=spec.num_blocks,
            free_adapter_slots=spec.max_loras,
        )
        self._adapter_calls: Counter[str] = Counter()  # this router's open ones, by digest
        self.report_adapters(ReplicaAdapters())

    @property
    def requests(self) -> int:
        return self._own + self._others

    @property
    def backlog(self) -> int:
        """Tokens of prompts that it has yet to get through."""
        return self._own_prefill + self._others_prefill

    @property
    def others_loading(self) -> float:
        """Other routers' requests whose KV is on its way, going by their share of all."""
        return self.load.loading * self._others / max(1, self.requests)

    @property
    def is_sound(self) -> bool:
        """Whether its KV can be trusted. A bad block would fail every request that pulled it."""
        is_suspected = self.failed_at and time.time() - self.failed_at < SUSPECT_SECONDS
        return not (self.was_ejected or is_suspected)

    @property
    def can_send(self) -> bool:
        return (not self.leaving or self.load.draining) and self.is_sound

    def bind(self, column: np.ndarray) -> None:
        """Keep its figures in this view of a pool's table from now on."""
        self._column, self._rate_column = column[:3], column[3:]
        self._write()
        self._write_rates()

    def add(self, requests: int, prefill_tokens: int) -> None:
        """Count this router's work as it is sent, and with negative numbers as it is done."""
        self._own += requests
        self._own_prefill += prefill_tokens
        self._write()

    def report(self, load: Load, unseen_requests: int) -> None:
        """Take in a report made before the scheduler had seen so many of our requests."""
        self.load, now = load, time.monotonic()
        self.waits.report(load.blocked_by, load.next_tenant, now)
        if load.kv_rates:
            self.rates = self.estimator.estimate(load.kv_rates, now)
            self._write_rates()
        total = load.running + load.waiting
        self._others = max(0, total - max(0, self._own - unseen_requests))
        # A step's worth is done by the time that the report is used.
        lasting = max(0, load.prefill_tokens - self.spec.max_num_batched_tokens)
        self._others_prefill = lasting * self._others // max(1, total)
        self._set_free_blocks(load.free_blocks)
        self._write()

    def report_adapters(self, adapters: ReplicaAdapters) -> None:
        self.adapters = adapters
        self.adapter_specs = {spec.name: spec for spec in adapters.specs}
        self.start_up_adapters = [
            spec for spec in adapters.specs if spec.is_served and not spec.version
        ]

    def holds(self, adapter: str) -> bool:
        """Whether it can run a request with the adapter of this digest, or with none."""
        return not adapter or adapter in self.adapters.held

    def add_adapter_calls(self, adapter: str, calls: int) -> None:
        self._adapter_calls[adapter] += calls
        if not self._adapter_calls[adapter]:
            del self._adapter_calls[adapter]

    def slot_for(self, adapter: str) -> AdapterSlot:
        own, in_slots = self._adapter_calls, self.load.adapters_in_slots
        if adapter in own or adapter in in_slots:
            return AdapterSlot.LOADED
        # The report may be older than this router's latest calls.
        promised = len(own.keys() - in_slots)
        is_free = len(own) < self.spec.max_loras and promised < self.load.free_adapter_slots
        return AdapterSlot.FREE if is_free else AdapterSlot.TAKEN

    def _set_free_blocks(self, blocks: int) -> None:
        # An encoder needs no KV, so it never lacks any.
        self._free_tokens = self.spec.tokens_in(blocks) if self.spec.kv_groups else math.inf

    def _write(self) -> None:
        backlog = self._own_prefill + self._others_prefill
        self._column[:] = self._own + self._others, backlog, self._free_tokens

    def _write_rates(self) -> None:
        self._rate_column[:] = self.rates.compute, self.rates.compute / self.rates.peer


@dataclass(frozen=True, slots=True)
class Ejection:
    """A replica that is attached, but is sent no request because it has failed some."""

    replica_id: str
    model: str
    since: float  # by the wall clock
    error: str  # its latest


class OpenPrefixes:
    """The prefixes of this router's open calls, and where those went.

    Redis learns of a prefix only once it is computed. This knows at once where a cold one is on
    its way to, and it knows which prefixes are in demand.
    """

    def __init__(self) -> None:
        self._replicas: dict[bytes, dict[str, int]] = {}  # calls, by prefix and replica
        self.calls = 0

    def add(self, prefix_keys: Sequence[PrefixKey], replica_id: str) -> None:
        self.calls += 1
        for _, block_hash in prefix_keys:
            if (counts := self._replicas.get(block_hash)) is None:
                self._replicas[block_hash] = {replica_id: 1}
            else:
                counts[replica_id] = counts.get(replica_id, 0) + 1

    def remove(self, prefix_keys: Sequence[PrefixKey], replica_id: str) -> None:
        self.calls -= 1
        for _, block_hash in prefix_keys:
            counts = self._replicas[block_hash]
            if counts[replica_id] > 1:
                counts[replica_id] -= 1
            elif len(counts) > 1:
                counts.pop(replica_id)
            else:
                del self._replicas[block_hash]

    def holders(self, prefix_keys: Sequence[PrefixKey]) -> dict[str, int]:
        """Replicas that are running the deepest of these prefixes that any is, with its depth."""
        for depth, block_hash in prefix_keys:
            if counts := self._replicas.get(block_hash):
                return dict.fromkeys(islice(counts, MAX_HOLDERS), depth)
        return {}

    def depth_on(self, replica_id: str, prefix_keys: Sequence[PrefixKey]) -> int:
        running = self._replicas
        return next((depth for depth, key in prefix_keys if replica_id in running.get(key, ())), 0)

    def sharers(self, block_hash: bytes) -> int:
        counts = self._replicas.get(block_hash)
        return sum(counts.values()) if counts else 0


class Pool:
    """The replicas of one name and identity that take requests; any can continue another's.

    Their figures lie in arrays, so that weighing a thousand costs little more than weighing two.
    """

    def __init__(self, model: ModelSpec) -> None:
        self.model = model
        self.prefixes = OpenPrefixes()
        self.recent = RecentPrefixes()
        self.turn = 0  # of round-robin
        self._leaving: Sequence[Replica] = []
        self.set_replicas([])

    def set_replicas(self, replicas: Sequence[Replica]) -> None:
        self.replicas = replicas
        self.slots = {replica.id: slot for slot, replica in enumerate(replicas)}
        self.keys = np.array([replica.key for replica in replicas], np.uint64)
        self.max_lens = np.array([replica.spec.model.max_model_len for replica in replicas])
        self.max_seqs = np.array([replica.spec.max_num_seqs for replica in replicas])
        self.decodes = np.array([replica.decodes for replica in replicas], np.bool_)
        self.prefill_replicas = [replica for replica in replicas if not replica.decodes]
        self._feature_sets = {replica.spec.features for replica in replicas}
        self.layouts = {
            layout: np.array([replica.layout == layout for replica in replicas], np.bool_)
            for layout in {replica.layout for replica in replicas if replica.layout}
        }
        self._index_sources()
        table = np.zeros((5, len(replicas)))
        # A pull cost is the time to pull a token, as a share of the time to compute it.
        self.requests, self.backlog, self.free_tokens, self.compute_rates, self.pull_costs = table
        for slot, replica in enumerate(replicas):
            replica.bind(table[:, slot])
        if replicas:
            # Contexts differ with the devices' memory. What fits the least can move anywhere.
            context = int(self.max_lens.min())
            aliases = sorted({name for each in replicas for name in each.spec.model.aliases})
            self.model = replace(
                replicas[0].spec.model, max_model_len=context, aliases=tuple(aliases)
            )

    def set_leaving(self, leaving: Sequence[Replica]) -> None:
        """Those that take no more requests, but are still attached and may send their KV."""
        if leaving != self._leaving:
            self._leaving = leaving
            self._index_sources()

    def _index_sources(self) -> None:
        everyone = (*self._leaving, *self.replicas)
        self.sources = {replica.id: replica for replica in everyone if replica.addresses}
        self._workers = {(each.layout, each.addresses): each for each in self.sources.values()}
        self.has_peers = bool(self.sources) and len(everyone) > 1
        kv_specs = (replica.spec.kv for replica in everyone)
        self.has_tiers = any(kv and (kv.host_blocks or kv.disk_blocks) for kv in kv_specs)

    def expect_pull(self, replica: Replica, source_id: str, tokens: int) -> None:
        now = time.monotonic()
        replica.estimator.note_pull(now)
        if source := self.sources.get(source_id):
            source.sending_until = max(source.sending_until, now) + tokens / replica.rates.peer

    def worker_of(self, replica: Replica) -> Replica | None:
        """The replica that its worker now is: itself, or a successor under a new id."""
        return self._workers.get((replica.layout, replica.addresses))

    def supporting(self, features: frozenset[str]) -> NDArray[np.bool_]:
        """Which replicas have all of these features. Replicas seldom differ in theirs."""
        if all(features <= offered for offered in self._feature_sets):
            return np.ones(len(self.replicas), np.bool_)
        return np.array([features <= replica.spec.features for replica in self.replicas])

    def holding(self, adapter: str) -> NDArray[np.bool_]:
        """Which replicas can run a request with the adapter of this digest."""
        return np.array([replica.holds(adapter) for replica in self.replicas], np.bool_)

    def serves(self, adapter: str) -> bool:
        return any(replica.holds(adapter) for replica in self.replicas)

    def unsupported(self, features: frozenset[str]) -> list[str]:
        """Those of the features that the nearest replica lacks; none if a replica has them all."""
        lacking = [sorted(features - offered) for offered in self._feature_sets]
        return min(lacking, key=len, default=[])

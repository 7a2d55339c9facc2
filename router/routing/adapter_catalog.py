"""What each LoRA adapter's name means in the fleet, worked out from the replicas' reports.

There is no leader and no store. A load or an unload is a record with a version, and the newest
record of a name wins. Replicas and routers both keep the records, so either can restart and learn
them from the other. An adapter of --lora-modules has no version, and is only ever its replicas'
own: if their files differ, the name means those that most of them have.
"""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from octavo_core.protocol.adapters import AdapterSpec, ReplicaAdapters, forget_oldest_unloads
from router.routing.pool import Replica

logger = logging.getLogger(__name__)

BaseAndName = tuple[str, str]


class KnownAdapter(NamedTuple):
    base: str  # the model's name
    spec: AdapterSpec

    @property
    def name(self) -> str:
        return self.spec.name


class AdapterCatalog:
    """A name from --lora-modules outlives the last replica that has it by `linger` seconds, and by
    as long as its model has no replica at all."""

    def __init__(self, linger: float) -> None:
        self.served: dict[str, KnownAdapter] = {}  # by name, in order
        self.hidden: list[KnownAdapter] = []  # by a model, or by another model's adapter
        self.revision = 0  # of the run-time records
        self._linger = linger
        self._records: defaultdict[str, dict[str, AdapterSpec]] = defaultdict(dict)  # by base
        self._merged: dict[str, ReplicaAdapters] = {}  # each replica's latest report, by id
        self._at_start: dict[BaseAndName, AdapterSpec] = {}
        self._missing_since: dict[BaseAndName, float] = {}

    @property
    def may_expire(self) -> bool:
        """Whether time alone may change it."""
        return bool(self._missing_since or self.hidden)

    def find(self, name: str) -> KnownAdapter | None:
        return self.served.get(name)

    def named(self, name: str) -> list[KnownAdapter]:
        """Hidden ones too."""
        return [each for each in (self.find(name), *self.hidden) if each and each.name == name]

    def next_version(self, base: str, name: str) -> int:
        """The time, so that it also beats the records that this router has not heard of."""
        known = self._records[base].get(name)
        return max(time.time_ns() // 1000, known.version + 1 if known else 0)

    def newer_than(self, replica: Replica) -> Iterator[AdapterSpec]:
        """The records that a replica has yet to take. Only one that has the name needs an unload,
        or it would be sent again all those that it has dropped as too old."""
        for name, record in self._records.get(replica.spec.model.name, {}).items():
            own = replica.adapter_specs.get(name)
            if (own is None or record.supersedes(own)) and (record.digest or (own and own.digest)):
                yield record

    def failed_on(self, replica: Replica) -> Iterator[AdapterSpec]:
        """The records in force that a replica has taken and cannot serve."""
        for name, record in self._records.get(replica.spec.model.name, {}).items():
            own = replica.adapter_specs.get(name)
            if own and own.error and not record.supersedes(own):
                yield record

    def update(
        self, attached: Iterable[Replica], serving: Sequence[Replica], model_names: Container[str]
    ) -> None:
        """`serving` are the replicas that take requests. `model_names` has aliases too."""
        merged, self._merged = self._merged, {}
        for replica in attached:
            self._merged[replica.id] = report = replica.adapters
            if report.specs and report is not merged.get(replica.id):
                self.merge(replica.spec.model.name, report.specs)
        bases = {replica.spec.model.name for replica in serving}
        self._count_start_up_adapters(serving, bases)
        self._give_names(model_names, bases)

    def merge(self, base: str, specs: Iterable[AdapterSpec]) -> None:
        records = self._records[base]
        for spec in specs:
            if spec.version and (spec.name not in records or spec.supersedes(records[spec.name])):
                records[spec.name] = replace(spec, error="")
                self.revision += 1
        forget_oldest_unloads(records)

    def _count_start_up_adapters(self, serving: Iterable[Replica], bases: Container[str]) -> None:
        votes: defaultdict[BaseAndName, Counter[str]] = defaultdict(Counter)
        specs: dict[tuple[BaseAndName, str], AdapterSpec] = {}
        for replica in serving:
            base = replica.spec.model.name
            for spec in replica.start_up_adapters:
                votes[base, spec.name][spec.digest] += 1
                specs[(base, spec.name), spec.digest] = spec
        for key, counts in votes.items():
            _, digest = max((count, digest) for digest, count in counts.items())
            self._at_start[key] = specs[key, digest]
        now, before, self._missing_since = time.monotonic(), self._missing_since, {}
        for key in self._at_start.keys() - votes.keys():
            if key[0] in bases:
                if now - (since := before.get(key, now)) < self._linger:
                    self._missing_since[key] = since
                else:
                    del self._at_start[key]

    def _give_names(self, model_names: Container[str], bases: Container[str]) -> None:
        """Of several models' adapters under one name, one whose model is served comes first."""
        latest = self._at_start | {
            (base, name): record
            for base, records in self._records.items()
            for name, record in records.items()
        }
        loaded = [KnownAdapter(base, spec) for (base, _), spec in latest.items() if spec.digest]
        loaded.sort(key=lambda e: (e.name, e.base not in bases, -e.spec.version, e.base))
        before, self.served, self.hidden = self.served, {}, []
        for each in loaded:
            if each.name in model_names or each.name in self.served:
                self.hidden.append(each)
                continue
            self.served[each.name] = each
            if (old := before.get(each.name)) is None or old.spec.digest != each.spec.digest:
                logger.info("%s is adapter %.12s of %s.", each.name, each.spec.digest, each.base)
        for name in before.keys() - self.served.keys():
            logger.info("%s is no longer an adapter.", name)

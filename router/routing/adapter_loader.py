"""Loads and unloads a LoRA adapter on all the replicas of its base model.

A load has two phases. First every replica reads the files, which changes no name, so a failure
leaves everything as it was. Then they are given the record. Once one of them has taken it the
change is made, since every router passes it on to the others.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

from octavo_core.errors import (
    InvalidRequest,
    ModelNotFound,
    OctavoError,
    PermissionDenied,
    Unavailable,
)
from octavo_core.protocol.adapters import AdapterFault, AdapterReply, AdapterSpec
from octavo_core.protocol.pooling import Task
from octavo_core.settings.adapter_limits import MAX_PATH_CHARS, name_problem
from router.routing.fleet import Fleet
from router.routing.pool import Replica, ServedModel

logger = logging.getLogger(__name__)

READ_SECONDS = 300.0  # it may be a download
COMMIT_SECONDS = 30.0
DEPARTURE_SECONDS = 1.0  # a read can fail just before the router hears that its replica has gone


class AdapterLoader:
    """`caller` is the name of the key, for the log. Its right to call is not checked here."""

    def __init__(self, fleet: Fleet, replica_timeout: float) -> None:
        self._fleet = fleet
        self._replica_timeout = replica_timeout
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by name

    async def load(
        self, name: str, path: str, base_name: str = "", *, inplace: bool = False, caller: str
    ) -> ServedModel:
        _check_name(name)
        if not (0 < len(path) <= MAX_PATH_CHARS and path.isprintable()):
            reason = f"must have 1 to {MAX_PATH_CHARS} printable characters"
            raise InvalidRequest("lora_path", reason)
        base = await self._choose_base(name, base_name)
        self._check_is_free(name, base, inplace)
        await self._wait_for_replicas(base)
        if not (replicas := self._with_slots(base)):
            raise PermissionDenied(f"{base} takes no adapters: its workers need --enable-lora.")
        read = await self._read(replicas, name, path)
        async with self._locks.setdefault(name, asyncio.Lock()):
            self._check_is_free(name, base, inplace)  # again, since the reads took time
            holders = await self._commit(base, read)
        logger.info("Key %s has loaded adapter %s from %s.", caller, name, read.path)
        return ServedModel(holders[0].spec.model, len(holders), read)

    async def unload(self, name: str, *, caller: str) -> None:
        _check_name(name)
        await self._wait_for_the_fleet()
        async with self._locks.setdefault(name, asyncio.Lock()):
            fleet = self._fleet
            bases = [each.base for each in fleet.adapters.named(name)]
            if not bases:
                raise ModelNotFound(f"The adapter {name!r} cannot be found.")
            awaited = [base for base in bases if not fleet.is_retired(base)]
            if awaited and not any(map(fleet.replicas_of, awaited)):
                await self._wait_for_replicas(awaited[0])
            for base in bases:
                if self._with_slots(base):
                    await self._commit(base, AdapterSpec(name=name))
                else:  # no replica can take the record, and none serves the name
                    fleet.note_unload(base, name)
        logger.info("Key %s has unloaded adapter %s.", caller, name)

    async def _wait_for_the_fleet(self) -> None:
        """A router that has just started knows of no model, and so of no adapter."""
        fleet, deadline = self._fleet, time.monotonic() + self._replica_timeout
        if not await fleet.wait_for(
            lambda: (fleet.connected and fleet.catalog.models) or None, deadline
        ):
            raise self._no_replica("any model")

    async def _choose_base(self, name: str, base_name: str) -> str:
        await self._wait_for_the_fleet()
        fleet = self._fleet
        if base_name:
            if known := fleet.catalog.find(base_name):
                return known.name
            raise ModelNotFound(
                f"No base model is served as {base_name[:100]!r}. The base models are: "
                f"{', '.join(sorted(fleet.catalog.models))}."
            )
        if (loaded := fleet.adapters.find(name)) and not fleet.is_retired(loaded.base):
            return loaded.base
        models, serving = fleet.catalog.models, {pool.model.name for pool in fleet.serving()}
        # A model whose replicas are all away may be the one that takes adapters.
        away = [base for base in models.keys() - serving if not fleet.is_retired(base)]
        away = [base for base in away if models[base].task in (None, Task.GENERATE)]
        with_slots = [base for base in serving if self._with_slots(base)]
        bases = sorted(with_slots or away or serving or models)
        if len(bases) > 1:
            raise InvalidRequest("base_model_name", f"must be one of {', '.join(bases)}")
        return bases[0]

    def _check_is_free(self, name: str, base: str, inplace: bool) -> None:
        fleet = self._fleet
        if name in fleet.model_names():
            raise InvalidRequest("lora_name", f"{name!r} is the name of a base model")
        loaded = fleet.adapters.find(name)
        if loaded and loaded.base != base:
            if fleet.replicas_of(loaded.base):  # one whose model has gone does not keep the name
                reason = f"{name!r} is an adapter of {loaded.base}; unload it first"
                raise InvalidRequest("lora_name", reason)
        elif loaded and not inplace:
            # vLLM's clients look for these words.
            reason = f"{name!r} has already been loaded; set load_inplace to replace it"
            raise InvalidRequest("lora_name", reason)

    def _with_slots(self, base: str) -> list[Replica]:
        return [each for each in self._fleet.replicas_of(base) if each.spec.max_loras]

    async def _wait_for_replicas(self, base: str) -> None:
        fleet, deadline = self._fleet, time.monotonic() + self._replica_timeout
        if not await fleet.wait_for_replica(
            base, lambda: fleet.replicas_of(base) or None, deadline
        ):
            raise self._no_replica(base)

    def _no_replica(self, model: str) -> Unavailable:
        within = f"within {self._replica_timeout:g} s (--replica-timeout)"
        return Unavailable(f"No replica of {model} became ready {within}. Nothing has changed.")

    async def _read(self, replicas: Sequence[Replica], name: str, path: str) -> AdapterSpec:
        """What they have all found at the path. One that has left meanwhile has no say."""
        fleet = self._fleet
        reads = [fleet.client_of(r).read_adapter(r, name, path, READ_SECONDS) for r in replicas]
        replies = dict(zip(replicas, await asyncio.gather(*reads), strict=True))
        silent = {r for r, reply in replies.items() if reply.fault is AdapterFault.UNAVAILABLE}
        deadline = time.monotonic() + DEPARTURE_SECONDS
        await fleet.wait_for(lambda: not any(map(fleet.is_attached, silent)) or None, deadline)
        found: defaultdict[str, list[Replica]] = defaultdict(list)  # by digest
        failed = {}
        for replica, reply in replies.items():
            if reply.spec:
                found[reply.spec.digest].append(replica)
            elif replica not in silent or fleet.is_attached(replica):
                failed[replica] = reply
        if failed or not found:
            raise _error_of(failed or replies, len(replies))
        if len(found) > 1:
            groups = (f"{digest:.12} on {each[0].id}" for digest, each in sorted(found.items()))
            reason = f"the replicas have different files there ({', '.join(groups)})"
            raise InvalidRequest("lora_path", f"{reason}. Nothing has changed")
        return next(reply.spec for reply in replies.values() if reply.spec)

    async def _commit(self, base: str, spec: AdapterSpec) -> list[Replica]:
        """Returns the replicas that have the record, once this router has heard so from them."""
        fleet, name, replicas = self._fleet, spec.name, self._with_slots(base)
        record = replace(spec, version=fleet.adapters.next_version(base, name))
        deadline = time.monotonic() + COMMIT_SECONDS
        sends = [fleet.client_of(r).change_adapters(r, [record], COMMIT_SECONDS) for r in replicas]
        replies = await asyncio.gather(*sends)
        answered = [each for each, reply in zip(replicas, replies, strict=True) if not reply.fault]

        def lags(replica: Replica) -> bool:
            own = replica.adapter_specs.get(name)
            return fleet.is_attached(replica) and (own is None or record.supersedes(own))

        await fleet.wait_for(lambda: not any(map(lags, answered)) or None, deadline)
        owns = {each: own for each in replicas if (own := each.adapter_specs.get(name))}
        if any(own.supersedes(record) and own.digest != record.digest for own in owns.values()):
            raise Unavailable(f"A later change to {name!r} has overtaken this one.")
        taken = {each: own for each, own in owns.items() if not record.supersedes(own)}
        if holders := [each for each, own in taken.items() if not own.error]:
            return holders
        reasons = [own.error for own in taken.values()] + [each.error for each in replies]
        reason = next(filter(None, reasons), "none is left").rstrip(".")
        raise Unavailable(
            f"No replica of {base} has confirmed the change to {name!r}: {reason}. "
            "It may yet take effect; send it again."
        )


def _check_name(name: str) -> None:
    if problem := name_problem(name):
        raise InvalidRequest("lora_name", problem)


def _error_of(failed: dict[Replica, AdapterReply], asked: int) -> OctavoError:
    replica, reply = min(failed.items(), key=lambda item: item[1].fault is AdapterFault.UNAVAILABLE)
    where = f" (on {len(failed)} of {asked} replicas, such as {replica.id})" * (asked > 1)
    reason = f"{reply.error.rstrip('.')}{where}. Nothing has changed"
    match reply.fault:
        case AdapterFault.INVALID:
            return InvalidRequest("lora_path", reason)
        case AdapterFault.LIMIT:
            return InvalidRequest("lora_name", reason)
        case AdapterFault.NOT_ALLOWED:
            return PermissionDenied(f"The adapter may not be loaded: {reason}.")
        case AdapterFault.NOT_FOUND:
            return ModelNotFound(f"No adapter was found: {reason}.")
        case _:
            return Unavailable(f"The adapter was not read: {reason}.")

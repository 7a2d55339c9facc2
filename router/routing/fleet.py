"""The router's picture of the fleet: a client of every scheduler, and their replicas in pools."""

import asyncio
import contextlib
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from octavo_core.api.pooling import ANY_TASK, wrong_task
from octavo_core.errors import InvalidRequest, ModelNotFound, StartupError, Unavailable
from octavo_core.protocol.adapters import AdapterSpec
from octavo_core.protocol.pooling import Task
from octavo_core.protocol.replica import ModelSpec
from octavo_core.protocol.step_stats import Record
from octavo_core.runtime import rpc
from octavo_core.settings.service import DialSettings, ServiceSettings
from router.routing.adapter_catalog import AdapterCatalog, KnownAdapter
from router.routing.adapter_sync import AdapterSync
from router.routing.catalog import Catalog
from router.routing.pool import Ejection, Pool, Replica
from router.routing.scheduler_client import SchedulerClient
from router.routing.tokenizer_store import TokenizerStore

logger = logging.getLogger(__name__)

T = TypeVar("T")
PoolKey = tuple[str, str]  # name and identity

RESOLVE_SECONDS = 2.0
REDIAL_SECONDS = 0.25
MAX_ADAPTERS_NAMED = 8  # in an error
LONG_PROMPTS_KEPT = 256  # for the doctor


def pool_key(model: ModelSpec) -> PoolKey:
    return model.name, model.identity


class LongPrompt(NamedTuple):
    time: float  # in seconds since 1970
    model: str
    outcome: str  # an `Outcome`


class Fleet:
    """A pool and its tokenizer outlive the last replica by `linger` seconds, for which its
    requests wait for the next one. Its name stays in the catalog."""

    def __init__(
        self,
        service: ServiceSettings,
        dial: DialSettings,
        linger: float,
        expected_models: Iterable[str] = (),
        *,
        warms_up_grammars: bool = False,
    ) -> None:
        rpc.check_dialling(dial.scheduler_address, service)
        self._service = service
        self._names = dial.scheduler_address
        self._linger = linger
        self._clients: dict[str, SchedulerClient] = {}
        self.pools: dict[PoolKey, Pool] = {}
        self.catalog = Catalog(expected_models)
        self.adapters = AdapterCatalog(linger)
        self.ejected: dict[str, Ejection] = {}  # by replica id
        # By model name: calls that a replica failed, and requests moved out of a queue.
        self.failures: Counter[str] = Counter()
        self.requeued: Counter[str] = Counter()
        self.long_prompts: Counter[tuple[str, str]] = Counter()  # by model name and `Outcome`
        self.latest_long_prompts: deque[LongPrompt] = deque(maxlen=LONG_PROMPTS_KEPT)
        self.tokenizers = TokenizerStore(
            self._clients.values, self.pools.values, self.wake_waiters, warms_up_grammars
        )
        self.version_mismatches: dict[str, str] = {}  # by address: why that scheduler is unusable
        self.unreachable: dict[str, str] = {}  # by address: why it has no stream, if not for that
        self._addresses: set[str] = set()
        self._emptied_at: dict[PoolKey, float] = {}
        self._closed = False
        self._tasks = asyncio.TaskGroup()
        self._spawned: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()

    @property
    def connected(self) -> bool:
        return any(client.connected for client in self._clients.values())

    def replicas(self) -> list[Replica]:
        """All that are attached, the draining and the ejected too."""
        # By id, since one scheduler may have been reached at two addresses.
        found: dict[str, Replica] = {}
        for client in reversed(self._clients.values()):
            found |= client.replicas
        return list(found.values())

    def serving(self) -> list[Pool]:
        """The pools that can take a request now."""
        is_ready = self.tokenizers.is_ready
        return [pool for pool in self.pools.values() if pool.replicas and is_ready(pool.model)]

    def count_long_prompt(self, model: str, outcome: str) -> None:
        self.long_prompts[model, outcome] += 1
        self.latest_long_prompts.append(LongPrompt(time.time(), model, outcome))

    def replicas_of(self, name: str) -> list[Replica]:
        """Those that take requests for a base model, of any identity."""
        pools = (pool for pool in self.pools.values() if pool.model.name == name)
        return [replica for pool in pools for replica in pool.replicas]

    def model_names(self) -> set[str]:
        """Of the base models that have a pool or are expected, with their aliases."""
        expected = (model for model in self.catalog.models.values() if model.expected)
        names = [(model.name, *model.aliases) for model in expected]
        names += [(pool.model.name, *pool.model.aliases) for pool in self.pools.values()]
        return set[str]().union(*names)

    def is_retired(self, name: str) -> bool:
        """Whether a base model has been without replicas for long, and is not expected back."""
        known = self.catalog.models.get(name)
        return not (known and known.expected) and all(each != name for each, _ in self.pools)

    def pool_for(self, name: str, tasks: Sequence[Task] = ANY_TASK) -> Pool | None:
        """The pool for a new request, or None if it has to wait for one."""
        serving = self.serving()
        if not (name := name or self._only_model(serving, tasks)):
            return None
        if all(known != name for known, _ in self.pools):
            models = (pool.model for pool in [*serving, *self.pools.values()])
            name = next((model.name for model in models if name in model.aliases), name)
        if pools := [pool for pool in serving if pool.model.name == name]:
            # Several only during an update. By load, each gets the share that it can carry.
            return pools[0] if len(pools) == 1 else min(pools, key=lambda p: p.requests.mean())
        names = sorted({pool.model.name for pool in serving})
        if names and not self.catalog.find(name):
            names += islice(self.adapters.served, MAX_ADAPTERS_NAMED)
            names += ["and more"] * (len(self.adapters.served) > MAX_ADAPTERS_NAMED)
            raise ModelNotFound(
                f"No model is served as {name[:100]!r}. The models are: {', '.join(names)}."
            )
        return None

    def _only_model(self, serving: Sequence[Pool], tasks: Sequence[Task]) -> str:
        """For a call that names none. "" while the models that it could mean have no replica."""
        known = {model.name for model in self.catalog.for_tasks(tasks)}
        if serving and not known:
            raise wrong_task((pool.model for pool in serving), tasks)
        names = sorted(known.intersection(pool.model.name for pool in serving))
        if len(names) > 1:
            raise InvalidRequest("model", f"must be one of {', '.join(names)}")
        return names[0] if names else ""

    def pool_for_adapter(self, adapter: KnownAdapter) -> Pool | None:
        """As `pool_for`, among the pools that hold its digest."""
        pools = [pool for pool in self.serving() if pool.model.name == adapter.base]
        if holders := [pool for pool in pools if pool.serves(adapter.spec.digest)]:
            return min(holders, key=lambda pool: pool.requests.mean())
        self.check_adapter_can_come(adapter, self.replicas_of(adapter.base))
        return None

    def check_adapter_can_come(self, adapter: KnownAdapter, replicas: Sequence[Replica]) -> None:
        """Raise `Unavailable` if a request would wait in vain for one of these to get it."""
        name, digest = adapter.name, adapter.spec.digest
        if not replicas or any(each.holds(digest) for each in replicas):
            return
        if (current := self.adapters.find(name)) is None or current.spec.digest != digest:
            raise Unavailable(
                f"Adapter {name} was {'replaced' if current else 'unloaded'} while the request "
                "ran, and no replica has the weights that it began with."
            )
        specs = (each.adapter_specs.get(name) for each in replicas if each.spec.max_loras)
        if all(own and own.error and not current.spec.supersedes(own) for own in specs):
            # The reason is kept from the caller, since it names the server's paths.
            raise Unavailable(
                f"No replica of {adapter.base} can serve adapter {name}; `octavo doctor` says why."
            )

    def note_unload(self, base: str, name: str) -> None:
        """For an unload that no replica can be told of now."""
        version = self.adapters.next_version(base, name)
        self.adapters.merge(base, [AdapterSpec(name=name, version=version)])
        self._update_adapters()

    def client_of(self, replica: Replica) -> SchedulerClient:
        return self._clients[replica.scheduler]

    def attached(self, replica_id: str) -> Replica | None:
        """The replica of that id, even if it is leaving or has been taken out."""
        found = (client.replicas.get(replica_id) for client in self._clients.values())
        return next(filter(None, found), None)

    def is_attached(self, replica: Replica) -> bool:
        """Whether its scheduler would still run a request on it."""
        client = self._clients.get(replica.scheduler)
        listed = client is not None and client.replicas.get(replica.id) is replica
        return listed and not replica.leaving

    def takes_requests(self, replica: Replica) -> bool:
        return self.is_attached(replica) and replica.id not in self.ejected

    def eject(self, ejection: Ejection) -> None:
        self.ejected[ejection.replica_id] = ejection
        self._regroup()

    def restore(self, replica_id: str) -> None:
        del self.ejected[replica_id]
        self._regroup()

    def explain_ejections(self, name: str) -> str:
        """A sentence to follow an error that a model has no replica, if ejections are a cause."""
        errors = [each.error for each in self.ejected.values() if each.model == name]
        return f" Replicas taken out for failing: {len(errors)} ({errors[-1]})." if errors else ""

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Do work on the side, for no longer than the fleet is followed."""
        task = asyncio.create_task(work)
        self._spawned.add(task)
        task.add_done_callback(self._spawned.discard)
        return task

    async def read_records(
        self, seconds: float, steps: int, patience: float
    ) -> dict[str, Record | None]:
        """Each connected scheduler's step statistics, by address; None if it did not answer."""
        clients = [client for client in self._clients.values() if client.connected]
        records = await asyncio.gather(*(c.read_record(seconds, steps, patience) for c in clients))
        return {client.address: record for client, record in zip(clients, records, strict=True)}

    async def wait_for(self, find: Callable[[], T | None], deadline: float) -> T | None:
        """Call `find` whenever the fleet changes, until it finds something or time is up.

        Raises `Unavailable` in place of returning None if it knows a better reason than the time.
        """
        while not self._closed:
            if (found := find()) is not None:
                return found
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._changed.wait()
            except TimeoutError:
                if self.version_mismatches and not self.serving():
                    reason = min(self.version_mismatches.values())
                    raise Unavailable(f"The router can use no replica: {reason}.") from None
                return None
        raise Unavailable("The router is shutting down.")

    async def wait_for_replica(
        self, name: str, find: Callable[[], T | None], deadline: float
    ) -> T | None:
        """As `wait_for`, and a call that has to wait counts as demand for the model."""
        if not self._closed and (found := find()) is not None:
            return found
        known = self.catalog.find(name)
        with known.awaited() if known else contextlib.nullcontext():
            return await self.wait_for(find, deadline)

    def close(self) -> None:
        """End every wait for a replica."""
        self._closed = True
        self.wake_waiters()

    def wake_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Follow the schedulers until cancelled."""
        try:
            await self._follow_all()
        finally:
            for task in self._spawned:
                task.cancel()

    async def _follow_all(self) -> None:
        followers: dict[str, asyncio.Task[None]] = {}
        async with self._tasks:
            self._tasks.create_task(AdapterSync(self.adapters, self._clients.values).run())
            while True:
                self._addresses = await rpc.resolve(self._names)
                followers = {at: task for at, task in followers.items() if not task.done()}
                for address in self._addresses - followers.keys():
                    followers[address] = self._tasks.create_task(self._follow(address))
                self._forget_retired()
                await asyncio.sleep(RESOLVE_SECONDS)

    async def _follow(self, address: str) -> None:
        """A scheduler that leaves DNS keeps its stream, since it may only be draining."""
        last_reason = ""
        while address in self._addresses:
            connected, reason = await self._connect(address)
            self.unreachable.pop(address, None)
            if address not in self.version_mismatches:
                self.unreachable[address] = reason
            if connected:
                logger.warning("Lost the scheduler at %s: %s.", address, reason)
                last_reason = ""
            elif reason != last_reason:
                logger.warning("Waiting for the scheduler at %s: %s.", address, reason)
                last_reason = reason
            await asyncio.sleep(REDIAL_SECONDS)
        self.unreachable.pop(address, None)
        self.version_mismatches.pop(address, None)

    async def _connect(self, address: str) -> tuple[bool, str]:
        """Serve one stream. Returns whether the scheduler answered, and why the stream ended."""
        try:
            client = self._clients[address] = SchedulerClient(address, self._service, self._regroup)
        except StartupError as error:  # the authority's file is read anew, and may be in mid-swap
            return False, str(error).rstrip(".")
        try:
            reason = await client.run()
        finally:
            del self._clients[address]
        if client.version_mismatch:
            self.version_mismatches[address] = client.version_mismatch
        else:
            self.version_mismatches.pop(address, None)
        return client.connected, reason

    def _regroup(self) -> None:
        groups: defaultdict[PoolKey, dict[str, Replica]] = defaultdict(dict)
        leaving: defaultdict[PoolKey, list[Replica]] = defaultdict(list)
        for client in self._clients.values():
            if client.connected:
                self.version_mismatches.pop(client.address, None)
                self.unreachable.pop(client.address, None)
            for replica in client.replicas.values():
                if replica.leaving:
                    leaving[pool_key(replica.spec.model)].append(replica)
                elif replica.id not in self.ejected:
                    # By id, since one scheduler may have been reached at two addresses.
                    groups[pool_key(replica.spec.model)].setdefault(replica.id, replica)
        for key, replicas in groups.items():
            if key not in self.pools:
                self._add_pool(next(iter(replicas.values())).spec.model)
        for key, pool in self.pools.items():
            pool.set_leaving(leaving[key])
            members = list(groups[key].values())
            if members == pool.replicas:
                continue
            pool.set_replicas(members)
            logger.info("Replicas of %s (identity %.12s): %d.", *key, len(members))
            if members:
                self._emptied_at.pop(key, None)
                self.tokenizers.need(pool.model, self._tasks)
            else:
                self._emptied_at[key] = time.monotonic()
        self.catalog.update([pool.model for pool in self.pools.values() if pool.replicas])
        self._update_adapters()

    def _update_adapters(self) -> None:
        serving = [replica for pool in self.pools.values() for replica in pool.replicas]
        self.adapters.update(self.replicas(), serving, self.model_names())
        self.wake_waiters()

    def _add_pool(self, model: ModelSpec) -> None:
        for other in self.pools.values():
            if other.model.name == model.name:
                logger.warning(
                    "%s has come under two identities, %.12s and %.12s, which differ in %s. "
                    "No request that has output moves between them.",
                    *(
                        model.name,
                        other.model.identity,
                        model.identity,
                        _difference(other.model, model),
                    ),
                )
        self.pools[pool_key(model)] = Pool(model)

    def _forget_retired(self) -> None:
        for key, since in list(self._emptied_at.items()):
            if time.monotonic() - since > self._linger:
                del self._emptied_at[key], self.pools[key]
        self.tokenizers.forget_unused()
        if self.adapters.may_expire:
            self._update_adapters()


def _difference(old: ModelSpec, new: ModelSpec) -> str:
    visible = [
        f"{label} ({getattr(old, field)!s:.12} and {getattr(new, field)!s:.12})"
        for field, label in (
            ("block_size", "block size"),
            ("vocab_size", "vocabulary"),
            ("tokenizer_digest", "tokenizer or chat template"),
        )
        if getattr(old, field) != getattr(new, field)
    ]
    return ", ".join(visible) or "weights, dtype or rope settings"

"""Where one call can go: what it needs of a replica, who caches it, and who has turned it down."""

from collections.abc import Collection
from operator import attrgetter

from kv_registry.lookup import Holders, PrefixLookup
from kv_registry.prefix_keys import indexed_prefixes
from octavo_core.frontend.input_processor import Prepared
from octavo_core.protocol.adapters import ReplicaAdapters
from octavo_core.protocol.features import needed_features
from octavo_core.protocol.request import Request
from octavo_core.settings.router import RouterSettings
from router.routing.adapter_catalog import KnownAdapter
from router.routing.attempts import History
from router.routing.fleet import Fleet, pool_key
from router.routing.kv_costs import can_pull
from router.routing.policy import HASHED_TOKENS, Route, RouteInput, choose, route_to
from router.routing.pool import AdapterSlot, Pool, Replica
from router.routing.supply import Supply

# Models that agree in these accept the same inputs, and make the same prompts of them.
_input_format = attrgetter("tokenizer_digest", "template_kwargs", "vocab_size", "images")


class RouteFinder:
    def __init__(
        self,
        fleet: Fleet,
        lookup: PrefixLookup | None,
        settings: RouterSettings,
        prepared: Prepared,
        history: History,
    ) -> None:
        first = prepared.requests[0]
        self.model = prepared.model_spec
        self.refusers: set[str] = set()  # replicas whose queues were full
        self.cached_tokens = 0  # that the replica it last went to was expected to have
        self._fleet = fleet
        self._lookup = lookup
        self._settings = settings
        self._history = history
        self._goes_by_index = settings.routing_policy == "prefix"
        self._key = pool_key(self.model)
        pools = self.model.pooling is not None  # its many prompts go by load, and have no output
        goes_by_prefix = first.sampling.prompt_logprobs is None and not pools
        self._prefix_keys = indexed_prefixes(first.prompt_hashes) if goes_by_prefix else []
        self._features = needed_features([first] if pools else prepared.requests)
        output_tokens = 0 if pools else first.sampling.max_tokens
        self._context_tokens = max(prepared.prompt_lengths) + output_tokens
        leading = (image.digest for image in first.images if image.start < HASHED_TOKENS)
        self._image = next(leading, b"")
        self._holders: Holders | None = None
        self._counted_in: tuple[Pool, str] | None = None
        self._adapter = prepared.adapter and KnownAdapter(self.model.name, prepared.adapter)
        self._digest = first.adapter
        self._adapter_counted_on: Replica | None = None
        # Replicas that turned out not to hold its adapter, each with the report that said it did.
        self._without_adapter: dict[Replica, ReplicaAdapters] = {}

    @property
    def pool(self) -> Pool | None:
        """The call's own, while it has a replica that holds the call's adapter, if any."""
        pool = self._fleet.pools.get(self._key)
        return pool if pool and pool.serves(self._digest) else None

    async def look_up_prefix(self) -> None:
        """Ask Redis, if the answer could decide on a replica or on a source."""
        self._holders = None
        if self._lookup is None or (pool := self.pool) is None:
            return
        if pool.has_peers or (self._goes_by_index and len(pool.replicas) > 1):
            keys, tiers = self._prefix_keys, pool.has_tiers
            self._holders = await self._lookup.find(keys, lower_tiers=tiers) if keys else Holders()

    def route(self, prefill_tokens: int, origin: Replica | None = None) -> Route | None:
        """The policy's choice within the call's own pool. `origin` is where it last ran."""
        if (pool := self.pool) is None:
            return None
        route_input, policy = self._input(prefill_tokens, origin), self._settings.routing_policy
        return choose(policy, pool, route_input, self._holders, self._excluded())

    def route_to(self, replica: Replica, reason: str, prefill_tokens: int) -> Route:
        pool = self._fleet.pools[self._key]
        return route_to(replica, reason, pool, self._input(prefill_tokens), self._holders)

    def _input(self, prefill_tokens: int, origin: Replica | None = None) -> RouteInput:
        return RouteInput(
            prefill_tokens=prefill_tokens,
            context_tokens=self._context_tokens,
            prefix_keys=self._prefix_keys,
            features=self._features,
            adapter=self._digest,
            image=self._image,
            origin=origin,
            distrusted=self._history.distrusted,
        )

    def route_prefill(self, request: Request, unfit: Collection[str] = ()) -> Route | None:
        """The prefill replica that is best for the call's prompt, by cache and backlog."""
        if (pool := self.pool) is None:
            return None
        route_input = RouteInput(
            prefill_tokens=len(request.prompt) + len(request.output),
            context_tokens=len(request.prompt) + request.sampling.max_tokens,
            prefix_keys=self._prefix_keys,
            features=needed_features([request]),
            adapter=self._digest,
            image=self._image,
            for_prefill=True,
            distrusted=self._history.distrusted,
        )
        excluded = self._excluded().union(unfit)
        return choose("prefix", pool, route_input, self._known_holders(pool), excluded)

    def other_pool(self) -> Pool | None:
        """Another identity of the call's model, with a replica that has not turned it down."""
        pools = [
            pool
            for pool in self._fleet.serving()
            if pool.model.name == self.model.name
            and pool.model.identity != self.model.identity
            and {each.id for each in pool.replicas if each.holds(self._digest)} - self._excluded()
        ]
        return min(pools, key=lambda pool: pool.requests.mean(), default=None)

    def suits(self, replica: Replica) -> bool:
        """Whether the call could run there, if need be from its start."""
        model = replica.spec.model
        return (
            replica.id not in self._history.faults
            and self._features <= replica.spec.features
            and replica.holds(self._digest)
            and self._context_tokens <= model.max_model_len
            and _input_format(model) == _input_format(self.model)
            and self._fleet.takes_requests(replica)
        )

    def would_wait_for_a_slot(self, replica: Replica) -> bool:
        return bool(self._digest) and replica.slot_for(self._digest) is AdapterSlot.TAKEN

    def note_no_adapter(self, replica: Replica) -> None:
        self._without_adapter[replica] = replica.adapters

    def check_adapter_can_come(self) -> None:
        if self._adapter and (pool := self._fleet.pools.get(self._key)):
            self._fleet.check_adapter_can_come(self._adapter, pool.replicas)

    def tokens_cached_on(self, replica: Replica) -> int:
        pool = self._fleet.pools.get(self._key)
        return Supply(pool, self._holders, ()).held(replica) if pool and self._holders else 0

    def cost_of_taking(self, origin: Replica, target: Replica) -> float:
        """The time to get a token that is cached on `origin`, as a share of computing it."""
        is_trusted = origin.can_send and origin.id not in self._history.distrusted
        if not (is_trusted and can_pull(target.spec, origin.spec)):
            return 1.0
        return min(1.0, target.rates.compute / target.rates.peer)

    def note_computed(self, replica: Replica) -> None:
        """The replica has the call's prompt. That is worth remembering if Redis does not."""
        if self._holders is None and (pool := self._fleet.pools.get(self._key)) and pool.has_peers:
            pool.recent.add(self._prefix_keys, replica.id)

    def _known_holders(self, pool: Pool) -> Holders:
        return pool.recent.holders(self._prefix_keys) if self._holders is None else self._holders

    def sent(self, route: Route, prefill_tokens: int) -> None:
        """Keep the call among the open prefixes and adapters of its latest replica."""
        # Hashing does not know what is cached, but has chosen the place where it would be.
        is_guess = route.reason == "hash" and self._holders is None and not route.source
        lacking = 0 if is_guess else route.prefill_tokens + route.pulled_tokens
        self.cached_tokens = prefill_tokens - lacking
        self.close()
        pool = self._fleet.pools[self._key]
        if route.source:
            pool.expect_pull(route.replica, route.source.replica_id, route.pulled_tokens)
        if self._digest:
            self._adapter_counted_on = route.replica
            route.replica.add_adapter_calls(self._digest, 1)
        if pool.has_peers or (self._lookup and self._goes_by_index):
            self._counted_in = pool, route.replica.id
            pool.prefixes.add(self._prefix_keys, route.replica.id)

    def close(self) -> None:
        if self._counted_in:
            self._counted_in[0].prefixes.remove(self._prefix_keys, self._counted_in[1])
            self._counted_in = None
        if self._adapter_counted_on:
            self._adapter_counted_on.add_adapter_calls(self._digest, -1)
            self._adapter_counted_on = None

    def why_no_route(self) -> str:
        model = "{} (identity {:.12})".format(*self._key)
        if self._adapter:
            model += f" with adapter {self._adapter.name}"
        if self.pool and (missing := self.pool.unsupported(self._features)):
            return f"The request uses {', '.join(missing)}, which no replica of {model} supports."
        within = f"within {self._settings.replica_timeout:g} s (--replica-timeout)"
        ejections = self._fleet.explain_ejections(self.model.name)
        return f"No replica of {model} could take the request {within}.{ejections}"

    def _excluded(self) -> set[str]:
        outdated = (r.id for r, report in self._without_adapter.items() if r.adapters is report)
        return self.refusers.union(self._history.faults, outdated)

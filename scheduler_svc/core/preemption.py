"""Who gives way: to a waiting request that should not wait, or to an output that needs a block.

Most waiting requests simply take the next free row in their key's turn. Three kinds may preempt:

- A key that had nothing waiting gets its share of the rows and the KV at once, from the keys that
  hold more than theirs, in running or staged requests. Those then have a backlog, so they cannot
  take it back.
- The key whose turn it is preempts once it is behind by more than the two requests take to
  start. So the longer they are, and the more there is to recompute, the longer the turns.
- A request preempts one of its own key that the policy ranks lower.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from octavo_core.protocol.replica import ReplicaSpec
from scheduler_svc.core.attention_ranks import Placement, ReplicaKVCache
from scheduler_svc.core.kv_loads.loader import KVLoader
from scheduler_svc.core.placement import Promise, place
from scheduler_svc.core.queues.fair_queue import FairQueue, Key
from scheduler_svc.core.queues.shares import LOOKAHEAD_STEPS, ByKey
from scheduler_svc.core.request_state import RequestState, RunningRequest
from scheduler_svc.core.row_table import Rows
from scheduler_svc.core.running_batch import RunningBatch

# After this, newcomers neither overtake a key's next request nor preempt it, while it is that key's
# only one. It may need the whole pool.
MAX_OVERTAKEN = 64


@dataclass(slots=True)
class _Picks:
    """The waiting requests that have room in the plan being made."""

    tokens: dict[RequestState, int] = field(default_factory=dict)  # of each, that are not cached
    promises: list[Promise] = field(default_factory=list)
    next_hashes: set[bytes] = field(default_factory=set)  # of the first block that each computes


class Preemptor:
    def __init__(
        self,
        spec: ReplicaSpec,
        batch: RunningBatch,
        kv_cache: ReplicaKVCache,
        queue: FairQueue,
        loader: KVLoader,
        must_wait: Callable[[RequestState], bool],
        preempt: Callable[[RunningRequest], None],
    ) -> None:
        self._spec = spec
        self._pool_tokens = spec.tokens_in(spec.num_blocks)
        self._batch = batch
        self._kv_cache = kv_cache
        self._queue = queue
        self._shares = queue.shares
        self._loader = loader
        self._must_wait = must_wait
        self._preempt = preempt
        self._picks = _Picks()
        self._clearing: int | None = None  # the attention rank of a waiting request's last victim

    # ---- For an output ----

    def heaviest_last(self, rows: Rows) -> Rows:
        """Decoding rows, in the order in which they get scarce blocks."""
        return rows[self._kv_loads(rows).argsort(kind="stable")]

    def make_room(self, running: RunningRequest, planned: Rows) -> int:
        """Preempt until a request's next token fits or it is the victim. Returns its capacity."""
        # One that has an entry in this plan needs its blocks until the plan is made.
        spared = set(planned.tolist())
        owner = self._batch.attention_ranks[running.attention_rank]
        while (capacity := owner.kv_cache.capacity(running.blocks)) <= running.num_scheduled_tokens:
            rows = [each.row for each in self._batch.running if each.row in owner.rows]
            rows = [row for row in rows if row not in spared]
            last = (
                self.heaviest_last(np.array(rows)).item(-1) if self._queue.is_shared else rows[-1]
            )
            if self._loader.give_way(self._batch.by_row[last], running.state):
                continue
            if self._loader.returns_blocks(running.attention_rank):
                break
            # It waits for an earlier output to preempt it, but an earlier admission never would.
            if last != running.row or self._loader.has_loaded(running.attention_rank):
                self._preempt(self._batch.by_row[last])
            if last == running.row:
                return 0
        return capacity

    def _kv_loads(self, rows: Rows) -> ByKey:
        loads = self._held() * self._shares.costs
        self._heaviest(loads, 0)  # so that no spared key comes last
        return loads[self._shares.owners[rows]]

    def _held(self) -> ByKey:
        return self._queue.holdings.by_key(self._batch.table)

    # ---- For waiting requests ----

    def pick(self) -> dict[RequestState, int]:
        """Make room. Returns the requests that are to be admitted first, with their new tokens."""
        queue = self._queue
        self._picks = _Picks()
        for key in list(queue.reranked):
            self._pick_urgent(key)
        if queue.is_shared:
            for key in list(queue.newcomers):
                if key in queue.newcomers:  # it may have just been preempted
                    self._pick_share(key)
            self._pick_turn(queue.first_key())
        return self._picks.tokens

    def _pick_urgent(self, key: Key) -> None:
        if not key.waiting.outranked(key.running):
            del self._queue.reranked[key]
            return
        first = self._first_not_loading(key)
        # If it fits as things are, it has given nothing up, and waits for its key's turn.
        if first is None or self._must_wait(first) or self._fits(first):
            return
        outranked = key.waiting.outranked
        fits = self._preempt_for(
            first, lambda: outranked(self._victims(key)) or outranked(key.running)
        )
        if fits and self._queue.is_shared:
            self._add(first)

    def _first_not_loading(self, key: Key) -> RequestState | None:
        """A key's first request or, while some wait for their KV, one no less urgent than they."""
        priority = math.inf
        for state in self._queue.candidates(key):
            if state.request.priority > priority:
                break
            priority = state.request.priority
            if not self._loader.must_wait(state):
                return state
        return None

    def _pick_share(self, key: Key) -> None:
        first = self._queue.first_key()
        overtakes = first is not key and not first.running and first not in self._queue.newcomers
        if overtakes and first.overtaken >= MAX_OVERTAKEN:
            return
        for state in self._queue.candidates(key):
            if not self._is_ready(state):
                continue
            is_due = self._is_within_share(key, state)
            if not is_due or not self._take_share(key, state):
                # The key whose turn it is tries again, if the one in its way is only spared.
                is_spared = is_due and key is first and self._excess(key).max() > 1
                if not (is_spared or (is_due and self._loader.is_giving_way)):
                    self._queue.newcomers.pop(key, None)
                return
            self._add(state)
            first.overtaken += overtakes

    def _take_share(self, key: Key, state: RequestState) -> bool:
        """Returns whether the request fits. A load's blocks come only once it has ended."""
        if self._preempt_for(state, lambda: self._over_share(key)):
            return True
        lacking = state.num_tokens if self._has_row() and not self._loader.returns_blocks() else 0
        while lacking > 0 and (staged := self._staged_over_share(key)):
            self._loader.release(staged)
            self._queue.newcomers.pop(self._queue.key_of(staged), None)
            if self._fits(state):
                return True
            lacking -= staged.num_tokens
        return False

    def _pick_turn(self, key: Key) -> None:
        if self._picks_of(key) or not self._has_budget(key):
            return
        waiting = (each for each in self._queue.candidates(key) if not self._must_wait(each))
        state = next(waiting, None)
        if state and self._preempt_for(state, lambda: self._far_ahead(key, state)):
            self._add(state)

    def _preempt_for(
        self, state: RequestState, victim: Callable[[], RunningRequest | None]
    ) -> bool:
        """Returns whether the request fits in the end."""
        self._clearing = None
        while not self._fits(state):
            if (running := victim()) is None:
                return False
            if self._has_row() and self._loader.give_way(running, state):
                continue
            self._clearing = running.attention_rank
            self._preempt(running)
        return True

    # ---- Victims ----

    def _victims(self, key: Key) -> list[RunningRequest]:
        """The room must all be on one attention rank, so it is sought where some has been made."""
        if self._clearing is None:
            return key.running
        return [e for e in key.running if e.attention_rank == self._clearing] or key.running

    def _is_within_share(self, key: Key, state: RequestState) -> bool:
        """With the request. A share too small for a row is a row, unless the key is in debt."""
        picks, fraction = self._picks_of(key), self._shares.fractions().item(key.slot)
        most_rows = max(fraction * self._spec.max_num_seqs, 0 if key.in_debt else 1)
        if len(key.running) + len(picks) + 1 > most_rows or not self._has_budget(key):
            return False
        staged = [each for each in self._loader.staged if each.request.tenant == key.tenant]
        tokens = self._held_with(dict.fromkeys([*staged, *picks, state])).item(key.slot)
        return tokens <= fraction * self._pool_tokens or bool(self._place(state, needs_row=False))

    def _held_with(self, waiting: Iterable[RequestState]) -> ByKey:
        held = self._held()
        for state in waiting:
            slot, hashes = self._queue.key_of(state).slot, self._kv_cache.reusable_hashes(state)
            held[slot] += self._queue.holdings.added_by(slot, state.num_tokens, hashes)
        return held

    def _staged_over_share(self, key: Key) -> RequestState | None:
        """The latest of the other key that is furthest over its share of the KV."""
        if not (staged := self._loader.staged):
            return None
        excess = self._held_with(staged) / np.maximum(
            self._shares.fractions() * self._pool_tokens, 1
        )
        excess[key.slot] = 0
        others = {each: excess.item(self._queue.key_of(each).slot) for each in reversed(staged)}
        latest = max(others, key=others.__getitem__)
        return latest if others[latest] > 1 else None

    def _excess(self, key: Key) -> ByKey:
        """Above 1 for the other keys that hold more than their shares of whatever has run out."""
        shares, fractions = self._shares, self._shares.fractions()
        if self._has_row():
            held, share = self._held(), fractions * self._pool_tokens
        else:
            held, share = shares.rows, fractions * self._spec.max_num_seqs
        excess = held / np.maximum(share, 1)
        excess[key.slot] = 0
        return excess

    def _over_share(self, key: Key) -> RunningRequest | None:
        other = self._heaviest(self._excess(key), 1)
        return self._victims(other)[-1] if other else None

    def _heaviest(self, loads: ByKey, above: float) -> Key | None:
        """The key with the highest load that is not spared. It sets the higher loads to 0."""
        while loads[slot := int(loads.argmax())] > above:
            if not _is_spared(key := self._queue.by_slot[slot]):
                return key
            loads[slot] = 0
        return None

    def _far_ahead(self, key: Key, state: RequestState) -> RunningRequest | None:
        """A key within its share gives way only to one that runs nothing."""
        shares = self._shares
        projected = shares.projected()
        least = projected.item(key.slot)
        least += (LOOKAHEAD_STEPS + state.num_tokens) * shares.costs.item(key.slot)
        if projected.item(projected.argmax()) < least:  # as in most steps
            return None
        ahead = np.where(self._excess(key) > bool(key.running), projected, -np.inf)
        if ahead[slot := int(ahead.argmax())] < least:
            return None
        victim = self._victims(self._queue.by_slot[slot])[-1]
        least += (LOOKAHEAD_STEPS + victim.blocks.prefill_end) * shares.costs.item(slot)
        return victim if projected.item(slot) >= least else None

    # ---- Room, beside those that have been picked ----

    def _fits(self, state: RequestState) -> bool:
        return self._place(state) is not None

    def _has_row(self) -> bool:
        return len(self._batch.running) + len(self._picks.tokens) < self._spec.max_num_seqs

    def _place(self, state: RequestState, needs_row: bool = True) -> Placement | None:
        return place(self._batch, state, {}, self._picks.promises, needs_row=needs_row)

    def _has_budget(self, key: Key) -> bool:
        """A row is of no use to a key whose prompts already need more than a step."""
        owners, picks = self._shares.owners, self._picks.tokens
        tokens = sum(e.prefill_left for e in self._batch.prefilling if owners[e.row] == key.slot)
        tokens += sum(picks[state] for state in self._picks_of(key))
        return tokens < self._spec.max_num_batched_tokens

    def _picks_of(self, key: Key) -> list[RequestState]:
        return [state for state in self._picks.tokens if state.request.tenant == key.tenant]

    def _is_ready(self, state: RequestState) -> bool:
        """Nor is one whose next block a picked request will compute."""
        if state in self._picks.tokens or self._must_wait(state):
            return False
        if not (hashes := self._picks.next_hashes):
            return True
        return hashes.isdisjoint(self._next_hash(state, self._kv_cache.lookup(state).depth))

    def _next_hash(self, state: RequestState, depth: int) -> list[bytes]:
        """That of the first block that it must compute, if others could share it."""
        return self._kv_cache.reusable_hashes(state)[depth : depth + 1]

    def _add(self, state: RequestState) -> None:
        """It must fit."""
        placement, size = self._place(state), self._spec.model.block_size
        assert placement
        attention_rank, depth = placement.attention_rank, placement.hit.depth
        self._picks.tokens[state] = tokens = state.num_tokens - depth * size
        self._picks.promises.append(Promise(attention_rank, 1 + -(-tokens // size), tokens))
        self._picks.next_hashes.update(self._next_hash(state, depth))


def _is_spared(key: Key) -> bool:
    """Whether a key's only running request is passed over as a victim.

    One that returns from a preemption first has a turn. Otherwise, if others needed room more often
    than it takes to recompute, it would never reach a new token.
    """
    if len(key.running) > 1:
        return False
    only = key.running[0]
    generated = only.num_scheduled_tokens - only.blocks.prefill_end
    return key.overtaken >= MAX_OVERTAKEN or (only.state.preempted and generated < LOOKAHEAD_STEPS)

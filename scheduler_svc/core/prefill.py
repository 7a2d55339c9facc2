"""The prompts' part of a plan: which waiting requests start, and how the budget is divided.

Within a key, prompts under way come before new ones, and none takes over half of the budget until
the others have had a turn. Between keys, prompts under way get what decoding has left of their
key's share. The rest goes, a chunk at a time, to the key that has been served least.
"""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from octavo_core.protocol.step_stats import BlockedReason
from scheduler_svc.core.attention_ranks import Placement
from scheduler_svc.core.images.encoder import EncoderScheduler
from scheduler_svc.core.kv_loads.loader import KVLoader
from scheduler_svc.core.placement import place
from scheduler_svc.core.plan_builder import PlanBuilder
from scheduler_svc.core.queues.fair_queue import FairQueue, Key
from scheduler_svc.core.request_state import RequestState, RunningRequest
from scheduler_svc.core.row_table import Mask, Rows
from scheduler_svc.core.running_batch import RunningBatch

Picks = Mapping[RequestState, int]  # the requests to admit first, with the tokens that they need


class PrefillScheduler:
    def __init__(
        self,
        batch: RunningBatch,
        queue: FairQueue,
        loader: KVLoader,
        encoder: EncoderScheduler,
        must_wait: Callable[[RequestState], bool],
        admit: Callable[[PlanBuilder, RequestState, Placement], RunningRequest],
    ) -> None:
        self._batch = batch
        self._queue = queue
        self._shares = queue.shares
        self._loader = loader
        self._encoder = encoder
        self._must_wait = must_wait
        self._admit = admit
        # Of the plan being made: once a request has found no room, none overtakes it.
        self._blocked_by: BlockedReason | None = None

    def reserve(self, attention_rank: int, budget: int, decoding: Rows, picks: Picks) -> int:
        """What decoding must leave for the prompts of keys under their shares: half at most."""
        if 2 * len(decoding) <= budget or not (picks or self._batch.prefilling):
            return 0
        shares = self._shares
        wanted = np.zeros(len(shares.weights))
        for running in self._prefilling_on(attention_rank):
            wanted[shares.owners[running.row]] += running.prefill_left
        for state, tokens in picks.items():
            wanted[self._queue.key_of(state).slot] += tokens
        unused = np.ceil(shares.fractions() * budget) - shares.by_key(decoding)
        return min(int(unused.clip(0, wanted).sum()), (budget + 1) // 2)

    def schedule(self, step: PlanBuilder, picks: Picks) -> BlockedReason:
        """Spend the rest of the budget, and say what stopped the next waiting request."""
        if not self._batch.prefilling:
            if not self._queue.num_candidates:
                return BlockedReason.NOTHING
            if self._batch.is_full:
                return BlockedReason.SEQUENCE_CAP
        self._blocked_by = None
        half = max(1, max(step.budgets) // 2)
        if turn := self._encoder.turn:
            self._take_turn(step, turn)
        if self._queue.is_shared:
            for state in picks:
                if not state.running:
                    self._start(step, state, 1)
            for attention_rank, decoding in enumerate(self._batch.by_attention_rank(step.rows)):
                self._schedule_by_weight(step, attention_rank, decoding)
            self._schedule_least_served(step, half)
        else:
            for _ in self._turns(step, self._queue.first_key(), half):
                pass
        if self._blocked_by is BlockedReason.FREE_BLOCKS:
            self._start_loaded(step, half)
        if self._blocked_by is None and self._queue.num_candidates and not step.budget:
            self._is_open(step)
        return self._blocked_by or BlockedReason.NOTHING

    def _take_turn(self, step: PlanBuilder, state: RequestState) -> None:
        """For one that was held before a piece of an image."""
        if state.running:
            self._schedule_chunk(step, state.running, self._encoder.turn_tokens)
        elif not state.parked:
            self._start(step, state, 1)

    # ---- Between keys ----

    def _prefilling_on(self, attention_rank: int) -> list[RunningRequest]:
        return [each for each in self._batch.prefilling if each.attention_rank == attention_rank]

    def _keys_of(self, requests: list[RunningRequest]) -> Mask:
        keys = np.zeros(len(self._shares.weights), np.bool_)
        keys[self._shares.owners[[running.row for running in requests]]] = True
        return keys

    def _schedule_by_weight(self, step: PlanBuilder, attention_rank: int, decoding: Rows) -> None:
        if not (prefilling := self._prefilling_on(attention_rank)):
            return
        shares, budget = self._shares, step.budgets[attention_rank]
        has_work = shares.waits | self._keys_of(prefilling)
        decodes = shares.by_key(decoding) * has_work
        portions = shares.fractions(has_work) * (budget + decodes.sum()) - decodes
        # Half of a waiting key's share is left to the turns, in which its next request may start.
        portions = np.ceil(portions / (1 + shares.waits))
        loads = (decodes * shares.costs)[shares.owners]  # the portions may add up to too much
        for running in sorted(prefilling, key=lambda each: loads.item(each.row)):
            slot = shares.owners.item(running.row)
            portions[slot] -= self._schedule_chunk(step, running, int(portions[slot]))

    def _schedule_least_served(self, step: PlanBuilder, half: int) -> None:
        shares, turns = self._shares, {}
        has_work = shares.waits | self._keys_of(self._batch.prefilling)
        while step.budget and has_work.any():
            slot = int(np.where(has_work, shares.projected(), np.inf).argmin())
            if slot not in turns:
                turns[slot] = self._turns(step, self._queue.by_slot[slot], half)
            if not next(turns[slot], False):
                has_work[slot] = False
            if self._blocked_by is not None:
                has_work &= self._keys_of(self._batch.prefilling)

    # ---- Within a key ----

    def _turns(self, step: PlanBuilder, key: Key, half: int) -> Iterator[bool]:
        """Schedule a key's prompts, and pause after each chunk."""
        for running in (under_way := self._prefilling(key)):
            self._schedule_chunk(step, running, half - step.chunks.get(running, 0))
            yield True
        used_turn = bool(under_way)
        for state in self._queue.candidates(key):
            if not self._is_open(step):
                break
            if self._start(step, state, half):
                used_turn = True
                yield True
        if not used_turn and self._blocked_by is None and self._queue.is_shared:
            self._shares.forfeit(key.slot)
        for running in self._prefilling(key):
            self._schedule_chunk(step, running, step.budget)
            yield True

    def _prefilling(self, key: Key) -> list[RunningRequest]:
        return [each for each in self._batch.prefilling if each.state.request.tenant == key.tenant]

    def _is_open(self, step: PlanBuilder) -> bool:
        """Whether the plan may admit another request."""
        if self._blocked_by is None:
            if step.is_full:
                self._blocked_by = BlockedReason.NOTHING
            elif self._batch.is_full:
                self._blocked_by = BlockedReason.SEQUENCE_CAP
            elif not step.budget:
                self._blocked_by = BlockedReason.TOKEN_BUDGET
        return self._blocked_by is None

    def _start(self, step: PlanBuilder, state: RequestState, most_tokens: int) -> bool:
        if not self._is_open(step) or self._must_wait(state):
            return False
        while (placement := place(self._batch, state, step.chunks)) is None:
            if not self._loader.reclaim_for(state):
                # If overtaken, a long prompt might wait for ever.
                self._blocked_by = BlockedReason.FREE_BLOCKS
                return False
        if self._loader.loads_first(state):
            if not self._loader.must_wait(state):  # its load has found no blocks either
                self._blocked_by = BlockedReason.FREE_BLOCKS
            return False
        if reason := self._start_placed(step, state, placement, most_tokens):
            self._blocked_by = reason
        return not reason

    def _start_placed(
        self, step: PlanBuilder, state: RequestState, placement: Placement, most_tokens: int
    ) -> BlockedReason:
        """A request is admitted only with its first chunk. Says why it can have none."""
        if not step.budgets[placement.attention_rank]:  # its prefix there is worth the wait
            return BlockedReason.TOKEN_BUDGET
        if state.request.images:
            least, reason = self._encoder.first_chunk(step, state, placement)
            if reason:
                return reason
            most_tokens = max(most_tokens, least)
        self._schedule_chunk(step, self._admit(step, state, placement), most_tokens)
        return BlockedReason.NOTHING

    def _start_loaded(self, step: PlanBuilder, most_tokens: int) -> None:
        """These have their blocks already, and one that waits for blocks gains if they start."""
        for state in self._loader.loaded():
            if step.is_full or self._batch.is_full or self._must_wait(state):
                continue
            if (placement := place(self._batch, state, step.chunks)) is None:
                self._loader.release(state)
            else:
                self._start_placed(step, state, placement, most_tokens)

    def _schedule_chunk(self, step: PlanBuilder, running: RunningRequest, most_tokens: int) -> int:
        budget = step.budgets[running.attention_rank]
        end = self._batch.kv_cache_of(running).chunk_end(running.blocks)
        tokens = min(end - running.num_scheduled_tokens, most_tokens, budget)
        if tokens > 0 and running.state.request.images:
            tokens = self._encoder.read(step, running, tokens)
        if tokens <= 0:
            return 0
        step.add_chunk(running, tokens)
        step.add_blocks(running, self._batch.prefill(running, tokens))
        new = running.num_scheduled_tokens - running.state.computed_before
        self._shares.charge(self._shares.owners.item(running.row), max(0, min(tokens, new)))
        return tokens

"""The images' part of a plan: how far a chunk may go, and what must be encoded for it.

A chunk stops before a piece for which the step has no encoder budget left, or the cache no room.
Where a piece's tokens attend to each other both ways, it also stops before one that it cannot take
whole. The request is then *held*. Every other plan gives the longest held a *turn*: it goes before
all other prompts, and decoding leaves it the tokens that it needs.
"""

from collections import deque

from octavo_core.protocol.images import ImageFile
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.protocol.request import Request
from octavo_core.protocol.step_stats import BlockedReason
from scheduler_svc.core.attention_ranks import Placement
from scheduler_svc.core.images.encoder_cache import EncoderCache
from scheduler_svc.core.images.pieces import Piece, pieces_after
from scheduler_svc.core.plan_builder import PlanBuilder
from scheduler_svc.core.queues.fair_queue import FairQueue
from scheduler_svc.core.request_state import RequestState, RunningRequest

MAX_PLAN_BYTES = 24 << 20  # of the files in one plan, unless it has only one
# With so many of a key's requests held for each attention rank, more would only take up rows.
MAX_HELD = 2


class EncoderScheduler:
    def __init__(self, spec: ReplicaSpec, queue: FairQueue) -> None:
        limits = spec.encoder
        self.caches = [EncoderCache(limits) for _ in range(spec.attention_ranks)] if limits else []
        self.images_encoded = self.cache_hits = 0
        self.turn: RequestState | None = None  # in the plan being made
        self.turn_tokens = 0
        self._two_way = bool(spec.model.images and spec.model.images.bidirectional)
        self._block_size = spec.model.block_size
        self._queue = queue
        self._unread: dict[RequestState, deque[Piece]] = {}  # of running requests
        self._held: dict[RequestState, int] = {}  # each with the least chunk that it can take

    # ---- A request's way through ----

    def has_image(self, digest: bytes) -> bool:
        return any(digest in cache for cache in self.caches)

    def unencoded(self, request: Request, start: int, end: int) -> int:
        """The embeddings of the pieces that end between these positions, and that no cache has."""
        pieces = (piece for piece in pieces_after(request, start) if piece.end <= end)
        return sum(p.length for p in pieces if not any(c.has_piece(p) for c in self.caches))

    def is_backlogged(self, state: RequestState) -> bool:
        """Whether the requests before it in its key already have more to encode than steps take."""
        rank, tenant = self._queue.rank, state.request.tenant
        own = [each for each in self._held if each.running and each.request.tenant == tenant]
        return sum(rank(each) < rank(state) for each in own) >= MAX_HELD * len(self.caches)

    def first_chunk(
        self, step: PlanBuilder, state: RequestState, placement: Placement
    ) -> tuple[int, BlockedReason]:
        """The least that a waiting request can start with, and why it cannot do so now."""
        position, attention_rank = placement.hit.depth * self._block_size, placement.attention_rank
        piece = next(pieces_after(state.request, position), None)
        if piece is None or piece.start > position:
            return 1, BlockedReason.NOTHING
        end = position + step.budgets[attention_rank]
        if reason := self._obstacle(step, state, self.caches[attention_rank], piece, end):
            self._held[state] = self._least(piece)
        return self._least(piece), reason

    def admit(self, running: RunningRequest) -> None:
        state = running.state
        self._held.pop(state, None)
        if unread := deque(pieces_after(state.request, running.num_scheduled_tokens)):
            self._unread[state] = unread

    def remove(self, state: RequestState) -> None:
        """It has left the batch or the queue. What it has encoded stays cached."""
        self._held.pop(state, None)
        self._unread.pop(state, None)
        for cache in self.caches:
            cache.close(state)
        if state is self.turn:
            self.turn, self.turn_tokens = None, 0

    # ---- One plan ----

    def begin_plan(self) -> None:
        """Call it before each attempt at one."""
        self.turn = None if self.turn else next(iter(self._held), None)
        self.turn_tokens = self._held.pop(self.turn) if self.turn else 0

    def reserved(self, attention_rank: int) -> int:
        """The tokens that decoding must leave for the turn."""
        running = self.turn.running if self.turn else None
        return 0 if running and running.attention_rank != attention_rank else self.turn_tokens

    def read(self, step: PlanBuilder, running: RunningRequest, tokens: int) -> int:
        """Provide the pieces for a prompt's next tokens. Returns how many of those it may take."""
        state, start = running.state, running.num_scheduled_tokens
        cache, unread = self.caches[running.attention_rank], self._unread.get(state)
        while unread and (piece := unread[0]).start < start + tokens:
            if self._obstacle(step, state, cache, piece, start + tokens):
                self._held[state] = self._least(piece)
                return max(0, piece.start - start)
            self._read_piece(step, running, piece)
            if piece.end > start + tokens:
                break
            unread.popleft()
            if piece.end == piece.image.end:
                cache.close(state)
        if not unread:
            self._unread.pop(state, None)
        return tokens

    def finish_plan(self, step: PlanBuilder) -> None:
        for attention_rank, cache in enumerate(self.caches):
            step.encoder_changes += cache.take_changes(attention_rank)

    def _least(self, piece: Piece) -> int:
        return piece.length if self._two_way else 1

    def _obstacle(
        self, step: PlanBuilder, state: RequestState, cache: EncoderCache, piece: Piece, end: int
    ) -> BlockedReason:
        """What keeps a chunk that may go as far as `end` from reading this piece."""
        if self._two_way and piece.end > end:
            return BlockedReason.TOKEN_BUDGET
        if not (cache.has_piece(piece) or cache.can_encode(piece)):
            return BlockedReason.ENCODER
        if cache.has_open(state):
            return BlockedReason.NOTHING
        file = file_of(state, piece.image.digest)
        if not cache.can_open(state, file, piece.image.num_embeddings):
            if state.running:
                cache.wait_to_open(state)
            return BlockedReason.ENCODER
        is_too_large = step.image_bytes and step.image_bytes + len(file.data) > MAX_PLAN_BYTES
        if is_too_large and file.digest not in cache:
            return BlockedReason.ENCODER
        return BlockedReason.NOTHING

    def _read_piece(self, step: PlanBuilder, running: RunningRequest, piece: Piece) -> None:
        state, cache = running.state, self.caches[running.attention_rank]
        self._held.pop(state, None)
        if not cache.has_open(state):
            file = file_of(state, piece.image.digest)
            is_hit = cache.has_piece(piece)
            self.cache_hits += is_hit
            self.images_encoded += not is_hit
            step.image_bytes += 0 if file.digest in cache else len(file.data)
            cache.open(state, file, piece.image.num_embeddings, self._wanted_on(running))
        step.images_read.setdefault(running, set()).add(piece.image.digest)
        step.image_chunk_starts[running] = running.num_scheduled_tokens - step.chunks.get(
            running, 0
        )
        if cache.read(piece):
            step.encoded_tokens += piece.length
            if piece.end > state.computed_before:  # as with KV, recomputing is not charged
                self._queue.shares.charge(self._queue.key_of(state).slot, piece.length)

    def _wanted_on(self, running: RunningRequest) -> set[bytes]:
        """The images that the requests of its attention rank have yet to read."""
        return {
            image.digest
            for state, unread in self._unread.items()
            if unread and state.running and state.running.attention_rank == running.attention_rank
            for image in state.request.images
            if image.end > unread[0].start
        }

    # ---- One result ----

    def spoil(self, step: PlanBuilder, running: RunningRequest) -> None:
        """Its chunk has failed, perhaps as a piece was not encoded. A retry encodes it again."""
        for digest in step.images_read.get(running, ()):
            self.caches[running.attention_rank].release(digest)


def file_of(state: RequestState, digest: bytes) -> ImageFile:
    return next(file for file in state.request.image_files if file.digest == digest)

"""Keeps a request out of the steps until the replica has decoded and resized its images.

The replica does that beside its steps, so that none waits for a JPEG, and others overtake the
request meanwhile. An image that lies in the cached prefix or in the encoder cache needs nothing.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from octavo_core.protocol.images import ImageFile, ImageReply
from octavo_core.protocol.request import IMAGE_ERROR, IMAGE_FAULT
from octavo_core.protocol.step_stats import BlockedReason
from scheduler_svc.core.attention_ranks import ReplicaKVCache
from scheduler_svc.core.images.encoder import EncoderScheduler, file_of
from scheduler_svc.core.queues.fair_queue import FairQueue
from scheduler_svc.core.request_state import RequestState

# So many of a key's waiting prompts have their images prepared. The replica keeps few pixels.
MAX_PREPARED = 8


@dataclass(slots=True)
class _Task:
    states: dict[RequestState, None] = field(default_factory=dict)  # the waiting ones that need it
    is_done: bool = False


class ImageGate:
    def __init__(
        self, block_size: int, kv_cache: ReplicaKVCache, queue: FairQueue, encoder: EncoderScheduler
    ) -> None:
        self.held_back = BlockedReason.NOTHING  # why the latest plan passed a request over
        self._block_size = block_size
        self._kv_cache = kv_cache
        self._rank = queue.rank
        self._encoder = encoder
        self._tasks: dict[bytes, _Task] = {}
        self._unsent: dict[bytes, tuple[ImageFile, str]] = {}
        self._askers: defaultdict[str, set[RequestState]] = defaultdict(set)  # by tenant

    def must_wait(self, state: RequestState) -> bool:
        """For its images to be prepared, which it asks for, or for the encoder to catch up."""
        if state.wants_load:  # the KV that it loads may cover them
            return False
        cached = self._kv_cache.lookup(state).depth * self._block_size
        unread = [image.digest for image in state.request.images if image.end > cached]
        if not (lacking := [each for each in unread if not self._encoder.has_image(each)]):
            return False
        is_prepared = self._ask(state, lacking)
        if self._encoder.is_backlogged(state):
            self.held_back = BlockedReason.ENCODER
            return True
        if not is_prepared:
            self.held_back = self.held_back or BlockedReason.IMAGE
        return not is_prepared

    def remove(self, state: RequestState) -> None:
        """It waits no more."""
        tenant = state.request.tenant
        self._askers[tenant].discard(state)
        if not self._askers[tenant]:
            del self._askers[tenant]
        for file in state.request.image_files:
            if task := self._tasks.get(file.digest):
                task.states.pop(state, None)
                if not task.states:
                    del self._tasks[file.digest]
                    self._unsent.pop(file.digest, None)

    def _ask(self, state: RequestState, digests: list[bytes]) -> bool:
        """Returns whether all of them have been prepared."""
        tenant = state.request.tenant
        if new := [digest for digest in digests if digest not in self._tasks]:
            askers, rank = self._askers[tenant], self._rank(state)
            if sum(self._rank(each) < rank for each in askers) >= MAX_PREPARED:
                return False
            askers.add(state)
            self._tasks |= {digest: _Task() for digest in new}
            self._unsent |= {digest: (file_of(state, digest), tenant) for digest in new}
        for digest in digests:
            self._tasks[digest].states[state] = None
        return all(self._tasks[digest].is_done for digest in digests)

    # ---- To and from the replica ----

    def take_tasks(self) -> list[tuple[ImageFile, str]]:
        """Files to prepare, each with its tenant. Answer each with `Planner.image_prepared`."""
        tasks, self._unsent = list(self._unsent.values()), {}
        return tasks

    def prepared(self, digest: bytes, reply: ImageReply) -> list[tuple[RequestState, str]]:
        """Returns the requests that must end, each with its error."""
        if (task := self._tasks.get(digest)) is None:
            return []
        if reply.expansion:
            task.is_done = True
            return []
        return [(state, _error(state, digest, reply)) for state in task.states]


def _error(state: RequestState, digest: bytes, reply: ImageReply) -> str:
    number = 1 + [image.digest for image in state.request.images].index(digest)
    if reply.unavailable:
        return f"{IMAGE_FAULT}{number} {reply.error}"
    return f"{IMAGE_ERROR}of the prompt (number {number}) {reply.error}"

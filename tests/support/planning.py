"""Drives the real planner against a fake engine, one plan or one result at a time."""

from collections import defaultdict, deque
from itertools import count

import numpy as np

from octavo_core.protocol.hashing import cache_root, hash_blocks, image_digest
from octavo_core.protocol.images import ImageFile, ImageSpan
from octavo_core.protocol.request import Request, Sampling
from octavo_core.settings.scheduler import PlannerSettings
from scheduler_svc.core.planner import Planner
from scheduler_svc.core.request_state import RequestState
from tests.support.fake_attention_ranks import FakeAttentionRanks
from tests.support.fake_engine import FakeEngine, expected_output, fake_spec
from tests.support.fake_images import TOKEN_ID, FakeImageStore, fake_expansion

VOCAB_SIZE = 50


def _with_images(prompt):
    """Its tokens, spans and files. One token stands between two pieces of an image."""
    tokens, spans, files = [], [], {}
    for item in prompt:
        if not isinstance(item, bytes):
            tokens.append(item)
            continue
        digest, lengths, starts = image_digest(item), fake_expansion(item).lengths, []
        for length in lengths:
            tokens += [0] * bool(starts)
            starts.append(len(tokens))
            tokens += [TOKEN_ID] * length
        spans.append(ImageSpan(digest=digest, starts=tuple(starts), lengths=lengths))
        files[digest] = ImageFile(digest=digest, data=item)
    return tokens, tuple(spans), tuple(files.values())


class Rig:
    def __init__(self, settings=None, engine=None, *, block_size=4, num_blocks=64, **limits):
        """With `attention_ranks`, the other limits are those of each."""
        ranks = limits.pop("attention_ranks", 1)
        self.spec = fake_spec(
            vocab_size=VOCAB_SIZE, block_size=block_size, num_blocks=num_blocks, **limits
        ).with_attention_ranks(ranks)
        self.planner = Planner(self.spec, PlannerSettings(**settings or {}))
        self.engine = (FakeAttentionRanks if ranks > 1 else FakeEngine)(self.spec, **engine or {})
        self.requests, self.outputs, self.ends = {}, {}, {}
        self.updates = defaultdict(list)
        self.results = deque()
        self.fetches = deque()  # not yet answered
        self.image_tasks = deque()  # likewise
        self.image_store = FakeImageStore()
        self.missing = set()  # adapters that the replica does not find
        self._fetched = {}  # by slot
        self._loading = deque()  # for each plan in flight, the slots that it fills
        self._ids = count()

    def request(
        self,
        prompt,
        max_tokens=4,
        *,
        priority=0,
        salt="",
        tenant="",
        weight=1.0,
        output=(),
        adapter="",
        **sampling,
    ):
        """An item of the prompt that is bytes is a `fake_image`."""
        prompt, spans, files = _with_images(prompt)
        root = cache_root(self.spec.model.identity, salt=salt, adapter=adapter)
        request = Request(
            id=next(self._ids),
            prompt=np.array(prompt, np.int32),
            sampling=Sampling(max_tokens=max_tokens, **sampling),
            cache_root=root,
            prompt_hashes=hash_blocks(root, prompt, self.spec.model.block_size, spans),
            output=output,
            priority=priority,
            tenant=tenant,
            weight=weight,
            adapter=adapter,
            images=spans,
            image_files=files,
        )
        self.requests[request.id], self.outputs[request.id] = request, list(output)
        return request

    def state(self, prompt):
        """A request to look up in the cache."""
        return RequestState(self.request(prompt))

    def submit(self, *args, **kwargs):
        request = self.request(*args, **kwargs)
        self.planner.submit([request])
        self._collect()
        return request.id

    def submit_choices(self, n, *args, **kwargs):
        requests = [self.request(*args, choice=choice, **kwargs) for choice in range(n)]
        self.planner.submit(requests)
        self._collect()
        return [request.id for request in requests]

    def abort(self, request_id):
        self.planner.abort(request_id)
        self.ends.setdefault(request_id, "aborted")

    def plan(self):
        """Make a plan, if there is one to make. Its result is held back until `complete`."""
        if (plan := self.planner.plan()) is not None:
            assert all(self._fetched.get(each.slot) == each.digest for each in plan.adapter_loads)
            self.results.append(self.engine.launch(plan).output)
            self._loading.append({each.slot for each in plan.adapter_loads})
        for fetch in self.planner.adapters.take_fetches():
            assert not any(fetch.slot in slots for slots in self._loading), "its load is in flight"
            self._fetched.pop(fetch.slot, None)
            self.fetches.append(fetch)
        self.image_tasks += (file for file, _ in self.planner.images.take_tasks())
        self._collect()
        return plan

    def fetch(self):
        """Answer the oldest fetch of an adapter."""
        fetch = self.fetches.popleft()
        if found := fetch.digest not in self.missing:
            self._fetched[fetch.slot] = fetch.digest
        self.planner.adapter_fetched(fetch, "" if found else "it is missing")
        self._collect()

    def prepare(self):
        """Answer the oldest task for an image."""
        file = self.image_tasks.popleft()
        self.planner.image_prepared(file.digest, self.image_store.prepare(file))
        self._collect()

    def complete(self):
        self._loading.popleft()
        self.planner.complete(self.results.popleft())
        self._collect()

    def step(self):
        plan = self.plan()
        self.complete()
        return plan

    def finish(self):
        """Run with a full window until nothing is left."""
        for _ in range(20_000):
            while self.plan() is not None:
                pass
            if self.fetches or self.image_tasks:
                (self.fetch if self.fetches else self.prepare)()
                continue
            if self.planner.idle:
                return
            assert self.results, "requests are waiting, but nothing is planned"
            self.complete()
        raise AssertionError("requests never end")

    def expected(self, request_id):
        request = self.requests[request_id]
        return expected_output(
            request.prompt, request.sampling, VOCAB_SIZE, request.adapter, request.images
        )

    def cached(self, request_id):
        """The tokens found cached, at each admission."""
        return [u.cached_tokens for u in self.updates[request_id] if u.cached_tokens is not None]

    def preemptions(self, request_id):
        return sum(update.preempted for update in self.updates[request_id])

    def _collect(self):
        for update in self.planner.take_updates():
            assert update.request_id not in self.ends, "an update came after the end"
            assert update.offset == len(self.outputs[update.request_id]), "a gap or a repeat"
            self.updates[update.request_id].append(update)
            self.outputs[update.request_id] += update.token_ids
            if update.end:
                self.ends[update.request_id] = update.end

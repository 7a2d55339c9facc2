"""Drives a real runner with the real planner, in one process and with no text involved."""

from collections import deque
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from gpu_worker.load import load_runner
from gpu_worker.parallel.group import Group
from octavo_core.hashing import cache_root, hash_blocks
from octavo_core.request import End, Logprobs, Request, Sampling
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.worker import WorkerSettings
from scheduler_svc.planner import Planner


def load(folder, **settings):
    defaults = {"device": "cpu", "dtype": "float32", "num_gpu_blocks_override": 256}
    defaults |= {"block_size": 4, "max_num_seqs": 16}
    return load_runner(str(folder), WorkerSettings(**defaults | settings), Group.single())


def random_prompts(lengths, vocab_size=131, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(vocab_size, size=length).tolist() for length in lengths]


@dataclass
class Answer:
    """The sum of one request's updates."""

    token_ids: list = field(default_factory=list)
    logprob_parts: list = field(default_factory=list)
    prompt_logprobs: Logprobs | None = None
    cached_tokens: int | None = None  # at its first admission
    preemptions: int = 0
    drafted: int = 0
    accepted: int = 0
    end: End | None = None
    error: str = ""

    @property
    def logprobs(self):
        return Logprobs.join(self.logprob_parts)

    def add(self, update):
        assert update.offset == len(self.token_ids)
        self.token_ids += update.token_ids
        if update.logprobs is not None:
            self.logprob_parts.append(update.logprobs)
        self.prompt_logprobs = update.prompt_logprobs or self.prompt_logprobs
        if self.cached_tokens is None:
            self.cached_tokens = update.cached_tokens
        self.preemptions += update.preempted
        self.drafted += update.drafted
        self.accepted += len(update.token_ids) - 1 if update.drafted else 0
        self.end, self.error = update.end, update.error


class FixedDrafts:
    """A stand-in for the draft policy, which would make a test depend on the machine's speed."""

    def __init__(self, counts):
        self._counts = counts
        self._turns = count()

    def choose(self, request_ids, *_):
        turn = next(self._turns)
        return [self._counts[(turn + i) % len(self._counts)] for i in request_ids]

    def observe(self, *_):
        pass

    def forget(self, request_id):
        pass


class Driver:
    """`limits` tighten the engine's spec, so one loaded engine serves many scenarios.

    `drafts` is a cycle of draft counts that each request goes through; None leaves them to the
    real policy.
    """

    def __init__(self, engine, *, window=2, drafts=None, **limits):
        self.engine = engine
        self.planner = Planner(replace(engine.spec, **limits), PlannerSettings(plan_window=window))
        if drafts is not None:
            self.planner._drafting = FixedDrafts(drafts)
        self.results = []
        self._answers = {}
        self._steps = deque()

    def submit(self, prompt, sampling, output=()):
        card = self.engine.spec.model
        root = cache_root(card.identity)
        request = Request(
            id=len(self._answers),
            prompt=np.array(prompt, np.int32),
            sampling=sampling,
            cache_root=root,
            prompt_hashes=hash_blocks(root, prompt, card.block_size),
            output=tuple(output),
        )
        self.planner.submit([request])
        return self._answers.setdefault(request.id, Answer(list(output)))

    def step(self):
        """Fill the window, then read the oldest step."""
        while plan := self.planner.plan():
            self._steps.append(self.engine.launch(plan))
        self.results.append(self._steps.popleft().result())
        self.planner.complete(self.results[-1])
        for update in self.planner.take_updates():
            self._answers[update.request_id].add(update)

    def finish(self):
        while not self.planner.idle:
            self.step()

    def generate(self, prompts, samplings):
        if isinstance(samplings, Sampling):
            samplings = [samplings] * len(prompts)
        answers = [self.submit(*pair) for pair in zip(prompts, samplings, strict=True)]
        self.finish()
        return answers

    def tokens(self, prompts, samplings):
        return [answer.token_ids for answer in self.generate(prompts, samplings)]

"""Drives a real runner with the real planner, in one process and with no text involved."""

import time
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import torch

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.distributed.group import Group
from gpu_worker.startup.builder import load_runner
from octavo_core.protocol.hashing import cache_root, hash_blocks
from octavo_core.protocol.request import BadWord, End, Logprobs, Request, Sampling
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.worker import WorkerSettings
from scheduler_svc.core.planner import Planner
from tests.support.paged import poison_pool
from tests.support.tape import TapeCapture, capturable_ops


def load(folder, **settings):
    defaults = {"device": "cpu", "dtype": "float32", "num_gpu_blocks_override": 256}
    defaults |= {"block_size": 4, "max_num_seqs": 16, "kernel_check": "off"}
    defaults |= {"spec_quantization": "none"}  # so that a model drafts perfectly for itself
    return load_runner(str(folder), WorkerSettings(**defaults | settings), Group.single())


def request_table(rows, max_len, block_size, ops, device="cpu", spec_tokens=0):
    """One with no runner around it."""
    model = SimpleNamespace(
        max_model_len=max_len, block_size=block_size, vocab_size=131, pooling=None
    )
    spec = SimpleNamespace(
        model=model, max_num_seqs=rows, spec_tokens=spec_tokens, kv_groups=[None], max_loras=0
    )
    return RequestTable(spec, ops, torch.device(device))


def step_shapes(vocab_size):
    """All that the start-up check's cases for the two ends of a step look at."""
    return SimpleNamespace(dtype=torch.float32, block_size=4, vocab_size=vocab_size)


def watch_layouts(model_forward, monkeypatch):
    """Returns a list that gains the layout of each step that runs."""
    layouts, prepare = [], model_forward.prepare

    def watched(layout, *args, **kwargs):
        run_step = prepare(layout, *args, **kwargs)
        return lambda: layouts.append(layout) or run_step()

    monkeypatch.setattr(model_forward, "prepare", watched)
    return layouts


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
    pooled: np.ndarray | None = None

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
        self.end, self.error, self.pooled = update.end, update.error, update.pooled


def wait_for_matchers(engine):
    """Until a runner's tasks on matchers have ended. Ranks in other processes are not awaited."""
    if masks := getattr(engine, "_masks", None):
        while masks.matchers._finished.qsize() < len(masks.matchers._busy):
            time.sleep(0.001)


class FixedDrafts:
    """A fake for the draft policy, which would make a test depend on the machine's speed."""

    def __init__(self, counts):
        self._counts = counts
        self._turns = count()
        self._places = {}  # by request, since in a pipeline one might meet only every third turn

    def choose(self, scheduled):
        turn, request_ids = next(self._turns), [running.state.request.id for running in scheduled]
        places = [next(self._places.setdefault(i, count(turn + i))) for i in request_ids]
        return [self._counts[place % len(self._counts)] for place in places]

    def observe(self, request_ids, plan, result):
        pass

    def forget(self, request_id):
        pass


class Driver:
    """`limits` tighten those of each attention rank, so one loaded engine serves many scenarios.

    `drafts` is a cycle of draft counts that each request goes through; None leaves them to the
    real policy. A plan covers `steps` steps wherever it may, however long they take.
    """

    def __init__(self, engine, *, window=2, steps=1, drafts=None, policy="fcfs", **limits):
        self.engine = engine
        settings = PlannerSettings(
            plan_window=window, max_plan_steps=steps, scheduling_policy=policy
        )
        each = replace(engine.spec.of_attention_rank(), **limits)
        self.planner = Planner(each.with_attention_ranks(engine.spec.attention_ranks), settings)
        self.planner.pacing.steps = lambda *_: self.planner.pacing.most_steps
        if drafts is not None:
            self.planner._drafting = FixedDrafts(drafts)
        self.waits_for_matchers = True  # so that no plan depends on the speed of compiling
        self.results = []
        self._answers = {}
        self._steps = deque()

    def submit(self, prompt, sampling, output=(), tenant="", adapter="", images=(), **fields):
        """`adapter` is a digest, `images` are spans, and `fields` any others of the `Request`."""
        model_spec = self.engine.spec.model
        root = cache_root(model_spec.identity, tenant=tenant, adapter=adapter)
        request = Request(
            id=len(self._answers),
            prompt=np.array(prompt, np.int32),
            sampling=sampling,
            cache_root=root,
            prompt_hashes=hash_blocks(root, prompt, model_spec.block_size, images),
            output=tuple(output),
            tenant=tenant,
            adapter=adapter,
            images=tuple(images),
            **fields,
        )
        self.planner.submit([request])
        return self._answers.setdefault(request.id, Answer(list(output)))

    def step(self):
        """Fill the window, then read the oldest step."""
        while plan := self._plan():
            self._steps.append(self.engine.launch(plan))
        if self.waits_for_matchers:
            wait_for_matchers(self.engine)
        self.planner.complete(result := self._steps.popleft().result())
        if len(result.counts):  # else its plan only released rows
            self.results.append(result)
        for update in self.planner.take_updates():
            self._answers[update.request_id].add(update)

    def _plan(self):
        """Adapters are fetched and images prepared at once."""
        plan = self.planner.plan()
        for load in (fetches := self.planner.adapters.take_fetches()):
            self.planner.adapter_fetched(load, self.engine.adapters.fetch(load).error)
        for file, _ in (tasks := self.planner.images.take_tasks()):
            self.planner.image_prepared(file.digest, self.engine.images.prepare(file))
        return plan or (self._plan() if fetches or tasks else None)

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
        """None may fail, or two engines that fail alike would pass for right."""
        answers = self.generate(prompts, samplings)
        assert not any(answer.error for answer in answers), answers
        return [answer.token_ids for answer in answers]


# Driver options for the ways in which a request's path through the engine can differ. The tight
# pool suits `mixed_requests` at a block size of 4.
SCENARIOS = {
    "window 1": {"window": 1},
    "window 2": {"window": 2},
    "window 3": {"window": 3},
    "tiny chunks": {"max_num_batched_tokens": 5},
    "few rows": {"max_num_seqs": 2, "window": 3},
    "tight pool": {"num_blocks": 24, "window": 3},
}


def bad_words(*sequences):
    return tuple(BadWord(tuple(ids)) for ids in sequences)


def mixed_requests(max_tokens=24):
    """Prompts and settings that between them use every sampling field but the grammar."""
    options = [
        {},
        {"temperature": 1.0, "seed": 1, "logprobs": 3},
        {"temperature": 0.7, "seed": 2, "choice": 1, "top_k": 5, "prompt_logprobs": 2},
        {"temperature": 1.3, "seed": -3, "top_p": 0.8, "min_p": 0.05},
        {"repetition_penalty": 1.4, "logprobs": 0},
        {"temperature": 0.5, "seed": 4, "frequency_penalty": 0.7, "presence_penalty": -1.5}
        | {"allowed_token_ids": frozenset({3, 4, 130}), "bad_words": bad_words([3, 3], [4, 130, 4])}
        | {"logprobs": 2, "logprob_token_ids": (130, 8)},
        {"logit_bias": {7: 20.0, 9: -2.0}, "stop_ids": frozenset({7}), "min_tokens": 11},
        {"temperature": 1.0, "seed": 5, "stop_ids": frozenset(range(0, 131, 9))},
    ]
    prompts = random_prompts([1, 4, 23, 9, 37, 16, 5, 12])
    return prompts, [Sampling(max_tokens=max_tokens, **each) for each in options]


def assert_same_answers(answers, expected):
    assert not any(each.error for each in expected), expected
    assert [a.token_ids for a in answers] == [e.token_ids for e in expected]
    assert [a.end for a in answers] == [e.end for e in expected]
    for answer, wanted in zip(answers, expected, strict=True):
        if wanted.logprob_parts:
            _assert_close(answer.logprobs, wanted.logprobs)
        if wanted.prompt_logprobs:
            _assert_close(answer.prompt_logprobs, wanted.prompt_logprobs)


def _assert_close(logprobs, wanted):
    np.testing.assert_array_equal(logprobs.top_ids, wanted.top_ids)
    np.testing.assert_allclose(logprobs.top, wanted.top, atol=1e-3)
    np.testing.assert_allclose(logprobs.chosen, wanted.chosen, atol=1e-3)


def each_alone(engine, prompts, samplings):
    pairs = zip(prompts, samplings, strict=True)
    return [Driver(engine, window=1).generate([prompt], each)[0] for prompt, each in pairs]


def poison(model_forward):
    """Fill the KV pool with NaN, so that reading a slot that was not written shows."""
    poison_pool(model_forward.pool)


def forbid_eager_steps(runner):
    """From now on, a forward pass that replays no graph fails."""
    for owner in (runner, runner.speculator.drafter):
        if hasattr(owner, "model_forward"):
            owner.model_forward._prepare_eager = Mock(
                side_effect=AssertionError("no graph holds this step")
            )


def load_with_graphs(folder, device, **settings):
    """On a CPU, a runner that pads its batches and computes empty places, as a GPU's does."""
    with capturable_ops():
        runner = load(folder, device=device, **{"max_num_seqs": 11} | settings)
    if device == "cpu":
        runner.capture(TapeCapture())
        runner.speculator.trims = False
    return runner

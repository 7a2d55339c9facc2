"""Drives an encoder's engine with the real planner, on token ids."""

import re
from collections import deque
from pydoc_data.topics import topics

import numpy as np

from gpu_worker.distributed.group import Group
from gpu_worker.startup.builder import load_engine
from octavo_core.protocol.request import Request, Sampling
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.worker import WorkerSettings
from scheduler_svc.core.planner import Planner


def english_texts(count, words=(4, 200), seed=0):
    """Passages of Python's own manual. Their lengths are spread evenly in the logarithm."""
    prose, rng = (
        re.findall(r"[A-Za-z']+[.,]?", " ".join(topics.values())),
        np.random.default_rng(seed),
    )
    lengths = np.exp(rng.uniform(*np.log(words), count)).round().astype(int)
    starts = rng.integers(len(prose) - lengths)
    return [" ".join(prose[at : at + n]) for at, n in zip(starts, lengths, strict=True)]


def load(model, **settings):
    defaults = {"device": "cpu", "dtype": "float32", "kernel_check": "off"}
    return load_engine(str(model), WorkerSettings(**defaults | settings), Group.single())


def last_updates(engine, prompts, second_segments=None):
    """The update that ends each prompt. All are submitted at once."""
    planner, steps, ended = Planner(engine.spec, PlannerSettings()), deque(), {}
    for index, prompt in enumerate(prompts):
        request = Request(
            id=index,
            prompt=np.array(prompt, np.int32),
            sampling=Sampling(max_tokens=1),
            cache_root=b"",
            prompt_hashes=(),
            second_segment=second_segments[index] if second_segments else 0,
        )
        planner.submit([request])
    while not planner.idle:
        while plan := planner.plan():
            steps.append(engine.launch(plan))
        planner.complete(steps.popleft().result())
        ended |= {update.request_id: update for update in planner.take_updates() if update.end}
    return [ended[index] for index in range(len(prompts))]


def pool(engine, prompts, second_segments=None):
    """[prompts, dimensions], as the replica gives them: neither normalised nor squashed."""
    return np.stack([update.pooled for update in last_updates(engine, prompts, second_segments)])

"""A fake encoder, whose vector is a hash of its input: the same wherever that runs."""

import os
import signal
import time
from dataclasses import replace

import numpy as np

from octavo_core.protocol.plan import StepResult
from octavo_core.protocol.pooling import PoolingSpec, Task
from tests.support.fake_engine import FAILURE, TimedStep

DIMENSIONS = 8


def expected_vector(token_ids, task=Task.EMBED, second_segment=0):
    random = np.random.default_rng([second_segment, *map(int, token_ids)])
    return random.standard_normal(DIMENSIONS if task is Task.EMBED else 1, np.float32)


def pooling_spec(spec, task, **more):
    """An encoder with the limits of this replica. It normalises, or squashes its score."""
    embeds = task is Task.EMBED
    pooling = PoolingSpec(
        task=task,
        dimensions=DIMENSIONS if embeds else 1,
        whole_prompts=True,
        reads_all_tokens=True,
        normalize=embeds,
        sigmoid=not embeds,
    )
    length = min(spec.model.max_model_len, spec.max_num_batched_tokens)
    model = replace(spec.model, pooling=replace(pooling, **more), max_model_len=length)
    return replace(spec, model=model, num_blocks=0, kv_groups=())


class FakeEncoder:
    """`crash_on` and `fail_on` are as in `FakeEngine`. It fails everything while `is_broken()`."""

    adapters = kv_connector = images = None

    def __init__(self, spec, bundle, is_broken=bool, step_seconds=0.0, crash_on=None, fail_on=None):
        self.spec, self.tokenizer_bundle = spec, bundle
        self._is_broken, self._step_seconds = is_broken, step_seconds
        self._crash_on, self._fail_on = crash_on, fail_on
        self._busy_until = 0.0

    def launch(self, plan):
        assert plan.counts.sum() <= self.spec.max_num_batched_tokens
        pooled, errors = {}, {}
        for entry, request in enumerate(plan.new_requests):
            ids = request.token_ids.tolist()
            if self._crash_on in ids:
                os.kill(os.getpid(), signal.SIGKILL)
            if self._fail_on in ids or self._is_broken():
                errors[entry] = FAILURE
            else:
                pooled[entry] = expected_vector(ids, self.spec.model.task, request.second_segment)
        result = StepResult.without_tokens(
            plan.number,
            len(plan.rows),
            pooled=pooled,
            errors=errors,
            device_seconds=self._step_seconds,
        )
        self._busy_until = max(self._busy_until, time.monotonic()) + self._step_seconds
        return TimedStep(result, self._busy_until)

    def check(self):
        pass

    def close(self):
        pass

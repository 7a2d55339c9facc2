"""Drives the real planner for a pooling model. The fake engine checks every slot that is read."""

from dataclasses import replace

import numpy as np

from octavo_core.protocol.plan import StepResult
from octavo_core.protocol.pooling import PoolingSpec, Task
from octavo_core.settings.scheduler import PlannerSettings
from scheduler_svc.core.planner import Planner
from tests.support.fake_engine import TimedStep
from tests.support.planning import Rig


def vector(tokens):
    return np.array([len(tokens), hash(tuple(map(int, tokens))) % 65521], np.float32)


class PoolingRig(Rig):
    def __init__(self, kind, settings=None, engine=None, **limits):
        """`kind` is "encoder", or how a decoder pools: "last" or "mean"."""
        super().__init__(settings, engine, **limits)
        pooling = PoolingSpec(
            task=Task.EMBED,
            dimensions=2,
            whole_prompts=kind == "encoder",
            reads_all_tokens=kind != "last",
        )
        length = self.spec.model.max_model_len - 1  # the fake engine keeps a place for a token
        if kind == "encoder":
            length = self.spec.max_num_batched_tokens
            self.spec = replace(self.spec, num_blocks=0, kv_groups=())
        model = replace(self.spec.model, pooling=pooling, max_model_len=length)
        self.spec = replace(self.spec, model=model)
        self.planner = Planner(self.spec, PlannerSettings(**settings or {}))
        self.engine = _Encoder(self.spec) if kind == "encoder" else _Pooler(self.engine, pooling)

    def submit(self, prompt, **options):
        return super().submit(prompt, 1, **options)

    def is_right(self, request_id):
        last = self.updates[request_id][-1]
        wanted = vector(self.requests[request_id].prompt)
        return last.end == "stop" and not self.outputs[request_id] and (last.pooled == wanted).all()


def _result(plan, pooled, errors=None):
    result = StepResult.without_tokens(
        plan.number,
        len(plan.rows),
        pooled=pooled,
        errors=errors or {},
        device_seconds=0.01,
    )
    return TimedStep(result, 0.0)


class _Encoder:
    def __init__(self, spec):
        self.spec = spec

    def launch(self, plan):
        assert 0 < plan.counts.sum() <= self.spec.max_num_batched_tokens
        assert len(plan.rows) <= self.spec.max_num_seqs and not len(plan.block_ids)
        prompts = {each.row: each.token_ids for each in plan.new_requests if not each.computed}
        assert [len(prompts[row]) for row in plan.rows] == plan.counts.tolist()
        return _result(plan, {i: vector(prompts[row]) for i, row in enumerate(plan.rows)})


class _Pooler:
    """Gives a vector where the engine that it wraps samples a token."""

    def __init__(self, engine, pooling):
        self._engine, self._pooling = engine, pooling

    def launch(self, plan):
        assert not (self._pooling.reads_all_tokens and any(e.computed for e in plan.new_requests))
        result = self._engine.launch(plan).output
        rows = self._engine.rows
        ended = {i: rows[row] for i, row in enumerate(plan.rows.tolist()) if result.counts[i]}
        assert all(len(row.tokens) == row.prompt_len + 1 for row in ended.values()), "it decodes"
        return _result(plan, {i: vector(e.tokens[:-1]) for i, e in ended.items()}, result.errors)

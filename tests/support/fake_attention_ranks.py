"""A fake replica with data-parallel attention: a fake engine for each attention rank.

Each knows only its own rows, slots, budget and matchers, and fails on a plan that breaks them.
"""

import copy
from dataclasses import replace

import numpy as np

from gpu_worker.distributed.plan_parts import ResultJoiner, part_of
from octavo_core.protocol.plan import StepResult
from tests.support.fake_engine import FakeEngine, TimedStep
from tests.support.fake_matchers import FakeMatchers


class FakeAttentionRanks:
    def __init__(self, spec, *, matchers=None, **options):
        self.spec, matchers = spec, matchers or FakeMatchers()
        self.engines = [
            FakeEngine(spec.of_attention_rank(), matchers=copy.deepcopy(matchers), **options)
            for _ in range(spec.attention_ranks)
        ]
        self.first_read = self.engines[0].first_read
        self._joiner = ResultJoiner(spec.attention_ranks)

    @property
    def rows(self):
        return {
            self.spec.rows_of(index)[number]: row
            for index, engine in enumerate(self.engines)
            for number, row in engine.rows.items()
        }

    @property
    def matchers(self):
        """Those of the rank that has most."""
        return max((engine.matchers for engine in self.engines), key=lambda each: len(each.by_id))

    def launch(self, plan):
        result, none = self._joiner.expect(plan), np.zeros(0, np.int32)
        idle = StepResult(number=plan.number, counts=none, token_ids=none, drafted=none)
        for index, engine in enumerate(self.engines):
            part = part_of(plan, index, len(self.engines))
            engine.load_adapters(part)
            news = len(part.released_rows) or part.matcher_tasks or engine.matchers.by_id
            news = news or part.encoder_changes
            if plan.number == 0:  # a rank with nothing to do is not launched
                engine.encoder.apply(replace(part, encoder_changes=()))
            if not len(part.rows):
                part = replace(part, steps=1)
            result.parts[index] = engine.launch(part).output if len(part.rows) or news else idle
        return TimedStep(result.joined(), 0.0)

"""One of four attention ranks at Qwen3-30B-A3B's shapes. Copies stand in for NCCL's collectives."""

import gc
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch

from gpu_worker.batch.dp_metadata import DPMetadata
from gpu_worker.distributed.all_to_all import MAX_RECEIVED_TOKENS
from gpu_worker.distributed.group import Group
from gpu_worker.distributed.plan_parts import part_of
from gpu_worker.runner.dummy_plan import dummy_plan
from gpu_worker.startup.builder import load_runner
from octavo.bench.presets import write_shape
from octavo_core.protocol.request import Sampling
from octavo_core.settings.worker import WorkerSettings
from tests.null_device.checks import CheckedEngine
from tests.null_device.device import Kind
from tests.null_device.scenarios import QWEN_MOE

RANKS, LAYERS = 4, 4


@dataclass(frozen=True, kw_only=True)
class Unconnected(Group):
    received: list = field(default_factory=list)  # the rows of each round that Python ran

    def min(self, value, patience=None):
        return value

    def gather(self, value):
        return [value] * self.size

    def all_gather_rows(self, rows):
        self.received.append(self.dp_size * len(rows))
        return rows.repeat(self.dp_size, 1)

    def all_to_all(self, rows):
        return rows.clone()


@pytest.fixture(scope="module")
def rank(tmp_path_factory):
    folder = write_shape(QWEN_MOE | {"num_hidden_layers": LAYERS}, tmp_path_factory.mktemp("shape"))
    settings = WorkerSettings(device="cuda", load_format="dummy", kernel_check="off")
    group = Unconnected(rank=1, dp_size=RANKS, pads_exchange=True)
    engine = CheckedEngine(lambda: load_runner(str(folder), settings, group))
    runner = engine.runner

    def launch(plan):
        part, dp = part_of(plan, group.dp_rank, RANKS), DPMetadata.of(plan, RANKS)
        return runner.collect(runner.forward(part, None, dp))

    def run(counts):
        """The graphs that it replays, and the tokens that it receives outside any."""
        group.received.clear()
        plan = dummy_plan(runner.spec, Sampling(max_tokens=9), [3] * len(counts), counts)
        engine.launch(plan).result()
        return engine.steps.pop()[1][Kind.LAUNCH]["graph replay"], group.received

    engine.runner = SimpleNamespace(launch=launch)
    yield run
    runner.close()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("counts", [[1], [1] * 37, [200], [200, 1, 1, 30], [1, 100]])
def test_a_small_step_is_one_graph_whether_or_not_the_rank_has_tokens(rank, counts):
    assert rank(counts) == (1, [])


@pytest.mark.parametrize("counts", [[5000], [5000, 1], [1, 5000]])
def test_a_large_step_is_padded_to_the_busiest_rank_and_exchanged_in_rounds(rank, counts):
    assert rank(counts) == (0, [MAX_RECEIVED_TOKENS, RANKS * 5000 - MAX_RECEIVED_TOKENS] * LAYERS)


def test_the_largest_exchange_fits_in_the_cards_share(rank):
    rank([8192] * RANKS)
    assert 0.8 < torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1] < 0.91

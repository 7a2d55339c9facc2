"""What only ranks on GPUs do (profile, capture graphs, keep every draft slot), done on a CPU."""

import pytest

from gpu_worker.forward.cuda_graph import CudaGraphCapture
from gpu_worker.startup.builder import load_runner
from gpu_worker.startup.warmup import run_dummy_steps
from octavo_core.protocol.request import Sampling
from octavo_core.settings.worker import WorkerSettings
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.driving import Driver, forbid_eager_steps, random_prompts
from tests.support.fake_groups import Pipeline, Unconnected
from tests.support.marks import each_device
from tests.support.replicas import WORKER
from tests.support.tape import TapeCapture, capturable_ops


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


def warmed_up(folder, group, recorder, device="cpu"):
    drafting = {"spec_model": str(folder), "spec_tokens": 2}
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 32}
    placing = {"device": device, "dtype": "float32", "enforce_eager": True}
    with capturable_ops():
        runner = load_runner(
            str(folder), WorkerSettings(**WORKER | drafting | limits | placing), group
        )
    runner.speculator.trims = False
    run_dummy_steps(runner)
    runner.capture(recorder)
    return runner


@pytest.mark.parametrize("pp_rank", [0, 1])
def test_ranks_that_share_a_layer_warm_up_with_the_same_collectives(folder, pp_rank):
    """Only rank 0 drafts, and 3 ranks split nothing evenly. One unpaired call would hang NCCL."""
    groups = [Unconnected(rank=3 * pp_rank + i, tp_size=3, pp_size=2) for i in range(3)]
    recorded = []

    def recorder(work):
        before = len(group.calls)
        work()
        recorded.extend(name for name, *_ in group.calls[before:])
        return work

    for group in groups:
        warmed_up(folder, group, recorder)
    assert groups[0].calls == groups[1].calls == groups[2].calls
    assert set(recorded) == ({"sum", "join"} if pp_rank else {"sum"})


@each_device
def test_stages_that_replay_graphs_give_transformers_tokens(folder, device):
    recorders = [TapeCapture() if device == "cpu" else CudaGraphCapture() for _ in range(3)]
    stages = [
        warmed_up(folder, Unconnected(rank=rank, pp_size=3), recorder, device)
        for rank, recorder in enumerate(recorders)
    ]
    for stage in stages:
        forbid_eager_steps(stage)
    reference, prompts = reference_model(folder), random_prompts([23, 5, 11])
    answers = Driver(Pipeline(stages), drafts=[2, 0, 1]).generate(prompts, Sampling(max_tokens=12))
    assert [each.token_ids for each in answers] == [greedy(reference, p, 12) for p in prompts]
    assert all(each.accepted for each in answers)

"""`octavo worker` on a checkpoint with one NaN: it says which weight, and never attaches."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import edit_weights, write_checkpoint

WEIGHT = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"tensor_parallel_size": 2}),
        ("llama", {"kernel_check": "off", "pipeline_parallel_size": 2}),
        ("phi3", {}),
    ],
    ids=["plain", "two ranks", "no kernel check", "transformers"],
)
def test_a_worker_with_a_nan_weight_exits_with_one_sentence(cluster, tmp_path, family, options):
    weight = load_file(write_checkpoint(tmp_path, family) / "model.safetensors")[WEIGHT]
    weight[-1, -1] = torch.nan
    edit_weights(tmp_path, add={WEIGHT: weight})
    scheduler = cluster.scheduler()
    options |= {"device": "cpu", "num_gpu_blocks_override": 64}
    worker = cluster.worker(tmp_path, scheduler, **options)
    assert worker.wait() == 1
    (sentence,) = (line for line in worker.log.splitlines() if line.startswith("Error: "))
    assert f"logits are not finite, because a weight holds NaN or infinity: {WEIGHT}" in sentence
    assert "Traceback" not in worker.log and "Replica" not in scheduler.log

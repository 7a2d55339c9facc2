"""An encoder's steps make no wait, pageable copy or compile, and none more for more texts."""

import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.select import find_backends
from gpu_worker.selfcheck.kernels import check_kernel
from gpu_worker.selfcheck.shapes import shapes_of
from octavo.bench.presets import write_shape
from tests.null_device.checks import CheckedEngine, forbidding
from tests.null_device.device import Kind
from tests.null_device.scenarios import config_of
from tests.support.driving import random_prompts
from tests.support.encoders import last_updates, load

CUDA = torch.device("cuda")
EMBEDDER = {
    "model_type": "bert",
    "vocab_size": 30_522,
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 2,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
}
RERANKER = EMBEDDER | {
    "model_type": "xlm-roberta",
    "architectures": ["XLMRobertaForSequenceClassification"],
    "num_labels": 1,
    "hidden_size": 312,  # heads of 26, which PyTorch's kernels take only with padding
    "max_position_embeddings": 8194,
}


@pytest.mark.parametrize("shape", [EMBEDDER, RERANKER], ids=["embedder", "reranker"])
@pytest.mark.parametrize(
    "flags", [{"dtype": "auto"}, {"dtype": "float32"}, {"dtype": "auto", "quantization": "int8"}]
)
def test_a_step_only_queues_work(tmp_path, shape, flags):
    folder = write_shape(shape, tmp_path)
    engine = CheckedEngine(lambda: load(folder, device="cuda", load_format="dummy", **flags))
    for lengths in ([1], [9], [40, 1], [3] * 70, [500] * 2, [5] * 200, [512, 100] * 20):
        assert all(each.end for each in last_updates(engine, random_prompts(lengths)))
    launches = {len(plan.rows): calls[Kind.LAUNCH].total() for plan, calls in engine.steps}
    assert 0 < launches[200] < 2 * launches[2]
    engine.runner.close()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.inference_mode()
def test_the_check_launches_on_every_backend(tmp_path, dtype):
    config = config_of(RERANKER, tmp_path)
    shapes = shapes_of(config, Group.single(), dtype, 16)
    for ops in find_backends(CUDA).by_speed:
        with forbidding([Kind.VIOLATION], f"checking {ops.name}"):
            outcomes = list(check_kernel(Kernel.ENCODER, ops, shapes, CUDA))
        assert outcomes and [each for each in outcomes if each.problem] == []
    torch.cuda.empty_cache()

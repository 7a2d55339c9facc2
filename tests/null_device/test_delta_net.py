"""fla's kernels take long prompts once their trial has chosen them, and never wait or compile."""

from dataclasses import replace
from itertools import count

import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.delta_net import DeltaNetShape
from gpu_worker.kernels.select import find_backends
from gpu_worker.selfcheck import tuning
from gpu_worker.selfcheck.case import Inputs
from gpu_worker.selfcheck.delta_net_cases import Run, delta_net_case, delta_net_shapes
from gpu_worker.selfcheck.shapes import shapes_of
from tests.null_device.checks import NEVER_AFTER_START_UP, forbidding
from tests.null_device.device import Kind
from tests.null_device.scenarios import config_of
from tests.support.published.qwen_hybrid import CONFIGS

CUDA = torch.device("cuda")


@torch.inference_mode()
def test_fla_takes_long_chunks_after_its_trial(tmp_path, monkeypatch, caplog):
    def ever_faster(work):
        gpu_seconds(work, milliseconds=1)
        return 0.9 ** next(timings)

    timings, gpu_seconds = count(), tuning.gpu_seconds
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "gpu_seconds", ever_faster)
    config = config_of(CONFIGS["Qwen/Qwen3.5-0.8B"], tmp_path)
    shapes = shapes_of(config, Group.single(), torch.bfloat16, 16, max_drafts=3)
    shapes, backends = replace(shapes, calls=shapes.of(DeltaNetShape)), find_backends(CUDA)
    assert not tuning.tune(backends, [shapes], CUDA)
    assert "not timed" not in caplog.text

    inputs = Inputs(shapes, CUDA, thorough=False)
    [shape] = delta_net_shapes(inputs)
    for tokens in (511, 512, 515, 1027, 8192):
        steps = [[Run(0, 5, 1), Run(1, 0, tokens), Run(2, 0, 7)]]
        case = delta_net_case(backends.tunable, inputs, shape, "a chunk", steps)
        with forbidding(NEVER_AFTER_START_UP, f"a chunk of {tokens}") as calls:
            case.run()
        assert ("chunk_fwd_kernel_o" in calls[Kind.LAUNCH]) == (tokens >= 512)

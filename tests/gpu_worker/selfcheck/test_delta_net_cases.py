"""The start-up check passes each backend's delta net, and notices one that mishandles its slots."""

from dataclasses import replace

import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.delta_net import DeltaNetSlots
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.kernels.select import find_backends
from gpu_worker.selfcheck.case import TOLERANCES
from gpu_worker.selfcheck.kernels import check_kernel
from gpu_worker.selfcheck.shapes import shapes_of
from octavo_core.protocol.request import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.driving import Driver, load, random_prompts
from tests.support.marks import each_device
from tests.support.opening import config_of
from tests.support.published.qwen_hybrid import CONFIGS


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return config_of(tmp_path_factory.mktemp("shapes"), CONFIGS["Qwen/Qwen3.6-27B"])


def one_rank(config, dtype, drafts=3):
    return shapes_of(config, Group(rank=1, tp_size=16), dtype, 16, drafts)


@each_device
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("drafts", [0, 1, 4])
def test_every_backend_passes_with_room_to_spare(config, device, dtype, drafts):
    shapes, device = one_rank(config, dtype, drafts), torch.device(device)
    for ops in find_backends(device).by_speed:
        outcomes = check_kernel(Kernel.DELTA_NET, ops, shapes, device)
        assert max(each.error for each in outcomes) < TOLERANCES[dtype] / 2


FAULTS = {
    "loses the state": lambda slots: slots.state.zero_(),
    "loses the convolution's inputs": lambda slots: slots.inputs.zero_(),
    "loses the drafts that stood": lambda slots: slots.applied.fill_(2**20),
    "mixes up the drafts": lambda slots: slots.updates.copy_(slots.updates.roll(1, 2)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_spoils_its_slots_fails(config, fault):
    def faulty(x, net, cache, batch):
        out = TorchOps.delta_net(x, net, cache, batch)
        FAULTS[fault](DeltaNetSlots.of(cache, net.shape))
        return out

    ops, shapes = TorchOps(), one_rank(config, torch.bfloat16)
    ops.delta_net = faulty
    [outcome] = check_kernel(Kernel.DELTA_NET, ops, shapes, torch.device("cpu"))
    assert "an error of" in outcome.problem


def test_a_wrong_native_kernel_steps_down_and_the_text_is_right(tmp_path, monkeypatch, caplog):
    folder, prompts = write_checkpoint(tmp_path, "qwen3_next"), random_prompts([9, 30])
    expected = Driver(load(folder)).generate(prompts, Sampling(max_tokens=5))
    right = NativeOps.delta_net

    def without_decay(ops, x, net, *rest):
        return right(ops, x, replace(net, rates=net.rates * 0), *rest)

    monkeypatch.setattr(NativeOps, "delta_net", without_decay)
    answers = Driver(load(folder, kernel_check="step-down")).generate(
        prompts, Sampling(max_tokens=5)
    )
    assert "The delta_net kernel of native" in caplog.text
    assert [each.token_ids for each in answers] == [each.token_ids for each in expected]

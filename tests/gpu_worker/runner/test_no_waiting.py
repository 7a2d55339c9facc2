"""Launching a step must never make the host wait for the device."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from gpu_worker.kernels.pytorch.common import CommonOps
from gpu_worker.kv_cache.spec import KVCacheSpec
from gpu_worker.models.model import ForwardOutput
from gpu_worker.platform import copies
from gpu_worker.sampling import logprobs
from gpu_worker.startup import builder, parts
from gpu_worker.startup.warmup import run_dummy_steps
from tests.support.backends import use_backends
from tests.support.driving import Driver, load, mixed_requests
from tests.support.tape import TapeCapture


class Shapes(CommonOps):
    """A fake of the model and its operations, which makes tensors of the right shapes."""

    cache_specs, hidden_size = [KVCacheSpec(1, 2, torch.float32)], 8
    layer_indices = range(1)
    name = "shapes"
    first_stage = last_stage = capturable = True

    def forward(self, batch, caches, hidden, aux_layers):
        return ForwardOutput(batch.slot_mapping.float()[:, None].repeat(1, self.hidden_size))

    def logits(self, hidden):
        return hidden[:, :1].repeat(1, 131)

    def apply_writes(self, *tensors):
        assert {each.device.type for each in tree_leaves(tensors) if torch.is_tensor(each)} == {
            "meta"
        }

    draft_ngrams = build_batch = choose = apply_writes


@pytest.mark.parametrize("drafter", ["ngram", "draft_model"])
def test_steps_run_on_a_device_that_holds_no_values(tiny_folder, monkeypatch, drafter):
    """Reading a meta tensor raises, as does arithmetic between one and a host tensor."""
    monkeypatch.setattr(builder, "choose_device", lambda _: torch.device("meta"))
    use_backends(monkeypatch, Shapes())
    monkeypatch.setattr(parts, "load_model", lambda *_, **__: Shapes())
    downloads = []
    for module in (copies, logprobs):
        monkeypatch.setattr(
            module, "to_host", lambda t: downloads.append(t) or np.zeros(t.shape, np.int32)
        )
    spec_model = str(tiny_folder) if drafter == "draft_model" else None
    blind = load(tiny_folder, spec_method=drafter, spec_model=spec_model, max_num_batched_tokens=64)
    run_dummy_steps(blind)
    blind.capture(TapeCapture())
    answers = Driver(blind, drafts=[3, 0]).generate(*mixed_requests(max_tokens=4))
    assert all(answer.end for answer in answers)
    assert {tensor.device.type for tensor in downloads} == {"meta"}


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("drafter", [None, "ngram", "draft_model"])
def test_a_launch_never_synchronises(tiny_folder, drafter, eager):
    spec_model = str(tiny_folder) if drafter == "draft_model" else None
    speculation = {"spec_method": drafter or "auto", "spec_model": spec_model}
    on_gpu = load(tiny_folder, device="cuda", dtype="auto", enforce_eager=eager, **speculation)

    def launch(plan):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return on_gpu.launch(plan)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    driver = Driver(SimpleNamespace(spec=on_gpu.spec, launch=launch), window=3, drafts=[3, 0])
    answers = driver.generate(*mixed_requests())
    assert not any(answer.error for answer in answers)
    assert all(result.device_seconds > 0 for result in driver.results)

"""Quantised weights beside the rest of a runner: heads, draft models, random weights, memory."""

import weakref
from contextlib import closing

import pytest
import torch

from gpu_worker.quantization.rounding import Rounding
from octavo_core.protocol.request import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.draft_heads import (
    MTPReference,
    assert_drafts_match,
    watch_drafts,
    write_with_mtp,
)
from tests.support.driving import Driver, load, random_prompts
from tests.support.logits import logits_on_ranks
from tests.support.quantizers import SIZES, compressed_tensors, scheme

PROMPTS = random_prompts([3, 19])
HOT = Sampling(max_tokens=12, temperature=3.0, seed=1, logprobs=0)


def test_a_multi_token_head_is_read_in_its_models_format(tmp_path, monkeypatch):
    """The native kernels round no activation for FP8, so the bound is the usual one."""
    floats = write_with_mtp(tmp_path / "floats", "glm4_moe")
    ignore = ("lm_head", r"re:.*\.gate$")  # so its copy of the LM head has scales too
    pair = compressed_tensors(floats, tmp_path, scheme("FP8_DYNAMIC"), ignore=ignore)
    settings = {"spec_method": "mtp", "spec_tokens": 3, "spec_quantization": "none"}
    with closing(load(pair.quantised, **settings)) as runner:
        passes = watch_drafts(runner, monkeypatch)
        Driver(runner, drafts=[3]).generate(PROMPTS, HOT)
        assert_drafts_match(passes, MTPReference(pair.dequantised))


@pytest.fixture(scope="module")
def four_bits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    floats = write_checkpoint(folder / "floats", **SIZES)
    return floats, compressed_tensors(floats, folder, scheme("W4A16", group_size=32)).quantised


def test_a_quantised_copy_drafts_for_its_model(four_bits):
    floats, quantised = four_bits
    with closing(load(floats, spec_model=str(quantised), spec_tokens=3)) as runner:
        drafted = Driver(runner, drafts=[3]).generate(PROMPTS, HOT)
        plain = Driver(runner, drafts=[0]).tokens(PROMPTS, HOT)
    assert [answer.token_ids for answer in drafted] == plain
    assert all(answer.accepted for answer in drafted)


def test_random_weights_are_the_same_model_on_any_ranks(four_bits):
    one, *several = (
        logits_on_ranks(four_bits[1], PROMPTS[1], ranks, load_format="dummy") for ranks in (1, 2, 3)
    )
    assert one.std() > 0.01
    for found in several:
        torch.testing.assert_close(found, one, rtol=0, atol=1e-4 * one.std())


def test_loading_holds_one_product_or_expert_at_a_time(tmp_path, monkeypatch):
    live, most, right = weakref.WeakSet(), [], Rounding.read

    def read(*arguments):
        if matrix := right(*arguments):
            live.add(matrix.codes)
            most.append(len(live))
        return matrix

    monkeypatch.setattr(Rounding, "read", read)
    load(write_checkpoint(tmp_path, "mixtral"), quantization="int8").close()
    assert len(most) > 50
    assert max(most) <= 7  # an expert's three, those of the one before, and the first's down
    assert not live

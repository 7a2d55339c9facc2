"""The layout digest differs with all that changes what a block's bytes mean, and nothing else."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.startup import kv_layout
from gpu_worker.startup.kv_layout import agree_on_shape
from tests.support.backends import use_backends
from tests.support.checkpoints import write_checkpoint
from tests.support.draft_heads import write_eagle3, write_with_mtp
from tests.support.driving import load

HOST = {"kv_offloading_size": 0.125}


def layout_of(folder, **settings):
    with closing(load(folder, **HOST | settings)) as runner:
        return runner.spec.kv.layout


@pytest.fixture(scope="module")
def usual(tiny_folder):
    return layout_of(tiny_folder)


def test_sizes_a_role_and_drafts_that_keep_no_kv_in_its_blocks_change_nothing(tiny_folder, usual):
    sizes = {"num_gpu_blocks_override": 50, "max_num_seqs": 2, "kv_offloading_size": 0.25}
    assert layout_of(tiny_folder, **sizes, role="prefill", spec_method="ngram") == usual
    assert layout_of(tiny_folder, spec_model=str(tiny_folder), served_model_name="other") == usual


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "bfloat16"},
        {"block_size": 8},
        {"quantization": "int8"},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_it_differs_with_a_flag(tiny_folder, usual, settings):
    assert layout_of(tiny_folder, **settings) != usual


def test_it_differs_with_the_kv_dtype(tiny_folder, usual):
    float8 = [layout_of(tiny_folder, kv_cache_dtype=each) for each in ("fp8_e4m3", "fp8_e5m2")]
    assert len({usual, *float8}) == 3


def test_it_differs_with_the_weights_but_not_with_their_place(tiny_folder, usual, tmp_path):
    assert layout_of(shutil.copytree(tiny_folder, tmp_path / "copy")) == usual
    assert layout_of(write_checkpoint(tmp_path / "other", seed=1)) != usual


def test_it_differs_with_the_order_that_a_backend_gives_the_bytes(tiny_folder, usual, monkeypatch):
    use_backends(monkeypatch, TorchOps())
    assert layout_of(tiny_folder) != usual


def test_it_differs_with_the_format_of_a_release(tiny_folder, usual, monkeypatch):
    monkeypatch.setattr(kv_layout, "KV_FORMAT", kv_layout.KV_FORMAT + 1)
    assert layout_of(tiny_folder) != usual


def test_it_differs_with_a_draft_head_its_weights_config_and_rounding(tiny_folder, usual, tmp_path):
    heads = [write_eagle3(tmp_path / name, embedding=name != "b") for name in "abc"]
    config = json.loads((heads[2] / "config.json").read_text())
    config["transformer_layer_config"]["rms_norm_eps"] = 0.1
    (heads[2] / "config.json").write_text(json.dumps(config))
    each = [{"spec_method": "eagle3", "spec_model": str(head)} for head in heads]
    each.append(each[0] | {"spec_quantization": "auto"})
    assert len({usual, *(layout_of(tiny_folder, **settings) for settings in each)}) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "drafts"),
    [
        ("gemma3", "draft model"),  # which stops windows from freeing blocks
        ("qwen3_5", "ngram"),  # for which a slot keeps more
        ("deepseek_v3", "mtp"),
    ],
)
def test_it_differs_with_drafts_that_change_the_cache(tmp_path, family, drafts):
    if drafts == "mtp":
        write_with_mtp(tmp_path, family, num_nextn_predict_layers=1)
    else:
        write_checkpoint(tmp_path, family)
    settings = {"spec_model": str(tmp_path)} if drafts == "draft model" else {"spec_method": drafts}
    assert layout_of(tmp_path, **settings) != layout_of(tmp_path)


class LoneGroup(Group):
    """A fake: one rank of several, which hears from no other."""

    def gather(self, own):
        return [own]


def shape_of(runner, delta_net="native avx2", **place):
    """With the model's identity unchanged, so that a difference is the trait's own."""
    backends = {Kernel.DELTA_NET: delta_net}
    fake_parts = SimpleNamespace(group=LoneGroup(**place), backends=backends, head_checkpoint=None)
    return agree_on_shape(runner, fake_parts)[1]


def test_each_shard_of_each_parallel_layout_has_its_own(tiny_runner):
    sizes = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1)]
    places = [
        {"tp_size": tp, "pp_size": pp, "rank": rank} for tp, pp in sizes for rank in range(tp * pp)
    ]
    assert len({shape_of(tiny_runner, **place) for place in places}) == len(places)
    assert shape_of(tiny_runner, dp_size=2, rank=1) == shape_of(tiny_runner)


def test_it_differs_with_one_scale_of_one_head(tiny_folder):
    with closing(load(tiny_folder, kv_cache_dtype="fp8")) as runner:
        before, layers = shape_of(runner), runner.model_forward.pool.layout.layers
        spec, *place = layers[-1]
        keys, values = spec.scales
        layers[-1] = (replace(spec, scales=(keys, (*values[:-1], 1 + 2**-20))), *place)
        assert spec.dtype == torch.float8_e4m3fn
        assert shape_of(runner) != before


def test_the_backend_of_recurrent_layers_counts_only_if_there_are_some(tiny_runner, tmp_path):
    assert shape_of(tiny_runner, "native avx512") == shape_of(tiny_runner)
    with closing(load(write_checkpoint(tmp_path, "qwen3_5"))) as runner:
        assert shape_of(runner, "native avx512") != shape_of(runner)

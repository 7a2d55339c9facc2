"""The ways in which checkpoints store and describe a mixture of experts."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_worker.checkpoint import weights
from gpu_worker.distributed.group import Group
from gpu_worker.distributed.sharding import check_layout
from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.layers.norm import NormedInput
from octavo_core.errors import StartupError
from tests.support.checkpoints import edit_config, edit_weights, reference_model, write_checkpoint
from tests.support.logits import assert_matches, load, paged_logits, random_texts


def save_modules(folder, reference, transposed=False):
    """As a trainer saves a state dict: stacked experts, and the names of transformers' modules."""
    tensors = {
        name: (tensor.mT if transposed and tensor.ndim == 3 else tensor).contiguous()
        for name, tensor in reference.state_dict().items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("family", ["mixtral", "glm4_moe", "minimax_m2", "hy_v3"])
def test_a_state_dict_loads_like_the_published_form(tmp_path, family):
    reference = reference_model(write_checkpoint(tmp_path, family))
    assert any(".experts.0." in name for name in load_file(tmp_path / "model.safetensors"))
    save_modules(tmp_path, reference)
    assert_matches(reference, load(tmp_path))


@pytest.mark.parametrize("transposed", [False, True], ids=["stacked", "transposed"])
@pytest.mark.parametrize("width", [48, 96], ids=["square gate and up", "square down"])
def test_a_square_matrix_does_not_hide_the_layout(tmp_path, width, transposed):
    reference = reference_model(
        write_checkpoint(tmp_path, "qwen3_moe", moe_intermediate_size=width)
    )
    save_modules(tmp_path, reference, transposed)
    assert_matches(reference, load(tmp_path))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("glm4_moe", {"n_group": 1, "topk_group": 1, "use_qk_norm": False}),
        ("glm4_moe", {"norm_topk_prob": False, "first_k_dense_replace": 0}),
        ("hy_v3", {"mlp_layer_types": ["sparse", "dense", "sparse"], "num_shared_experts": 2}),
        ("gpt_oss", {"swiglu_alpha": 0.9, "attention_bias": False}),
        ("qwen2_moe", {"norm_topk_prob": True, "qkv_bias": False, "mlp_only_layers": [0]}),
    ],
    ids=lambda each: each if isinstance(each, str) else next(iter(each)),
)
def test_variant_matches_transformers(tmp_path, family, config):
    reference = reference_model(write_checkpoint(tmp_path, family, **config))
    assert_matches(reference, load(tmp_path))


@pytest.mark.parametrize("family", ["glm4_moe", "hy_v3", "minimax_m2"])
def test_a_multi_token_head_is_passed_over_but_no_other_extra_layer(tmp_path, family):
    reference = reference_model(write_checkpoint(tmp_path, family, num_mtp_modules=3))
    edit_weights(tmp_path, add={"model.layers.3.eh_proj.weight": torch.ones(96, 192)})
    assert_matches(reference, load(tmp_path))
    edit_config(tmp_path, drop=["num_mtp_layers"], num_nextn_predict_layers=0, num_mtp_modules=0)
    with pytest.raises(StartupError, match=r"holds model\.layers\.3\.eh_proj"):
        load(tmp_path)


@pytest.mark.parametrize("backend", ["native", "PyTorch"])
@torch.inference_mode()
def test_a_float32_router_loses_nothing_in_a_16_bit_model(tmp_path, backend):
    theirs = reference_model(write_checkpoint(tmp_path, "glm4_moe")).model.layers[1].mlp.gate
    model = load(tmp_path, dtype=torch.bfloat16, ops=TorchOps() if backend == "PyTorch" else None)
    stream = torch.randn(50, 96, generator=torch.Generator().manual_seed(0)).bfloat16()
    x = NormedInput(model.ops, stream, None, torch.ones(96).bfloat16(), 1e-6)
    ours = model.layers[1].mlp.router(x, None)
    _, shares, ids = theirs(x.tensor())
    torch.testing.assert_close(
        torch.zeros(50, 9).scatter(1, ours.ids.long(), ours.weights),
        torch.zeros(50, 9).scatter(1, ids, shares),
    )


@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe", "minimax_m2", "qwen2_moe"])
def test_dummy_weights_give_finite_logits(tmp_path, family):
    (write_checkpoint(tmp_path, family) / "model.safetensors").unlink()
    model = load(tmp_path, dtype=torch.float16, load_format="dummy")
    [result] = paged_logits([model], random_texts([10]))
    assert result.isfinite().all() and result.std() > 0.01


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("glm"), "glm4_moe")


def test_small_experts_share_an_opening_of_their_file_but_only_so_many(glm, monkeypatch):
    safe_open, openings = weights.safe_open, []
    monkeypatch.setattr(weights, "safe_open", lambda *args: openings.append(1) or safe_open(*args))
    load(glm)
    assert len(openings) == 2  # one lists the names
    monkeypatch.setattr(weights, "NUMBERS_PER_OPENING", 30_000)
    assert_matches(reference_model(glm), load(glm))
    assert 10 < len(openings) < 20


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"n_group": 2}, "2 groups, which must be equal parts of 9"),
        ({"n_group": 9, "topk_group": 4}, "two or more each"),
        ({"topk_group": 4}, "from 4 of 3 groups"),
        ({"num_experts_per_tok": 7}, "pick 7 experts from 2 of 3 groups"),
        ({"num_experts_per_tok": 10}, "10 of only 9 experts"),
        ({"n_shared_experts": -1}, "n_shared_experts, not -1"),
        ({"n_shared_experts": 0}, r"holds model\.layers\.1\.mlp\.shared_experts"),
        ({"n_routed_experts": 6}, r"mlp\.gate\.weight has shape \[9, 96\]"),
        ({"routed_scaling_factor": "2"}, "routed_scaling_factor, not '2'"),
        ({"scoring_func": "softmax"}, "scoring_func sigmoid, not 'softmax'"),
    ],
)
def test_a_wrong_config_is_refused_with_its_cause(glm, changes, cause):
    with pytest.raises(StartupError, match=cause):
        load(glm, hf_overrides=changes)


def test_more_ranks_than_a_shared_expert_has_columns_are_refused(tmp_path):
    config = load(write_checkpoint(tmp_path, "qwen2_moe", shared_expert_intermediate_size=2)).config
    with pytest.raises(StartupError, match="2 columns in its shared expert"):
        check_layout(config, 3, 1, True)


def test_both_kinds_of_expert_share_one_all_reduce(glm, monkeypatch):
    sums = []
    monkeypatch.setattr(Group, "all_reduce", lambda _, partial: sums.append(partial) or partial)
    model = load(glm, Group(tp_size=2))
    model.layers[1].mlp(NormedInput(model.ops, torch.ones(2, 96), None, torch.ones(96), 1e-6), None)
    assert len(sums) == 1

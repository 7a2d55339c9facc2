"""Adapters are read as people save them, and what cannot be honoured is refused by name."""

import pickle
import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from gpu_worker.lora import peft_config, peft_weights
from gpu_worker.lora.peft_config import AdapterError
from gpu_worker.startup import stored_base
from tests.support.adapters import (
    ADAPTER_WEIGHTS,
    edit_adapter_config,
    edit_adapter_weights,
    train_adapter,
)
from tests.support.checkpoints import write_checkpoint
from tests.support.driving import load
from tests.support.gguf_files import convert

Q_PROJ = "base_model.model.model.layers.1.self_attn.q_proj"
A, B = f"{Q_PROJ}.lora_A.weight", f"{Q_PROJ}.lora_B.weight"
HEAD = "base_model.model.lm_head.base_layer.weight"
TOWER = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def trained(tiny_folder, tmp_path_factory):
    targets = ["q_proj", "down_proj", "lm_head"]
    return train_adapter(tiny_folder, tmp_path_factory.mktemp("adapter"), target_modules=targets)


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "adapter")


@pytest.fixture
def read(lora_runner):
    return lora_runner.lora.read


def renaming(old, new):
    return lambda tensors: {name.replace(old, new): t for name, t in tensors.items()}


def setting(**changes):
    return lambda tensors: {n: t for n, t in (tensors | changes).items() if t is not None}


def pair(module, b=1.0):
    return {
        f"{module}.lora_A.weight": torch.ones(4, 9),
        f"{module}.lora_B.weight": torch.full((9, 4), b),
    }


def save_as_pickle(folder, **more):
    torch.save(load_file(folder / ADAPTER_WEIGHTS) | more, folder / "adapter_model.bin")
    (folder / ADAPTER_WEIGHTS).unlink()


SAME_WEIGHTS = {
    "a state dict saved by hand": lambda tensors: {
        name.replace("A.weight", "A.default.weight"): t for name, t in tensors.items()
    },
    "no prefix": renaming("base_model.model.", ""),
    "a multimodal model": renaming("model.layers", "model.language_model.layers"),
    "an older multimodal model": renaming("base_model.model.", "base_model.model.language_model."),
    "a decoder's body": renaming("model.model.layers", "model.layers"),
    "torch.compile": renaming("base_model.", "_orig_mod.base_model."),
    "activation checkpoints": renaming(".self_attn", "._checkpoint_wrapped_module.self_attn"),
    "float64": lambda tensors: {name: t.double() for name, t in tensors.items()},
    "no copy of the head": setting(**{HEAD: None}),
    "a head that was loaded in 16 bits": lambda ts: ts | {HEAD: ts[HEAD].bfloat16().float()},
    "an untrained vision tower": setting(**pair(TOWER, 0.0)),
}


@pytest.mark.parametrize("how", SAME_WEIGHTS)
def test_the_same_weights_saved_otherwise_are_the_same_adapter(read, trained, folder, how):
    edit_adapter_weights(folder, SAME_WEIGHTS[how])
    own, original = read(folder), read(trained)
    assert own.digest == original.digest and torch.equal(own.image, original.image)


def test_a_pickle_of_tensors_is_read_too(read, trained, folder):
    save_as_pickle(folder)
    assert read(folder).digest == read(trained).digest


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_narrower_floats_are_widened(read, folder, dtype):
    edit_adapter_weights(folder, lambda ts: {n: t.to(dtype) for n, t in ts.items() if n != HEAD})
    narrow = read(folder)
    edit_adapter_weights(folder, lambda tensors: {n: t.float() for n, t in tensors.items()})
    assert narrow.digest == read(folder).digest


def test_the_digest_follows_what_changes_the_output_and_nothing_else(read, trained, folder):
    original = read(trained)
    edit_adapter_config(folder, lora_dropout=0.1, base_model_name_or_path="a/b", future=None)
    edit_adapter_config(folder, bias="lora_only", task_type="CAUSAL_LM", init_lora_weights="eva")
    edit_adapter_config(folder, unsloth_training_method="qlora", peft_version=None)
    assert read(folder).digest == original.digest
    digests = {original.digest}
    for change in ({"lora_alpha": 9}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 1}}):
        edit_adapter_config(folder, **change)
        digests.add(read(folder).digest)
    edit_adapter_weights(folder, lambda tensors: tensors | {B: tensors[B].nextafter(torch.ones(1))})
    assert len(digests | {read(folder).digest}) == 5
    assert (original.rank, pickle.loads(pickle.dumps(original)).nbytes) == (4, len(original.image))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"peft_type": "ADALORA"}, "peft_type is 'ADALORA'"),
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"trainable_token_indices": [0]}, "new tokens"),
        ({"alora_invocation_tokens": [5, 6]}, "aLoRA"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*weight_conversion"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"init_lora_weights": "loftq"}, "loftq"),
        ({"use_something_new": True}, "use_something_new"),
        ({"r": 17}, "rank 17 in lm_head, and --max-lora-rank is 16"),
        ({"rank_pattern": {"q_proj": 2}}, r"q_proj are \[4, 96\].*a rank of 2"),
        ({"r": "4"}, "r in adapter_config.json must be a whole number"),
        ({"r": 0}, "above 0"),
        ({"lora_alpha": float("nan")}, "lora_alpha .* finite"),
        ({"alpha_pattern": ["q_proj"]}, "alpha_pattern"),
        ({"alpha_pattern": {"(": 2}}, "cannot be matched"),
        ({"target_modules": ["q_proj", "lm_head"]}, "down_proj, which .* does not target"),
        ({"exclude_modules": ["lm_head"]}, "lm_head, which .* does not target"),
    ],
    ids=str,
)
def test_settings_that_cannot_be_honoured_are_refused(read, folder, changes, named):
    edit_adapter_config(folder, **changes)
    with pytest.raises(AdapterError, match=named):
        read(folder)


BAD_WEIGHTS = {
    "NaN": lambda tensors: tensors | {A: tensors[A].index_fill(1, torch.tensor([5]), torch.nan)},
    "infinity": lambda tensors: tensors | {B: tensors[B] * -torch.inf},
    "not floats": lambda tensors: tensors | {A: tensors[A].int()},
    "only lora_A": setting(**{B: None}),
    "twice": setting(**{f"{Q_PROJ}.lora_B.default.weight": torch.ones(96, 4)}),
    r"\[4, 64\].*another model": setting(**{A: torch.ones(4, 64)}),
    "layers.3.*not a linear layer": renaming("layers.2", "layers.3"),
    "targets model.layers.2.*no weights": lambda ts: {
        n: t for n, t in ts.items() if ".2." not in n
    },
    "q_proj.base_layer.bias, which is a bias": setting(
        **{f"{Q_PROJ}.base_layer.bias": torch.ones(96)}
    ),
    "lora_magnitude_vector": setting(**{f"{Q_PROJ}.lora_magnitude_vector": torch.ones(96)}),
    "model.norm.weight": setting(**{"base_model.model.model.norm.weight": torch.ones(96)}),
    "New tokens": setting(**{HEAD: torch.ones(133, 96)}),
    "lm_head.base_layer.weight differs": lambda tensors: tensors | {HEAD: tensors[HEAD] * 1.001},
    "experts is not supported": setting(**pair("model.layers.0.mlp.experts.3.up_proj")),
    "latent attention absorbs": setting(**pair("model.layers.0.self_attn.kv_b_proj")),
    "text side": setting(**pair(TOWER)),
    "no LoRA weights": lambda tensors: {HEAD: tensors[HEAD]},
}


@pytest.mark.parametrize("named", BAD_WEIGHTS)
def test_a_tensor_that_is_wrong_or_has_no_place_is_refused(read, folder, named):
    edit_adapter_weights(folder, BAD_WEIGHTS[named])
    with pytest.raises(AdapterError, match=named):
        read(folder)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("adapter_config.json", None, "has no adapter_config.json"),
        ("adapter_config.json", b"{", "not valid JSON"),
        ("adapter_config.json", b"[]", "JSON object"),
        (ADAPTER_WEIGHTS, None, "has no adapter_model.safetensors"),
        (ADAPTER_WEIGHTS, b"version https://git-lfs", "damaged"),
    ],
)
def test_missing_and_damaged_files_are_named(read, folder, name, content, named):
    (folder / name).write_bytes(content) if content else (folder / name).unlink()
    with pytest.raises(AdapterError, match=named):
        read(folder)


def test_a_pickle_may_hold_only_tensors(read, folder):
    save_as_pickle(folder, more=folder)
    with pytest.raises(AdapterError, match="more than tensors"):
        read(folder)


def test_limits_on_a_files_size_and_a_patterns_time(read, folder, monkeypatch):
    monkeypatch.setattr(peft_config, "MATCH_SECONDS", 1e-9)
    edit_adapter_config(folder, target_modules=r"(.|.|..)*(?<!j)(?<!d)")
    with pytest.raises(AdapterError, match="cannot be matched"):
        read(folder)
    monkeypatch.setattr(peft_weights, "MAX_WEIGHT_BYTES", 100)
    with pytest.raises(AdapterError, match="the limit is 100"):
        read(folder)


def test_a_file_that_the_workers_memory_cannot_hold_is_refused(read, folder, monkeypatch):
    needed = 2 * (folder / ADAPTER_WEIGHTS).stat().st_size
    monkeypatch.setattr(peft_config, "available_memory", lambda **_: needed)
    read(folder)
    monkeypatch.setattr(peft_config, "available_memory", lambda **_: needed - 1)
    with pytest.raises(AdapterError, match=f"{needed - 1:,} bytes of memory left"):
        read(folder)


def test_a_start_that_changed_the_base_is_refused_as_peft_saves_it(read, tiny_folder, tmp_path):
    for name, settings in {
        "pissa": {"init_lora_weights": "pissa"},
        "DoRA": {"use_dora": True},
    }.items():
        with pytest.raises(AdapterError, match=name):
            read(train_adapter(tiny_folder, tmp_path / name, steps=1, **settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "named"), [("qwen3_moe", "experts"), ("deepseek_v3", "experts|kv_b_proj")]
)
def test_all_linear_on_a_model_with_experts_is_refused(tmp_path, family, named):
    base = write_checkpoint(tmp_path / "base", family)
    with closing(load(base, enable_lora=True)) as runner, pytest.raises(AdapterError, match=named):
        runner.lora.read(train_adapter(base, tmp_path / "adapter", steps=1))


@pytest.mark.parametrize("type", ["F16", "Q4_0"])
def test_a_saved_head_is_compared_with_that_of_a_gguf_file(
    read, tiny_folder, trained, folder, tmp_path, monkeypatch, type
):
    monkeypatch.setattr(stored_base, "ROWS_AT_ONCE", 50)
    head = load_file(trained / ADAPTER_WEIGHTS)[HEAD]
    base = convert(tiny_folder, tmp_path / "a.gguf", lambda n: "F16" if "blk." in n else type)
    with closing(load(base, enable_lora=True)) as runner:
        assert runner.lora.read(folder).digest == read(trained).digest
        edit_adapter_weights(folder, setting(**{HEAD: torch.cat([head[:-1], head[:1]])}))
        with pytest.raises(AdapterError, match="differs"):
            runner.lora.read(folder)
        whole = {HEAD: None, HEAD.replace(".base_layer", ""): head * 1.01}
        edit_adapter_weights(folder, setting(**whole))
        with pytest.raises(AdapterError, match="differs" if type == "F16" else "no floats"):
            runner.lora.read(folder)


@pytest.mark.slow
def test_gemma_4_as_older_libraries_trained_it(tmp_path):
    base, targets = write_checkpoint(tmp_path / "base", "gemma4_text"), ["k_proj", "embed_tokens"]
    folder = train_adapter(base, tmp_path / "adapter", steps=1, target_modules=targets)
    with closing(load(base, enable_lora=True)) as runner:
        digest = runner.lora.read(folder).digest
        # They gave keys to the layers that share another's, and so pairs too.
        edit_adapter_weights(folder, setting(**pair("model.layers.4.self_attn.k_proj")))
        assert runner.lora.read(folder).digest == digest
        edit_adapter_config(folder, peft_version=None)
        with pytest.raises(AdapterError, match=r"embed_tokens.*before 0\.18"):
            runner.lora.read(folder)

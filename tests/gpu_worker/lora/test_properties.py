"""Adapters with drawn configs, against peft's own rules, and with damaged files."""

import io
import json
import math

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from gpu_worker.lora.peft_config import AdapterError, read_config
from gpu_worker.lora.peft_weights import Base, Stored, TableRows, read_pairs
from tests.support.damage import cases, json_files, refused_only_with, spliced

PARTS = ("self_attn.q_proj", "self_attn.qk_proj", "mlp.up_proj", "mlp.gate_up_proj")
MODULES = [f"model.layers.{layer}.{part}" for layer in (0, 1, 10) for part in PARTS]
BASE = Base(
    modules=dict.fromkeys([*MODULES, "lm_head", "model.embed_tokens"], (3, 5)),
    dtype=torch.float16,
    max_rank=4,
    stored=Stored(lambda _: iter([TableRows(0, torch.ones(3, 5), False)]), (), False),
)
CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj", "lm_head"]}
CONFIG |= {"rank_pattern": {"up_proj": 3}, "alpha_pattern": {"q_proj": 1.5}, "use_rslora": True}
CONFIG |= {"layers_to_transform": [0], "layers_pattern": "layers", "exclude_modules": ".*up.*"}
TENSORS = {
    f"base_model.model.{module}.lora_{factor}.weight": torch.ones(shape)
    for module in (MODULES[0], "lm_head")
    for factor, shape in (("A", (2, 5)), ("B", (3, 2)))
} | {"base_model.model.lm_head.base_layer.weight": torch.ones(3, 5)}

ENDS = st.sampled_from(["q_proj", "up_proj", "proj", "mlp.up_proj", "1.mlp.up_proj", *MODULES[4:7]])
PATTERNS = st.sampled_from([r".*\.(q|up)_proj", r".*\.1\..*", "q_proj", r"^model.*1\d.*", "mlp..*"])
NAMES = st.lists(ENDS, min_size=1, max_size=3)


@st.composite
def peft_configs(draw):
    targets, layers = draw(NAMES | PATTERNS), {}
    if isinstance(targets, list) and draw(st.booleans()):
        layers["layers_to_transform"] = draw(st.sampled_from([1, [0], [1, 10]]))
        layers["layers_pattern"] = draw(st.sampled_from([None, "layers", ["h", "layers"]]))
    return LoraConfig(
        r=draw(st.integers(1, 64)),
        lora_alpha=draw(st.integers(1, 64)),
        use_rslora=draw(st.booleans()),
        target_modules=targets,
        exclude_modules=draw(st.none() | NAMES | PATTERNS),
        rank_pattern=draw(st.dictionaries(ENDS | PATTERNS, st.integers(1, 64), max_size=3)),
        alpha_pattern=draw(st.dictionaries(ENDS | PATTERNS, st.integers(1, 64), max_size=3)),
        **layers,
    )


@cases(0.5)
@given(peft_configs())
def test_targets_ranks_and_scales_are_pefts(tmp_path, saved):
    saved.save_pretrained(tmp_path)
    ours, theirs = read_config(tmp_path), LoraConfig.from_pretrained(tmp_path)
    for module in MODULES:
        rank, alpha = (
            values.get(get_pattern_key(values, module), default)
            for values, default in (
                (theirs.rank_pattern, theirs.r),
                (theirs.alpha_pattern, theirs.lora_alpha),
            )
        )
        assert ours.targets(module) == bool(check_target_module_exists(theirs, module)), module
        assert ours.rank_of(module) == rank
        assert ours.scale_of(module) == alpha / (math.sqrt(rank) if theirs.use_rslora else rank)


def pickled(tensors):
    torch.save(tensors, file := io.BytesIO())
    return file.getvalue()


WEIGHTS = {"adapter_model.safetensors": safetensors.torch.save, "adapter_model.bin": pickled}


@pytest.fixture
def read(tmp_path):
    def read(config=None, name="adapter_model.safetensors", weights=None):
        for each in WEIGHTS:
            (tmp_path / each).unlink(missing_ok=True)
        sound = json.dumps(CONFIG | {"target_modules": [MODULES[0], "lm_head"]}).encode()
        (tmp_path / "adapter_config.json").write_bytes(sound if config is None else config)
        (tmp_path / name).write_bytes(WEIGHTS[name](TENSORS) if weights is None else weights)
        pairs = read_pairs(tmp_path, BASE)
        for module, (a, b) in pairs.items():
            assert (b @ a).shape == BASE.modules[module] and (b @ a).isfinite().all()
        return pairs

    assert read().keys() == {MODULES[0], "lm_head"}
    return read


@cases(1)
@given(
    json_files(
        CONFIG | {"target_modules": [MODULES[0], "lm_head"]},
        CONFIG,
        words=["target_parameters", "init_lora_weights", "use_dora"],
    )
)
def test_a_damaged_config_is_read_or_refused(read, config):
    with refused_only_with(AdapterError):
        read(config)


@pytest.mark.filterwarnings("ignore::UserWarning")
@cases(0.5)
@given(
    st.one_of(st.tuples(st.just(name), spliced(save(TENSORS))) for name, save in WEIGHTS.items())
)
def test_damaged_bytes_of_weights_are_read_or_refused(read, file):
    with refused_only_with(AdapterError):
        read(None, *file)


ODD_TYPES = torch.bool, torch.int8, torch.uint16, torch.float8_e4m3fn, torch.complex64
ODD_TENSORS = st.builds(
    lambda shape, value, dtype: torch.full(shape, value).to(dtype),
    st.sampled_from([(2, 5), (3, 2), (3, 5), (), (0,), (0, 5), (2, 5, 1)]),
    st.sampled_from([0.0, 1.0, 1e30, math.nan]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64, *ODD_TYPES]),
)
ODD_NAMES = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "base_model.model.", "module.base_model.model."]),
    st.sampled_from([*MODULES[:2], "lm_head", "model.embed_tokens", "model.visual.fc", ""]),
    st.sampled_from([".lora_A.weight", ".lora_B.default.weight", ".lora_embedding_A", ".weight"]),
)


@pytest.mark.filterwarnings("ignore::UserWarning")
@cases(0.5)
@given(
    st.dictionaries(
        st.sampled_from(list(TENSORS)) | ODD_NAMES, st.none() | ODD_TENSORS, max_size=3
    ),
    st.sampled_from(list(WEIGHTS)),
)
def test_tensors_of_any_name_shape_and_type_are_read_or_refused(read, changes, name):
    tensors = {key: each for key, each in (TENSORS | changes).items() if each is not None}
    weights = WEIGHTS[name](tensors)
    with refused_only_with(AdapterError):
        read(None, name, weights)

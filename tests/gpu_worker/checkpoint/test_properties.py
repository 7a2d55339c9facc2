"""A model's JSON files, drawn or damaged: they are read rightly, or refused with a sentence."""

import json
import shutil
from dataclasses import fields, is_dataclass

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import save

from gpu_worker.checkpoint.checkpoint import open_checkpoint
from gpu_worker.checkpoint.weights import StoredWeights
from gpu_worker.distributed.group import Group
from gpu_worker.quantization.formats import format_of
from gpu_worker.speculation.pairing import open_head
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings
from tests.support.checkpoints import SIZES
from tests.support.damage import cases, json_files, refused_only_with, spliced
from tests.support.published import (
    deepseek,
    eagle3,
    gemma,
    glm4_moe,
    gpt_oss,
    hy_v3,
    minimax_m2,
    mistral3,
    phi,
    quantized,
    qwen_hybrid,
    qwen_vl,
)

LLAMA = SIZES | {"model_type": "llama", "dtype": "bfloat16"}
BERT = SIZES | {"model_type": "bert", "architectures": ["BertModel"], "hidden_act": "gelu"}
RERANKER = BERT | {"model_type": "xlm-roberta", "id2label": {"0": "a"}, "pad_token_id": 1}
RERANKER["architectures"] = ["XLMRobertaForSequenceClassification"]
MAKERS = deepseek, gemma, glm4_moe, gpt_oss, hy_v3, minimax_m2, mistral3, phi, qwen_hybrid, qwen_vl
CONFIGS = [LLAMA, BERT, RERANKER, *(each for maker in MAKERS for each in maker.CONFIGS.values())]
QUANTIZATIONS = [
    each for name, each in vars(quantized).items() if name.isupper() and name[0] != "_"
]
QUANTIZATIONS += [{"quant_method": "auto-round", "bits": 4, "extra_config": {".*up": {"bits": 8}}}]
MODULES = [
    f"model.layers.{n}.{name}" for n in (1, 11) for name in ("mlp.up_proj", "self_attn.q_proj")
]

_ST = "sentence_transformers.models"
WHOLE = "config_sentence_transformers.json"
SAVED = {
    "modules.json": [
        {"path": "", "type": f"{_ST}.Transformer"},
        {"path": "1_Pooling", "type": f"{_ST}.Pooling"},
        {"path": "2_Dense", "type": f"{_ST}.Dense"},
        {"path": "3_Normalize", "type": f"{_ST}.Normalize"},
    ],
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True, "include_prompt": True},
    "2_Dense/config.json": {"in_features": SIZES["hidden_size"], "out_features": 8, "bias": True},
    "sentence_bert_config.json": {"max_seq_length": 64, "do_lower_case": False},
    WHOLE: {
        "prompts": {"query": "query: "},
        "default_prompt_name": "query",
        "truncate_dim": 4,
    },
    "tokenizer_config.json": {"model_max_length": 64},
}
SAVED_WORDS = [
    "pooling_mode",
    "cls",
    "max",
    "activation_function",
    "torch.nn.Identity",
    "use_residual",
    "model_type",
    "CrossEncoder",
    "activation_fn",
    "transformer_task",
    "processing_kwargs",
    "processor_kwargs",
    "chat_template",
    "message",
    "modality_config",
    "method_output_name",
    "module_input_name",
    "model_max_length",
]
DUMMY = WorkerSettings(load_format="dummy")


@pytest.fixture
def write(tmp_path):
    def write(files, folder=tmp_path / "model"):
        shutil.rmtree(folder, ignore_errors=True)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            (folder / name).write_bytes(data)
        return str(folder)

    return write


def assert_typed(value):
    """What is declared a whole number or a text is one that PyTorch and protobuf can hold."""
    for field in fields(value) if is_dataclass(value) else ():
        each = getattr(value, field.name)
        if field.type is int:
            assert isinstance(each, int) and abs(each) < 2**63, field.name
        elif field.type is str:
            each.encode()
        for inner in each[:1] if isinstance(each, tuple) else [each]:
            assert_typed(inner)


@cases(1)
@given(json_files(*CONFIGS))
def test_a_damaged_config_is_read_or_refused(write, config):
    with refused_only_with(StartupError):
        checkpoint = open_checkpoint(write({"config.json": config}), DUMMY)
        assert_typed(checkpoint.config)
        assert_typed(checkpoint.pooling)


@cases(0.5)
@given(json_files(*eagle3.CONFIGS.values()))
def test_a_damaged_config_of_a_draft_head_is_read_or_refused(write, tmp_path, config):
    sound = next(iter(eagle3.CONFIGS.values()))["transformer_layer_config"]
    target = open_checkpoint(write({"config.json": sound | {"num_hidden_layers": 32}}), DUMMY)
    head = write({"config.json": config}, tmp_path / "head")
    settings = WorkerSettings(load_format="dummy", spec_method="eagle3", spec_model=head)
    with refused_only_with(StartupError):
        assert_typed(open_head("target", target, settings, Group.single()).config)


@cases(0.3)
@given(json_files(gpt_oss.GENERATION | {"top_k": 20, "top_p": 0.9}, words=["max_new_tokens"]))
def test_a_damaged_generation_config_gives_only_valid_defaults(write, generation):
    folder = write({"config.json": LLAMA, "generation_config.json": generation})
    with refused_only_with(StartupError):
        checkpoint = open_checkpoint(folder, DUMMY)
        assert all(0 <= each < SIZES["vocab_size"] for each in checkpoint.eos_ids)
        assert all(-2 <= each < 2**63 for each in checkpoint.sampling_defaults.values())


@cases(0.3)
@given(json_files({"weight_map": {"a": "one.safetensors", "b": "one.safetensors"}}))
@example(json.dumps({"weight_map": {"a": "x" * 300}}).encode())
def test_a_damaged_index_names_only_files_of_its_folder(write, index):
    files = {"config.json": LLAMA, "model.safetensors.index.json": index, "one.safetensors": b""}
    with refused_only_with(StartupError):
        checkpoint = open_checkpoint(write(files), WorkerSettings())
        assert checkpoint.weight_files == (checkpoint.folder / "one.safetensors",)


@cases(1)
@given(
    json_files(*QUANTIZATIONS, words=["lm_head", "desc_act", "block", "block_structure"]),
    st.sampled_from([None, None, "hf_quant_config.json", "quantize_config.json"]),
)
def test_a_damaged_quantization_config_is_read_or_refused(write, said, side_file):
    config = json.dumps(LLAMA).encode()
    inside = config[:-1] + b', "quantization_config": ' + said + b"}"
    files = {"config.json": config, side_file: said} if side_file else {"config.json": inside}
    with refused_only_with(StartupError):
        checkpoint = open_checkpoint(write(files), DUMMY)
        if format := format_of(checkpoint):
            assert {*map(format.form, MODULES)} <= {None, *format.forms}
            for scheme in checkpoint.quantization.schemes:
                assert_typed(scheme)


@cases(0.3)
@given(
    tool=st.sampled_from(["gptq", "compressed-tensors"]),
    bits=st.sampled_from([4, 8]),
    group=st.sampled_from([-1, 16, 32, 96, 128]),
    symmetric=st.booleans(),
    skipped=st.lists(st.sampled_from(MODULES), unique=True),
)
def test_each_module_gets_the_form_that_was_written(write, tool, bits, group, symmetric, skipped):
    said = {"bits": bits, "group_size": group, "sym": symmetric, "modules_to_not_convert": skipped}
    if tool == "compressed-tensors":
        weights = {"num_bits": bits, "group_size": group, "symmetric": symmetric}
        said = {
            "config_groups": {"": {"targets": ["Linear"], "weights": weights}},
            "ignore": skipped,
        }
    config = LLAMA | {"quantization_config": said | {"quant_method": tool}}
    format = format_of(open_checkpoint(write({"config.json": config}), DUMMY))
    for module in MODULES:
        form, expected = format.form(module), (bits, group, not symmetric)
        found = form and (form.bits, form.group or -1, form.zeros)
        assert found == (None if module in skipped else expected)


@cases(1)
@given(
    st.one_of(
        st.tuples(st.just(name), json_files(content, words=SAVED_WORDS))
        for name, content in SAVED.items()
    )
)
def test_damaged_files_of_sentence_transformers_are_read_or_refused(write, damaged):
    with refused_only_with(StartupError):
        checkpoint = open_checkpoint(
            write({"config.json": BERT, **SAVED, **dict([damaged])}), DUMMY
        )
        assert_typed(checkpoint.config)
        assert_typed(checkpoint.pooling)
        assert checkpoint.pooling.spec.dimensions > 0


_OLD_MODES = "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"


@cases(0.2)
@given(st.fixed_dictionaries({f"pooling_mode_{n}": st.booleans() for n in _OLD_MODES.split()}))
def test_old_pooling_switches_mean_what_they_do_to_sentence_transformers(write, switches):
    from sentence_transformers.sentence_transformer.modules import Pooling

    pooling = switches | {"word_embedding_dimension": SIZES["hidden_size"]}
    files = {"modules.json": SAVED["modules.json"][:2], "1_Pooling/config.json": pooling}
    folder = write({"config.json": BERT, **files})
    ours, theirs = open_checkpoint(folder, DUMMY).pooling, Pooling.load(f"{folder}/1_Pooling")
    modes = theirs.pooling_mode
    assert ours.modes == ((modes,) if isinstance(modes, str) else tuple(modes))
    assert ours.spec.dimensions == theirs.get_embedding_dimension()


WEIGHTS = save({f"{name}.weight": torch.ones(8, 8) for name in "abc"})
_LENGTH = int.from_bytes(WEIGHTS[:8], "little")
HEADERS = json_files(json.loads(WEIGHTS[8:][:_LENGTH]), words=["__metadata__", "F4", "BOOL"])


@cases(0.5)
@given(
    spliced(WEIGHTS)
    | HEADERS.map(lambda text: len(text).to_bytes(8, "little") + text + WEIGHTS[8 + _LENGTH :])
)
def test_a_damaged_safetensors_file_is_read_or_refused(tmp_path, content):
    (file := tmp_path / "model.safetensors").write_bytes(content)
    with refused_only_with(StartupError):
        weights = StoredWeights([file], torch.device("cpu"), torch.float32)
        assert weights.read("b.weight", (8, 8), range(8)).shape == (8, 8)


@pytest.mark.parametrize(
    ("changes", "sentence"),
    [
        ({"config.json": b"[" * 5000}, "config.json cannot be read as JSON"),
        ({"modules.json": b"[" * 5000}, "modules.json cannot be read as JSON"),
        ({"config.json": LLAMA | {"num_hidden_layers": 2**30}}, "the limit is 4,096"),
        ({"config.json": LLAMA | {"head_dim": 2**30}}, "the limit is 65,536"),
        ({"config.json": LLAMA | {"vocab_size": 2**31}}, "vocab_size is 2147483648, and the limit"),
        ({"config.json": LLAMA | {"rms_norm_eps": 10**400}}, "config.json of .* is malformed"),
        ({"config.json": BERT | {"architectures": {"a": 1}}}, "config.json of .* is malformed"),
        ({"2_Dense/config.json": {"in_features": 96, "out_features": 0}}, "out_features must be"),
        ({WHOLE: {"truncate_dim": -1}}, "truncate_dim must be"),
        ({WHOLE: {"prompts": {"a": 5}, "default_prompt_name": "a"}}, "prompts.a"),
    ],
)
def test_an_absurd_value_is_named(write, changes, sentence):
    with refused_only_with(), pytest.raises(StartupError, match=sentence):
        open_checkpoint(write({"config.json": BERT} | SAVED | changes), DUMMY)


def test_more_dense_layers_than_layers_leave_none_with_experts(write):
    folder = write({"config.json": deepseek.V3 | {"first_k_dense_replace": 2**31 - 1}})
    with refused_only_with():
        assert not open_checkpoint(folder, DUMMY).config.experts.layers

"""What a model's files and the flags say about its task and pooling."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from gpu_worker.checkpoint.tokenizer_cache import cached_bundle
from gpu_worker.startup.report import describe_task
from octavo_core.errors import StartupError
from octavo_core.protocol.pooling import PoolingSpec, Task
from octavo_core.settings.worker import WorkerSettings
from octavo_core.text.tokenizer import Tokenizer
from tests.support.checkpoints import edit_config, write_checkpoint
from tests.support.opening import opened
from tests.support.pooling_checkpoints import (
    PAIR_TEMPLATE,
    random_texts,
    reference_embedder,
    reference_reranker,
    write_bare,
    write_embedder,
    write_reranker,
)
from tests.support.replicas import start

POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"
TRANSFORMER, WHOLE = "sentence_bert_config.json", "config_sentence_transformers.json"
WRITERS = {
    "encoder": lambda at: write_embedder(at, dense=[{"out_features": 8}]),
    "decoder": lambda at: write_embedder(at, "qwen3", tie_word_embeddings=True),
    "reranker": write_reranker,
    "bare encoder": write_bare,
    "bare decoder": lambda at: write_bare(at, "llama"),
    "bare reranker": lambda at: write_bare(
        at, "bert", AutoModelForSequenceClassification, num_labels=1
    ),
    "language model": lambda at: write_bare(at, "llama", AutoModelForCausalLM),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {name: write(tmp_path_factory.mktemp("model")) for name, write in WRITERS.items()}


@pytest.fixture
def copy(originals, tmp_path):
    return lambda name: shutil.copytree(originals[name], tmp_path / name)


def edit_modules(folder, edit):
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps(edit(modules)))


@pytest.mark.parametrize(
    ("model", "flags", "said"),
    [
        ("encoder", {}, "embeds texts in 8 dimensions, by mean pooling, normalised"),
        ("decoder", {}, "96 dimensions, by lasttoken pooling, normalised"),
        ("decoder", {"runner": "generate"}, "generates"),
        ("reranker", {}, "scores pairs of texts, with a sigmoid"),
        ("reranker", {"pooler_config": {"use_activation": False}}, "without a sigmoid"),
        ("reranker", {"convert": "embed"}, "embeds"),
        ("bare encoder", {}, "by mean pooling, not normalised"),
        ("bare decoder", {}, "by lasttoken pooling, normalised"),
        ("bare reranker", {}, "with a sigmoid"),
        ("language model", {}, "generates"),
        ("language model", {"runner": "pooling"}, "by lasttoken pooling, normalised"),
        (
            "bare encoder",
            {"pooler_config": {"pooling_type": "CLS", "normalize": True, "dimensions": 5}},
            "5 dimensions, by cls pooling, normalised",
        ),
    ],
)
def test_the_task_follows_from_the_files_and_then_the_flags(originals, model, flags, said):
    assert said in describe_task(str(originals[model]), WorkerSettings(**flags))


def test_a_model_of_another_family_generates_whatever_lies_beside_it(originals, tmp_path):
    folder = write_checkpoint(tmp_path, "gpt2")
    shutil.copytree(originals["decoder"] / "1_Pooling", folder / "1_Pooling")
    shutil.copy(originals["decoder"] / "modules.json", folder)
    assert opened(folder).pooling is None


def test_a_whole_language_model_generates_whatever_lies_beside_it(originals, copy):
    folder = copy("language model")
    before = opened(folder).fingerprint
    shutil.copytree(originals["decoder"] / "1_Pooling", folder / "1_Pooling")
    shutil.copy(originals["decoder"] / "modules.json", folder)
    edit_config(folder, name=POOLING, pooling_mode="mean")
    assert opened(folder, runner="pooling").pooling.spec.reads_all_tokens

    edit_config(folder, name=POOLING, include_prompt=False)  # which would be refused
    assert (opened(folder).pooling, opened(folder).fingerprint) == (None, before)


def test_the_older_form_of_the_files_is_read_as_the_library_reads_it(copy):
    folder = copy("bare encoder")
    kinds = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, (path, kind) in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules), encoding="utf-8")
    (folder / "1_Pooling").mkdir()
    modes = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    edit_config(folder, name=POOLING, word_embedding_dimension=96, **modes)
    edit_config(folder, name=TRANSFORMER, max_seq_length=40, do_lower_case=True)
    edit_config(folder, name=WHOLE, prompts={"a": "query: ", "b": "x"}, default_prompt_name="a")

    checkpoint, reference = opened(folder), reference_embedder(folder)
    assert checkpoint.pooling.modes == reference[1].pooling_mode == ("cls", "mean")
    assert checkpoint.config.max_context == reference.max_seq_length == 40
    assert checkpoint.pooling.spec == PoolingSpec(
        task=Task.EMBED,
        dimensions=192,
        whole_prompts=True,
        normalize=True,
        lowercase=True,
        prompt="query: ",
    )
    assert opened(folder, max_model_len=200).config.max_context == 256


@pytest.mark.parametrize("stated", [30, 1e30])
def test_the_tokenizer_may_give_the_length(copy, stated):
    edit_config(
        folder := copy("bare encoder"), name="tokenizer_config.json", model_max_length=stated
    )
    assert opened(folder).config.max_context == reference_embedder(folder).max_seq_length


@pytest.mark.parametrize(
    ("model", "name", "changes"),
    [
        ("reranker", WHOLE, {"activation_fn": "torch.nn.modules.linear.Identity"}),
        (
            "bare reranker",
            "config.json",
            {"sbert_ce_default_activation_function": "torch.nn.Identity"},
        ),
        (
            "bare reranker",
            "config.json",
            {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}},
        ),
    ],
)
def test_a_rerankers_activation_is_found_wherever_it_was_saved(copy, model, name, changes):
    edit_config(folder := copy(model), name=name, **changes)
    assert isinstance(reference_reranker(folder).activation_fn, torch.nn.Identity)
    assert not opened(folder).pooling.spec.sigmoid


def test_a_reranker_uses_only_a_template_that_shows_a_pair(copy):
    folder = copy("bare reranker")
    for template, used in ((PAIR_TEMPLATE, True), ("{{ messages[0].content }}", False)):
        (folder / "chat_template.jinja").write_text(template)
        assert opened(folder).pooling.spec.pair_template is used
    assert opened(folder, chat_template=PAIR_TEMPLATE).pooling.spec.pair_template


def test_padding_and_truncation_stored_in_the_tokenizer_are_dropped(copy):
    folder, [text] = copy("encoder"), random_texts(9)
    padding = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 1, "pad_type_id": 0, "pad_token": "<pad>"}
    truncation = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    edit_config(folder, name="tokenizer.json", padding=padding, truncation=truncation)
    expected = reference_embedder(folder).preprocess([text])["input_ids"][0].tolist()
    assert Tokenizer(cached_bundle(folder)).encode(text) == expected
    assert len(expected) == 11


def test_whatever_changes_a_vector_changes_the_fingerprint(originals, copy):
    folder = copy("encoder")
    seen = [opened(folder).fingerprint]
    assert opened(originals["encoder"], max_model_len=9).fingerprint == seen[0]
    for name, changes in (
        (POOLING, {"pooling_mode": "max"}),
        (DENSE, {"activation_function": "torch.nn.GELU"}),
        (TRANSFORMER, {"do_lower_case": True}),
        (WHOLE, {"prompts": {"a": "b"}, "default_prompt_name": "a"}),
    ):
        edit_config(folder, name=name, **changes)
        seen.append(opened(folder).fingerprint)
    save_file({"linear.weight": torch.ones(8, 96)}, folder / "2_Dense/model.safetensors")
    seen += [
        opened(folder).fingerprint,
        opened(folder, pooler_config={"dimensions": 4}).fingerprint,
    ]
    assert len(set(seen)) == 7


@pytest.mark.parametrize(
    ("model", "name", "changes", "cause"),
    [
        ("encoder", POOLING, {"include_prompt": False}, "include_prompt is false"),
        ("encoder", POOLING, {"pooling_mode": "median"}, "the pooling mode 'median'"),
        ("encoder", DENSE, {"activation_function": "own.Tanh"}, "with own.Tanh"),
        ("encoder", DENSE, {"in_features": 5}, "96 numbers to a Dense module of 5"),
        ("encoder", DENSE, {"module_input_name": "token_embeddings"}, "on token_embeddings"),
        ("encoder", WHOLE, {"model_type": "SparseEncoder"}, "is a SparseEncoder"),
        ("encoder", WHOLE, {"model_type": "CrossEncoder"}, "8 scores for a pair"),
        ("encoder", WHOLE, {"default_prompt_name": "absent"}, "'absent'"),
        ("encoder", TRANSFORMER, {"transformer_task": "fill-mask"}, "for fill-mask"),
        ("encoder", TRANSFORMER, {"query_length": 32}, "sets query_length"),
        ("encoder", TRANSFORMER, {"tokenizer_args": {"add_eos_token": True}}, "sets add_eos_token"),
        (
            "encoder",
            TRANSFORMER,
            {"modality_config": {"text": {"method_output_name": ["hidden_states", -2]}}},
            "sets the output",
        ),
        (
            "decoder",
            TRANSFORMER,
            {
                "modality_config": {"message": {"method_output_name": "last_hidden_state"}},
                "processing_kwargs": {"chat_template": {"chat_template": "config.json"}},
            },
            "not in additional_chat_templates",
        ),
        ("encoder", TRANSFORMER, {"max_seq_length": "long"}, "malformed"),
        ("encoder", "config.json", {"model_type": "mpnet"}, "is a mpnet model"),
        (
            "encoder",
            "config.json",
            {"model_type": "mpnet", "architectures": ["MPNetForMaskedLM"]},
            "is a mpnet model. Only bert",
        ),
        ("decoder", "config.json", {"architectures": ["Qwen3ForMaskedLM"]}, "does not generate"),
        (
            "decoder",
            "config.json",
            {"auto_map": {"AutoModelForSequenceClassification": "own.Reranker"}},
            "its own code",
        ),
        ("decoder", "config.json", {"is_causal": False}, "is_causal is false"),
        ("decoder", "config.json", {"auto_map": {"AutoModel": "own.Model"}}, "its own code"),
        ("decoder", POOLING, {"pooling_mode": "cls"}, "first token"),
        ("reranker", WHOLE, {"activation_fn": "torch.nn.Tanh"}, "through torch.nn.Tanh"),
        ("reranker", "config.json", {"id2label": {"0": "a", "1": "b"}}, "among 2 labels"),
        ("bare reranker", "config.json", {"classifier_from_token": ["yes"]}, "no next token"),
        ("bare encoder", "config.json", {"architectures": ["HF_ColBERT"]}, "is a HF_ColBERT"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(copy, model, name, changes, cause):
    edit_config(folder := copy(model), name=name, **changes)
    with pytest.raises(StartupError, match=cause):
        opened(folder)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda all: [all[0], all[1] | {"type": "pylate.models.Dense"}], "pylate.models.Dense"),
        (lambda all: [all[0], all[1] | {"path": "../1_Pooling"}], "outside its folder"),
        (lambda all: all[:1], "before nothing"),
        (lambda all: all[1:], "must be a Transformer"),
        (lambda all: [], "malformed"),
    ],
)
def test_a_list_of_modules_that_cannot_be_followed_is_refused(copy, edit, cause):
    edit_modules(folder := copy("encoder"), edit)
    with pytest.raises(StartupError, match=cause):
        opened(folder)


def test_a_dense_module_is_never_read_from_a_pickle(copy):
    folder = copy("encoder")
    (folder / "2_Dense/model.safetensors").rename(folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(StartupError, match="only safetensors"):
        opened(folder)
    assert opened(folder, load_format="dummy").pooling.spec.dimensions == 8


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("decoder", {"spec_method": "ngram"}, "drop --spec-method"),
        ("decoder", {"spec_model": "small"}, "drop --spec-model"),
        ("decoder", {"role": "prefill"}, "drop --role"),
        ("decoder", {"enable_lora": True}, "drop --enable-lora"),
        ("encoder", {"kv_offloading_size": 1.0}, "drop --kv-offloading-size"),
        ("encoder", {"runner": "generate"}, "does not generate text"),
        ("encoder", {"pooler_config": {"dimensions": 9}}, "has 8"),
        ("encoder", {"pooler_config": {"pooling_type": "ALL"}}, "must be CLS, LAST or MEAN"),
        ("encoder", {"pooler_config": {"enable_chunked_processing": True}}, "has no enable_chunk"),
        ("reranker", {"pooler_config": {"pooling_type": "MEAN"}}, "cannot change"),
        ("decoder", {"runner": "generate", "convert": "embed"}, "needs --runner pooling"),
    ],
)
def test_flags_that_cannot_apply_are_refused(originals, model, flags, cause):
    with pytest.raises(StartupError, match=cause):
        opened(originals[model], **flags)


def test_an_encoder_is_not_split_over_ranks(originals):
    with pytest.raises(StartupError, match="runs on one rank, not 2"):
        start(originals["encoder"], tensor=2)

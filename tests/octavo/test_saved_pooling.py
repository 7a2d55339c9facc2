"""From text to vector through `LLM`, with each setting that sentence-transformers can save."""

import numpy as np
import pytest
from transformers import AutoModel

from octavo import LLM
from tests.support.checkpoints import edit_config
from tests.support.pooling_checkpoints import (
    PAIR_TEMPLATE,
    random_texts,
    reference_embedder,
    reference_reranker,
    write_bare,
    write_embedder,
    write_reranker,
)

TRANSFORMER, WHOLE = "sentence_bert_config.json", "config_sentence_transformers.json"
TEXTS = [*random_texts(1, 40, 9), "  The CAT sat ", "caf\u00e9 </s> dog"]
PROMPT = {"prompts": {"own": "cat query : "}, "default_prompt_name": "own"}
OPENS_REPLY = "{% if add_generation_prompt %} the{% endif %}"


def assert_embeds_as_the_library(folder):
    with LLM(str(folder), device="cpu", kernel_check="off") as llm:
        vectors = [each.outputs.embedding for each in llm.embed(TEXTS, use_tqdm=False)]
    np.testing.assert_allclose(vectors, reference_embedder(folder).encode(TEXTS), atol=1e-4)


def assert_scores_as_the_library(folder, **flags):
    with LLM(str(folder), device="cpu", kernel_check="off", **flags) as llm:
        scores = [each.outputs.score for each in llm.score(TEXTS[2], TEXTS, use_tqdm=False)]
    expected = reference_reranker(folder).predict([(TEXTS[2], text) for text in TEXTS])
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_prompt_lower_case_a_dense_module_and_a_cut_all_apply(tmp_path, family):
    write_embedder(tmp_path, family, dense=[{"out_features": 20}])
    edit_config(tmp_path, name=WHOLE, **PROMPT, truncate_dim=12)
    edit_config(tmp_path, name=TRANSFORMER, do_lower_case=True)
    assert_embeds_as_the_library(tmp_path)


def test_an_embedder_that_was_saved_with_a_chat_template_uses_it(tmp_path):
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}" + OPENS_REPLY
    write_embedder(tmp_path, "llama", template=template)
    edit_config(tmp_path, name=WHOLE, **PROMPT)
    processing = {"chat_template": {"add_generation_prompt": True}}
    edit_config(tmp_path, name=TRANSFORMER, processing_kwargs=processing)
    assert_embeds_as_the_library(tmp_path)


def test_an_encoder_with_no_files_of_the_library_gets_its_defaults(tmp_path):
    assert_embeds_as_the_library(write_bare(tmp_path, "roberta", AutoModel))


def test_a_pair_has_one_token_type_if_the_tokenizer_gives_the_model_none(tmp_path):
    names = ["input_ids", "attention_mask"]
    edit_config(write_reranker(tmp_path), name="tokenizer_config.json", model_input_names=names)
    assert_scores_as_the_library(tmp_path)


def test_a_decoder_with_a_classifier_scores_by_it(tmp_path):
    assert_scores_as_the_library(write_reranker(tmp_path, "llama"))


def test_a_decoder_that_pads_with_its_last_token_scores_at_the_one_before(tmp_path):
    write_reranker(tmp_path, "llama", pad_token_id=2)
    edit_config(tmp_path, name="tokenizer_config.json", pad_token="</s>")
    assert_scores_as_the_library(tmp_path)


def test_a_language_model_scores_with_its_instruction_and_the_template_that_it_names(tmp_path):
    write_reranker(tmp_path, "qwen3", by_tokens=True)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/reranker.jinja").write_text("mat " + PAIR_TEMPLATE)
    edit_config(tmp_path, name=WHOLE, **PROMPT, activation_fn="torch.nn.Identity")
    processing = {"chat_template": {"chat_template": "reranker"}}
    edit_config(tmp_path, name=TRANSFORMER, processing_kwargs=processing)
    assert_scores_as_the_library(tmp_path, runner="pooling")


def test_an_encoder_may_be_scored_by_a_dense_module(tmp_path):
    dense = [{"out_features": 1, "module_output_name": "scores"}]
    write_embedder(tmp_path, mode="cls", dense=dense, normalize=False)
    edit_config(tmp_path, name=WHOLE, model_type="CrossEncoder")
    assert_scores_as_the_library(tmp_path)

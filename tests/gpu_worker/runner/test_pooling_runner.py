"""Decoders that embed and rerank, against sentence-transformers and transformers."""

from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from gpu_worker.pooling.output import NOT_FINITE
from octavo_core.errors import StartupError
from octavo_core.protocol.request import End, Sampling
from tests.support import quantizers
from tests.support.checkpoints import (
    PLAIN,
    edit_config,
    edit_weights,
    reference_model,
    write_checkpoint,
)
from tests.support.driving import (
    SCENARIOS,
    Driver,
    forbid_eager_steps,
    load,
    load_with_graphs,
    poison,
    random_prompts,
)
from tests.support.marks import each_device
from tests.support.pooling_checkpoints import (
    random_texts,
    reference_embedder,
    reference_reranker,
    write_bare,
    write_embedder,
    write_reranker,
)
from tests.support.replicas import start

FILLER = Sampling(max_tokens=1)
TEXTS = random_texts(0, 1, 30, 7, 55, 16, 4)
PAIRS = list(zip(random_texts(3, 9, 1), random_texts(20, 2, 41, seed=1), strict=True))
ALL_TOKENS = ("max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
YES_OR_NO = {  # vLLM's recipe for Qwen3-Reranker
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


def prompts_of(reference, inputs):
    return [reference.preprocess([each])["input_ids"][0].tolist() for each in inputs]


def pooled(engine, prompts, **options):
    answers = Driver(engine, **options).generate(prompts, FILLER)
    assert [(each.end, each.token_ids) for each in answers] == [(End.STOP, [])] * len(prompts)
    return np.stack([each.pooled for each in answers])


def embeddings(folder):
    """The prompts of `TEXTS`, and what sentence-transformers makes of them."""
    reference = reference_embedder(folder)
    return prompts_of(reference, TEXTS), reference.encode(TEXTS)


def scores(folder):
    reference = reference_reranker(folder)
    logits = reference.predict(PAIRS, activation_fn=torch.nn.Identity(), batch_size=1)
    return prompts_of(reference, PAIRS), logits[:, None]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def last_token(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("last"), "qwen3", normalize=False)


@pytest.fixture(scope="module")
def all_tokens(tmp_path_factory):
    dense = [{"out_features": 40, "use_residual": True}, {"out_features": 9, "bias": False}]
    folder = tmp_path_factory.mktemp("all")
    return write_embedder(folder, "mistral", mode=ALL_TOKENS, dense=dense, normalize=False)


@pytest.fixture(scope="module")
def by_tokens(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yes")
    return write_reranker(folder, "qwen3", by_tokens=True, tie_word_embeddings=True)


@pytest.mark.parametrize("model", ["last_token", "all_tokens"])
def test_embeddings_are_the_librarys_however_they_are_planned(request, model):
    folder = request.getfixturevalue(model)
    runner, (prompts, expected) = load(folder, kernel_check="strict"), embeddings(folder)
    assert not hasattr(runner.model_forward.model, "lm_head")
    forbid_eager_steps(runner)
    for options in SCENARIOS.values():
        poison(runner.model_forward)
        assert_close(pooled(runner, prompts, **options), expected)


@pytest.mark.parametrize(("model", "cached"), [("last_token", 52), ("all_tokens", 0)])
def test_only_a_last_token_may_follow_a_cached_prefix(request, model, cached):
    folder = request.getfixturevalue(model)
    driver, (prompts, expected) = Driver(load(folder)), embeddings(folder)
    _, second = (driver.generate([prompts[4]], FILLER)[0] for _ in range(2))
    assert second.cached_tokens == cached
    assert_close(second.pooled, expected[4])


def test_a_mean_forgets_the_chunks_of_a_request_that_left_its_row(all_tokens):
    driver = Driver(load(all_tokens), max_num_seqs=1, max_num_batched_tokens=6)
    prompts, expected = embeddings(all_tokens)
    driver.submit(prompts[4], FILLER)
    driver.step()
    driver.planner.abort(0)
    assert_close(driver.generate([prompts[2]], FILLER)[0].pooled, expected[2])


def test_a_prompt_may_fill_the_context_and_the_pool(last_token):
    runner = load(last_token, num_gpu_blocks_override=14)
    prompts, expected = embeddings(last_token)
    assert runner.spec.model.max_model_len == len(prompts[4]) == 56
    assert_close(pooled(runner, prompts[4:5]), expected[4:5])


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "qwen3_moe", "qwen3_next"])
def test_other_families_embed_in_chunks(tmp_path, family):
    sizes = {"head_dim": 16, "sliding_window": 11} if family == "gemma3_text" else {}
    folder = write_embedder(tmp_path, family, mode="mean", normalize=False, **sizes)
    prompts, expected = embeddings(folder)
    assert_close(pooled(load(folder), prompts, max_num_batched_tokens=13), expected)


@pytest.mark.parametrize("family", ["mistral", "qwen3_next"])
def test_windows_and_recurrent_state_are_reused_for_a_last_token(tmp_path, family):
    folder = write_embedder(tmp_path, family, normalize=False)
    driver, (prompts, expected) = (
        Driver(load(folder), max_num_batched_tokens=16),
        embeddings(folder),
    )
    *_, last = (driver.generate([prompts[4]], FILLER)[0] for _ in range(3))
    assert last.cached_tokens > 0
    assert_close(last.pooled, expected[4])


def test_a_classifier_scores(tmp_path):
    folder = write_reranker(tmp_path, "qwen3")
    prompts, expected = scores(folder)
    assert_close(pooled(load(folder), prompts, max_num_batched_tokens=13), expected)


@pytest.mark.parametrize("flags", [{"runner": "pooling"}, {"hf_overrides": YES_OR_NO}])
def test_a_language_model_scores_by_yes_and_no(by_tokens, flags):
    prompts, expected = scores(by_tokens)
    assert_close(pooled(load(by_tokens, **flags), prompts), expected)


def test_the_same_language_model_generates_without_those_flags(by_tokens):
    [answer] = Driver(load(by_tokens)).generate([[5, 6]], FILLER)
    assert len(answer.token_ids) == 1


@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_one_token_scores_by_its_logit_as_the_model_caps_and_scales_it(tmp_path, family):
    folder, prompts = write_bare(tmp_path, family, AutoModelForCausalLM), random_prompts([9])
    runner = load(folder, convert="classify", hf_overrides={"classifier_from_token": ["no"]})
    with torch.no_grad():
        expected = reference_model(folder)(torch.tensor(prompts)).logits[:, -1, 5:6]
    assert_close(pooled(runner, prompts), expected)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"classifier_from_token": ["no", "maybe"]}, "the token 'maybe', which it does not have"),
        ({"classifier_from_token": None, "num_labels": 1}, "has no score.weight"),
    ],
)
def test_a_score_that_the_weights_cannot_give_is_refused(tmp_path, overrides, cause):
    folder = write_bare(tmp_path, "qwen3", AutoModelForCausalLM)
    with pytest.raises(StartupError, match=cause):
        load(folder, hf_overrides=YES_OR_NO | overrides)


def test_a_quantised_body_embeds_as_its_dequantised_twin(tmp_path):
    source = write_embedder(tmp_path / "source", "qwen3", normalize=False, **quantizers.SIZES)
    schemes = [  # for modules as the body alone names them
        quantizers.scheme(
            "W4A16", [rf"re:layers\.\d\.{part}\..*_proj"], group_size=32, num_bits=bits
        )
        for part, bits in (("mlp", 4), ("self_attn", 8))
    ]
    pair = quantizers.compressed_tensors(source, tmp_path, *schemes)
    prompts, expected = embeddings(pair.dequantised)
    np.testing.assert_allclose(pooled(load(pair.quantised), prompts), expected, atol=0.1)
    assert np.abs(embeddings(source)[1] - expected).max() > 0.3


def test_a_vector_that_is_not_finite_fails_only_its_request(tmp_path):
    folder = write_checkpoint(tmp_path)
    table = torch.randn(131, 96).index_fill(0, torch.tensor([7]), torch.nan)
    edit_weights(folder, add={"model.embed_tokens.weight": table})
    broken, sound = Driver(load(folder, convert="embed")).generate([[1, 7], [1, 8]], FILLER)
    assert (broken.end, broken.error) == (End.FAILED, NOT_FINITE)
    assert sound.end == End.STOP


@each_device
@pytest.mark.parametrize("how", ["LAST", "MEAN", "score"])
def test_graphs_give_what_transformers_does(tmp_path, device, how):
    auto_class = AutoModelForSequenceClassification if how == "score" else AutoModel
    folder = write_bare(tmp_path, "qwen3", auto_class, num_labels=1)
    edit_config(folder, pad_token_id=None)
    flags = {"pooler_config": {} if how == "score" else {"pooling_type": how}}
    runner = load_with_graphs(folder, device, max_num_batched_tokens=48, **flags)
    forbid_eager_steps(runner)
    prompts, reference = random_prompts([2, 70, 1, 11]), auto_class.from_pretrained(folder, **PLAIN)
    with torch.no_grad():
        states = [reference(torch.tensor([prompt]))[0][0] for prompt in prompts]
    expected = [x if how == "score" else x[-1] if how == "LAST" else x.mean(0) for x in states]
    np.testing.assert_allclose(pooled(runner, prompts), torch.stack(expected), atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"tensor": 2}, {"stages": 2}])
@pytest.mark.parametrize("model", ["all_tokens", "by_tokens"])
def test_several_ranks_give_the_same(request, model, layout):
    folder = request.getfixturevalue(model)
    prompts, expected = (scores if model == "by_tokens" else embeddings)(folder)
    with closing(start(folder, **layout, runner="pooling")) as engine:
        assert_close(pooled(engine, prompts, max_num_batched_tokens=13), expected)


@pytest.mark.slow
def test_attention_ranks_give_the_same(tmp_path):
    folder = write_embedder(tmp_path, "qwen3_moe", mode="mean", normalize=False)
    prompts, expected = embeddings(folder)
    with closing(
        start(folder, experts=True, parallel={"data_parallel_attention_size": 2})
    ) as engine:
        assert_close(pooled(engine, prompts, max_num_batched_tokens=13), expected)

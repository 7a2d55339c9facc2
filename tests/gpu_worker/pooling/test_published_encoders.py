"""Published encoders against sentence-transformers, from the text to the final numbers."""

import numpy as np
import pytest
import torch

from octavo import LLM
from tests.support.encoders import english_texts
from tests.support.pooling_checkpoints import reference_embedder, reference_reranker

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    pytest.param("intfloat/e5-small-v2", marks=pytest.mark.slow),
    pytest.param(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=pytest.mark.slow
    ),
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What does a generator raise when it is exhausted?"
# The last is longer than any of these models reads.
TEXTS = [
    "a",
    "  Ünïcödé, 日本語, an emoji 🙂 and a\ttab ",
    "A text may hold [SEP], [PAD] or <pad>.",
    *english_texts(12, words=(2, 60)),
    *english_texts(1, words=(600, 600)),
]
CUT = {"truncate_prompt_tokens": -1, "use_tqdm": False}


def embed(llm, texts):
    return np.array([each.outputs.embedding for each in llm.embed(texts, **CUT)])


def score(llm, texts):
    return np.array([each.outputs.score for each in llm.score(QUERY, texts, **CUT)])


def assert_matches_alone_and_in_a_crowd(model, run, expected):
    with LLM(model, device="cpu") as llm:
        crowd = run(llm, TEXTS)
        alone = np.concatenate([run(llm, [text]) for text in TEXTS])
    np.testing.assert_allclose(crowd, expected, rtol=0, atol=1e-4)
    np.testing.assert_array_equal(alone, crowd)


@pytest.mark.parametrize("model", EMBEDDERS)
def test_embeddings_match_the_library(model):
    expected = reference_embedder(model).encode(TEXTS, batch_size=1)
    assert_matches_alone_and_in_a_crowd(model, embed, expected)


def test_scores_match_the_library():
    expected = reference_reranker(RERANKER).predict([(QUERY, x) for x in TEXTS], batch_size=1)
    assert np.ptp(expected) > 1
    assert_matches_alone_and_in_a_crowd(RERANKER, score, expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("model", EMBEDDERS)
def test_16_bits_keep_the_direction(model, dtype):
    expected = reference_embedder(model).encode(TEXTS, batch_size=1)
    with LLM(model, device="cpu", dtype=dtype) as llm:
        vectors = embed(llm, TEXTS)
    assert torch.cosine_similarity(torch.tensor(vectors), torch.tensor(expected)).min() > 0.999

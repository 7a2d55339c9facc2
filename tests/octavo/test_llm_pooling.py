"""`LLM.embed` and `LLM.score` on small random checkpoints, against sentence-transformers."""

import numpy as np
import pytest

from octavo import LLM, ContextTooLong, InvalidRequest, PoolingParams
from tests.support import pooling_checkpoints as checkpoints
from tests.support.checkpoints import edit_config
from tests.support.pooling_checkpoints import random_texts

CONTEXT = 24
QUERY, *TEXTS = random_texts(4, 1, 9, 13)
LONG = random_texts(40, 31)
QUIET = {"use_tqdm": False}


def load(folder):
    return LLM(folder, runner="pooling", dtype="float32", max_model_len=CONTEXT)


def embeddings(llm, prompts, **options):
    return np.array([each.outputs.embedding for each in llm.embed(prompts, **QUIET, **options)])


def scores(llm, *sides, **options):
    return [each.outputs.score for each in llm.score(*sides, **QUIET, **options)]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """It has a default prompt, and puts its texts in lower case."""
    folder = checkpoints.write_embedder(tmp_path_factory.mktemp("embedder"))
    edit_config(folder, name="sentence_bert_config.json", do_lower_case=True)
    prompts = {"prompts": {"query": "Query : "}, "default_prompt_name": "query"}
    edit_config(folder, name="config_sentence_transformers.json", **prompts)
    reference = checkpoints.reference_embedder(folder)
    reference.max_seq_length = CONTEXT
    with load(folder) as llm:
        yield llm, reference


def test_embeddings_are_the_librarys(embedder):
    llm, reference = embedder
    texts = [*TEXTS, "The CAT </s> Sat", ""]
    np.testing.assert_allclose(embeddings(llm, texts), reference.encode(texts), atol=1e-4)
    cut = embeddings(llm, LONG, truncate_prompt_tokens=-1)
    np.testing.assert_allclose(cut, reference.encode(LONG), atol=1e-4)
    params = PoolingParams(dimensions=8, instruction="dog ")
    wanted = reference.encode(texts, prompt="dog ", truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(embeddings(llm, texts, pooling_params=params), wanted, atol=1e-4)


def test_token_ids_run_as_they_are_beside_texts(embedder):
    llm, _ = embedder
    [first] = llm.embed(QUERY, **QUIET)
    found = embeddings(llm, [TEXTS[0], {"prompt_token_ids": first.prompt_token_ids}])
    np.testing.assert_allclose(found[1], first.outputs.embedding, atol=1e-6)
    assert llm.embed([]) == []


def test_an_embedder_scores_by_cosine(embedder):
    llm, reference = embedder
    wanted = reference.encode(TEXTS) @ reference.encode(QUERY)
    np.testing.assert_allclose(scores(llm, QUERY, TEXTS), wanted, atol=1e-4)


def test_what_cannot_run_is_named(embedder):
    llm, _ = embedder
    with pytest.raises(ContextTooLong, match=rf"prompts\[3\]: .* {CONTEXT} tokens"):
        llm.embed(TEXTS + LONG)
    with pytest.raises(InvalidRequest, match=r"makes embeddings .*embed\(\)"):
        llm.generate("the cat")
    with pytest.raises(InvalidRequest, match="truncate_prompt_tokens: must be at least 3"):
        llm.embed(LONG, truncate_prompt_tokens=2)


@pytest.mark.parametrize(("family", "by_tokens"), [("bert", False), ("qwen3", True)])
def test_scores_are_the_librarys_whole_and_cut(tmp_path, family, by_tokens):
    folder = checkpoints.write_reranker(tmp_path, family, by_tokens=by_tokens)
    reference = checkpoints.reference_reranker(folder)
    reference.max_seq_length = CONTEXT
    queries, documents = [QUERY, QUERY, LONG[0], LONG[1]], [TEXTS[1], LONG[0], TEXTS[0], LONG[0]]
    params = PoolingParams(instruction="the mat ", truncate_prompt_tokens=-1)
    with load(folder) as llm:
        wanted = reference.predict([(QUERY, each) for each in TEXTS[:2]])
        np.testing.assert_allclose(scores(llm, QUERY, TEXTS[:2]), wanted, atol=1e-4)
        wanted = reference.predict(list(zip(queries, documents, strict=True)), prompt="the mat ")
        found = scores(llm, queries, documents, pooling_params=params)
        np.testing.assert_allclose(found, wanted, atol=1e-4)
        with pytest.raises(InvalidRequest, match=r"scores documents .*LLM.score\(\)"):
            llm.embed(QUERY)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    ],
)
def test_published_models_read_untidy_texts_as_the_library_does(name):
    texts = ["  Né à Tromsø 😀\r\n", "", " ", "[SEP] </s> <s>", "\ufeff東京\x00", "a word " * 600]
    cut = {"truncate_prompt_tokens": -1}
    with LLM(name, dtype="float32") as llm:
        if name.startswith("cross-encoder"):
            found = scores(llm, texts[::-1], texts, **cut) + scores(llm, texts, texts, **cut)
            pairs = list(zip(texts[::-1] + texts, texts * 2, strict=True))
            wanted = checkpoints.reference_reranker(name).predict(pairs)
        else:
            found = embeddings(llm, texts, **cut)
            wanted = checkpoints.reference_embedder(name).encode(texts)
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_an_embedder_with_a_template_reads_each_text_through_it(tmp_path):
    template = "{% for m in messages %}{{ m.role }} : {{ m.content }} {% endfor %}? </s>"
    folder = checkpoints.write_embedder(tmp_path, "qwen3", template=template)
    reference = checkpoints.reference_embedder(folder)
    reference.max_seq_length = CONTEXT
    params = PoolingParams(instruction="dog", truncate_prompt_tokens=-1)
    with load(folder) as llm:
        found = embeddings(llm, TEXTS + LONG, pooling_params=params)
    np.testing.assert_allclose(found, reference.encode(TEXTS + LONG, prompt="dog"), atol=1e-4)

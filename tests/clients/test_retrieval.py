"""LlamaIndex against one fleet that serves a chat model, an embedder and a reranker."""

import json
from pathlib import Path

import pytest

from tests.support.scraping import get
from tests.support.services import wait_for

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"  # the smaller one does not answer from a context
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "On which day does the harbour ferry not run?"
TEXTS = [
    "The harbour ferry is painted green and carries forty passengers.",
    "The harbour ferry runs every day except Thursday, when it is cleaned.",
    "Which day is best for a trip on the harbour ferry? Visitors often ask.",
    "The library opens at nine and closes at six.",
    "The night bus runs along the coast road.",
    "Sourdough needs flour, water, salt and a day to rise.",
    "The museum shows maps of the old harbour.",
    "Tomatoes ripen late in a wet summer.",
]


def best(texts, scores, count):
    return sorted(zip(texts, scores.tolist(), strict=True), key=lambda each: -each[1])[:count]


def test_llama_index_builds_an_index_reranks_and_answers(cluster, run_client):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    router = cluster.router(scheduler := cluster.scheduler())
    models = MODEL, EMBEDDER, RERANKER
    for model in models:
        cluster.worker(model, scheduler, device="cpu")
    cluster.ready()
    wait_for(lambda: len(get(router, "/v1/models").json()["data"]) == len(models))

    app = Path(__file__).with_name("llama_index_app.py")
    seen = json.loads(run_client("python", app, f"{router.http_url}/v1", *models, QUESTION, *TEXTS))

    question, *vectors = SentenceTransformer(EMBEDDER, device="cpu").encode([QUESTION, *TEXTS])
    retrieved = best(TEXTS, vectors @ question, 4)
    texts = [text for text, _ in retrieved]
    scores = CrossEncoder(RERANKER, device="cpu").predict([(QUESTION, text) for text in texts])
    for stage, expected in [("retrieved", retrieved), ("reranked", best(texts, scores, 2))]:
        assert list(dict(seen[stage])) == list(dict(expected))
        assert dict(seen[stage]) == pytest.approx(dict(expected), abs=1e-4)
    assert seen["reranked"][0][0] == TEXTS[1]
    assert "Thursday" in seen["answer"]

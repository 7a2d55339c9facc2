"""One fleet with a chat model, an embedder and a reranker, all fakes, through real clients."""

import json
import subprocess
import sys

import httpx2
import numpy as np
import openai
import pytest

import octavo
from gpu_worker.checkpoint.hub import fetch_tokenizer
from octavo import chat
from octavo.batch import run_batch
from octavo.bench.grpc_target import GrpcTarget
from octavo.bench.http_target import HttpTarget
from octavo_core.protocol.pooling import Task
from octavo_core.text.tokenizer import Tokenizer, bundle_tokenizer
from tests.support.fake_pooling import expected_vector
from tests.support.http_apis import ignored_fields
from tests.support.openai_api import sdk, user, wait_for_models
from tests.support.programs import ROOT
from tests.support.scraping import get, metric
from tests.support.services import PATIENCE, Cluster, wait_for

CONTEXT = 64
FAILING_TOKEN = 30_000
TEXTS = ["Oslo is in Norway.", "", "  né 😀\n", "Lima is the capital of Peru."]
QUERY = "Where is Oslo?"
LONG = "word " * CONTEXT


@pytest.fixture(scope="module")
def bundle():
    return bundle_tokenizer(fetch_tokenizer("sentence-transformers/all-MiniLM-L6-v2"))


@pytest.fixture(scope="module")
def tokenizer(bundle):
    return Tokenizer(bundle)


@pytest.fixture(scope="module")
def router(bundle):
    with Cluster() as cluster:
        scheduler = cluster.scheduler(max_queued_requests=32)
        router = cluster.router(scheduler, vllm_metric_names=True, max_open_requests=100)
        cluster.fake_worker(scheduler, name="chat")
        for task in ("embed", "score"):
            options = {"max_model_len": CONTEXT, "fail_on": FAILING_TOKEN}
            cluster.fake_worker(scheduler, bundle, name=task, task=task, **options)
        wait_for_models(sdk(router.ready()), 3)
        yield router
        assert "Traceback" not in router.log


@pytest.fixture(scope="module")
def api(router):
    with httpx2.Client(base_url=router.http_url, timeout=PATIENCE, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def client(router):
    with octavo.Client(router.grpc_address, timeout=PATIENCE) as client:
        yield client


def unit(vector):
    return vector / np.linalg.norm(vector)


def embeddings(tokenizer, texts, dimensions=None):
    return np.array([unit(expected_vector(tokenizer.encode(each))[:dimensions]) for each in texts])


def score(tokenizer, query, document):
    first = tokenizer.encode(query)
    ids = first + tokenizer.encode(document)[1:]
    return 1 / (1 + np.exp(-expected_vector(ids, Task.SCORE, len(first))[0]))


@pytest.mark.parametrize("form", [openai.omit, "float"], ids=["base64", "float"])
@pytest.mark.parametrize("dimensions", [openai.omit, 3])
def test_the_sdk_gets_each_texts_own_embedding(router, tokenizer, form, dimensions):
    reply = sdk(router).embeddings.create(
        model="embed", input=TEXTS, encoding_format=form, dimensions=dimensions
    )
    wanted = embeddings(tokenizer, TEXTS, dimensions or None)
    np.testing.assert_allclose([each.embedding for each in reply.data], wanted, atol=1e-6)
    assert [each.index for each in reply.data] == [0, 1, 2, 3] and reply.model == "embed"
    tokens = sum(len(tokenizer.encode(text)) for text in TEXTS)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (tokens, tokens)


def test_a_text_has_the_same_bits_alone_in_a_crowd_and_as_ids(router, tokenizer, client):
    def first(given):
        return sdk(router).embeddings.create(model="embed", input=given).data[0].embedding

    ids = tokenizer.encode(TEXTS[0])
    assert first(TEXTS[0]) == first(TEXTS * 9) == first(ids) == first([ids, [5]])
    assert first(ids) == client.embed([ids, "other"])[0].outputs.embedding


def test_a_call_far_past_the_queue_and_the_open_requests_is_answered(router, tokenizer):
    texts = [f"text {number}" for number in range(2048)]
    reply = sdk(router).embeddings.create(model="embed", input=texts)
    found = [each.embedding for each in reply.data]
    np.testing.assert_allclose(found, embeddings(tokenizer, texts), atol=1e-6)


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/v2/rerank"])
def test_documents_come_back_best_first(api, tokenizer, path):
    documents = [TEXTS[0], {"text": TEXTS[1]}, *TEXTS[2:]]
    reply = api.post(path, json={"query": QUERY, "documents": documents, "top_n": 3}).json()
    scores = [score(tokenizer, QUERY, each) for each in TEXTS]
    assert reply["model"] == "score" and reply["results"] == [
        {"index": i, "relevance_score": pytest.approx(scores[i]), "document": {"text": TEXTS[i]}}
        for i in np.argsort(scores)[:0:-1]
    ]


@pytest.mark.parametrize(
    "names", [("text_1", "text_2"), ("queries", "documents"), ("data_1", "data_2")]
)
@pytest.mark.parametrize("queries", [QUERY, TEXTS[::-1]], ids=["one", "each"])
def test_scores_keep_their_order(api, tokenizer, names, queries):
    reply = api.post("/v1/score", json=dict(zip(names, (queries, TEXTS), strict=True))).json()
    pairs = zip([QUERY] * 4 if queries == QUERY else queries, TEXTS, strict=True)
    wanted = [score(tokenizer, *pair) for pair in pairs]
    assert [each["score"] for each in reply["data"]] == pytest.approx(wanted)


def test_an_embedder_scores_by_cosine(api, tokenizer):
    reply = api.post("/score", json={"model": "embed", "text_1": QUERY, "text_2": TEXTS}).json()
    wanted = embeddings(tokenizer, TEXTS) @ embeddings(tokenizer, [QUERY])[0]
    assert [each["score"] for each in reply["data"]] == pytest.approx(wanted, abs=1e-6)


async def test_both_python_clients_embed_and_rerank(router, client, tokenizer):
    params = octavo.PoolingParams(dimensions=4)
    async with octavo.AsyncClient(router.grpc_address) as other:
        embedded = [client.embed(TEXTS, params), await other.embed(TEXTS, params)]
        ranked = [client.rerank(QUERY, TEXTS, top_n=2), await other.rerank(QUERY, TEXTS, top_n=2)]
    scores = [score(tokenizer, QUERY, each) for each in TEXTS]
    for results, ranking in zip(embedded, ranked, strict=True):
        found = [each.outputs.embedding for each in results]
        np.testing.assert_allclose(found, embeddings(tokenizer, TEXTS, 4), atol=1e-6)
        assert [each.index for each in ranking] == list(np.argsort(scores)[:1:-1])
        assert ranking[0].relevance_score == pytest.approx(max(scores))


def test_a_call_that_names_no_model_goes_to_the_one_of_its_task(api, client):
    reply = api.post("/v1/chat/completions", json={"messages": user("Hi"), "max_tokens": 1})
    assert reply.json()["model"] == "chat"
    assert api.post("/v1/embeddings", json={"input": "Hi"}).json()["model"] == "embed"
    tasks = {"chat": "generate", "embed": "embed", "score": "score"}
    assert {each["id"]: each["task"] for each in api.get("/v1/models").json()["data"]} == tasks
    assert {each.name: each.task for each in client.models()} == tasks
    assert api.get("/dashboard/state").json()["generating"] == ["chat"]


@pytest.mark.parametrize(
    ("path", "body", "advice"),
    [
        ("/v1/embeddings", {"model": "chat", "input": "a"}, "/v1/chat/completions"),
        ("/v1/embeddings", {"model": "score", "input": "a"}, "/v1/rerank"),
        ("/v1/rerank", {"model": "chat", "query": "a", "documents": ["b"]}, "/v1/chat/comp"),
        ("/v1/completions", {"model": "embed", "prompt": "a"}, "/v1/embeddings"),
        ("/v1/chat/completions", {"model": "score", "messages": user("a")}, "/v1/rerank"),
        ("/v1/responses", {"model": "embed", "input": "a"}, "/v1/embeddings"),
        ("/v1/messages", {"model": "embed", "messages": user("a"), "max_tokens": 1}, "/v1/embed"),
    ],
)
def test_the_wrong_task_names_the_right_route(api, path, body, advice):
    reply = api.post(path, json=body)
    assert reply.status_code == 400 and advice in reply.json()["error"]["message"]


def test_the_wrong_task_is_refused_over_grpc(client):
    with pytest.raises(octavo.InvalidRequest, match=r"embed makes embeddings .*Embed in gRPC"):
        client.generate("a", model="embed")
    with pytest.raises(octavo.InvalidRequest, match=r"chat generates text .*Generate in gRPC"):
        client.embed("a", model="chat")


@pytest.mark.parametrize(
    ("path", "body", "field", "reason"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, "input[1]", f"context of {CONTEXT} tokens"),
        ("/v1/embeddings", {"input": LONG}, "input", "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": []}, "input", "empty"),
        ("/v1/embeddings", {"input": [[1], []]}, "input[1]", "at least one token"),
        ("/v1/embeddings", {"input": [[1], [-1]]}, "input[1]", "from 0"),
        ("/v1/embeddings", {"input": ["a", None]}, "input[1]", "string"),
        ("/v1/embeddings", {"input": ["a"] * 10_001}, "input", "limit is 10000"),
        ("/v1/embeddings", {"input": "a", "dimensions": 9}, "dimensions", "1 to 8"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "float32"),
        ("/v1/rerank", {"query": "a", "documents": ["b", LONG]}, "documents[1]", "query's"),
        ("/v1/rerank", {"query": "a", "documents": [{"title": "b"}]}, "documents[0].text", "req"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "text_1", "one for each"),
        ("/v1/score", {"text_1": "a", "text_2": ["b", LONG]}, "text_2[1]", "context"),
        ("/v1/score", {"text_1": "a", "queries": "a", "items": "b"}, "queries", "text_1"),
        ("/v1/score", {"text_1": "a"}, "documents or text_2", "required"),
    ],
)
def test_a_refusal_names_the_input(api, path, body, field, reason):
    reply = api.post(path, json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, field) and reason in error["message"]


def test_the_client_names_a_query_or_a_document_that_is_no_text(client):
    with pytest.raises(octavo.InvalidRequest, match=r"^query: must be a string"):
        client.rerank(None, TEXTS)
    with pytest.raises(octavo.InvalidRequest, match=r"^documents\[1\]: .* lone surrogate"):
        client.rerank(QUERY, ["a", "\ud800"])


def test_a_long_text_is_cut_when_that_is_asked_for(api, client, tokenizer):
    body = {"input": LONG, "truncate_prompt_tokens": -1, "colour": "red"}
    reply = api.post("/v1/embeddings", json=body)
    assert reply.json()["usage"]["prompt_tokens"] == CONTEXT and ignored_fields(reply) == ["colour"]
    with pytest.raises(octavo.ContextTooLong, match=r"documents\[0\]"):
        client.rerank(QUERY, [LONG])
    assert client.rerank(QUERY, [LONG], octavo.PoolingParams(truncate_prompt_tokens=-1))


def test_an_input_that_fails_costs_only_its_call(api):
    failed = api.post("/v1/embeddings", json={"input": [[1], [FAILING_TOKEN]]})
    assert failed.status_code == 500 and "told to fail" in failed.text
    assert api.post("/v1/embeddings", json={"input": [[1]]}).is_success


def test_a_call_is_counted_and_explained_with_no_time_to_a_token(router, api):
    def counts():
        names = "prompt_tokens_total", "request_success_total", "e2e_request_latency_seconds_count"
        return np.array([metric(router, name, model_name="embed") or 0 for name in names])

    before, body = counts(), {"input": [[1] * length for length in range(1, 7)]}
    request_id = api.post("/v1/embeddings", json=body).headers["x-request-id"]
    assert list(counts() - before) == [21, 6, 6]
    [found] = api.get("/explain", params={"request_id": request_id}).json()["requests"]
    record, text = found["record"], " ".join(found["text"])
    assert (record["prompt_tokens"], record["choice_count"]) == (21, 6)
    assert all(each["prompt_tokens"] == each["index"] + 1 for each in record["choices"])
    assert "Of its 6 inputs" in text and "decod" not in text
    samples = [line for line in get(router, "/metrics").text.splitlines() if '="embed"' in line]
    timed = [line for line in samples if "token_seconds" in line or "token_latency" in line]
    assert timed and all(line.endswith(" 0.0") for line in timed)
    [vllm] = (line for line in samples if line.startswith("vllm:prompt_tokens_total"))
    assert float(vllm.split()[-1]) >= counts()[0]


def test_a_batch_file_holds_lines_of_each_route(router, tmp_path):
    bodies = {
        "/v1/embeddings": {"input": TEXTS},
        "/v1/rerank": {"query": QUERY, "documents": TEXTS},
        "/v1/score": {"text_1": QUERY, "text_2": TEXTS},
    }
    lines = [json.dumps({"custom_id": url, "url": url, "body": bodies[url]}) for url in bodies]
    (tmp_path / "in").write_text("\n".join(lines))
    assert run_batch(tmp_path / "in", tmp_path / "out", server=router.http_url).succeeded == 3
    replies = [json.loads(line)["response"]["body"] for line in (tmp_path / "out").open()]
    assert [len(each.get("data") or each["results"]) for each in replies] == [4, 4, 4]


@pytest.mark.slow
def test_a_killed_worker_loses_no_input(bundle, tokenizer):
    texts = [f"text {number}" for number in range(400)]
    with Cluster() as cluster:
        scheduler = cluster.scheduler()
        router = cluster.router(scheduler)
        options = {"task": "embed", "max_num_seqs": 8, "step_seconds": 0.01}
        doomed = cluster.fake_worker(
            scheduler, bundle, crash_on=tokenizer.encode("text")[1], **options
        )
        cluster.fake_worker(scheduler, bundle, **options)
        client = sdk(router.ready())
        wait_for(lambda: client.models.list().data[0].replicas == 2)
        found = [each.embedding for each in client.embeddings.create(model="", input=texts).data]
        assert doomed.wait() == -9
    np.testing.assert_allclose(found, embeddings(tokenizer, texts), atol=1e-6)


async def test_tools_that_name_no_model_take_the_one_that_generates(router):
    for target in (GrpcTarget(router.grpc_address), HttpTarget(router.http_url)):
        await target.open()
        await target.close()
        assert target.model == "chat"
    async with octavo.AsyncClient(router.grpc_address) as client:
        assert (await chat._choose_model(client, "")).name == "chat"


def test_the_charts_test_asks_each_model_for_what_it_does(router):
    env = {"SCHEME": "http", "ADDRESS": f"127.0.0.1:{router.port}"}
    script = ROOT / "deploy/helm/octavo/files/smoke_test.py"
    said = subprocess.check_output([sys.executable, script], env=env, text=True)
    assert said == "chat answers.\nembed answers.\nscore answers.\n"


def test_the_openapi_page_describes_each_field_and_its_examples_run(api):
    document = api.get("/openapi.json").json()
    for path in ("/v1/embeddings", "/v1/rerank", "/v1/score"):
        body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        shape = document["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
        assert all("description" in field for field in shape["properties"].values())
        assert api.post(path, json=body["example"]).is_success

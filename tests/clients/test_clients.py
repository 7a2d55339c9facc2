"""Programs that people point at vLLM, pointed at Octavo with nothing else changed."""

import json
from pathlib import Path

import pytest

from tests.support.fake_engine import MODEL

pytestmark = pytest.mark.slow

QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of cheese"]),
    ("Water freezes at zero degrees", ["Celsius", "on Tuesdays"]),
    ("Two plus two equals", ["four", "22 😀"]),
    ("En français, « summer » se dit", ["été", "hiver"]),
    ("The opposite of hot is", ["cold", "日本語"]),
    ("def add(a, b):\n    return", ["a + b", "None"]),
]


def write_task(folder):
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "local.yaml").write_text(json.dumps(task))


def test_lm_eval_finds_the_log_likelihoods_of_its_own_backend(server, run_client, tmp_path):
    def evaluate(backend, arguments):
        model = ["--model", backend, "--model_args", arguments, "--device", "cpu"]
        output = ["--log_samples", "--output_path", tmp_path / backend]
        run_client("lm_eval", "run", *model, "--tasks", "local.yaml", "--batch_size", 4, *output)
        [samples] = (tmp_path / backend).rglob("samples_*.jsonl")
        rows = sorted(map(json.loads, samples.read_bytes().splitlines()), key=lambda r: r["doc_id"])
        scores, greedy = zip(*(each for row in rows for each in row["filtered_resps"]), strict=True)
        return list(map(float, scores)), list(map(str, greedy))

    write_task(tmp_path)
    expected, expected_greedy = evaluate("hf", f"pretrained={MODEL},dtype=float32")
    url = f"{server.http_url}/v1/completions"
    found, greedy = evaluate(
        "local-completions", f"model={MODEL},base_url={url},tokenizer_backend=remote"
    )
    print("largest difference:", max(abs(a - b) for a, b in zip(found, expected, strict=True)))
    assert len(found) == 2 * len(QUESTIONS)
    assert found == pytest.approx(expected, abs=1e-3)
    assert greedy == expected_greedy and set(greedy) == {"True", "False"}


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_completes_a_run(server, run_client, tmp_path, route):
    run_client(
        "guidellm",
        *("run", "--backend", f"kind=openai_http,target={server.http_url},request_format={route}"),
        *("--profile", "kind=concurrent,streams=3"),
        *("--constraint", "kind=max_requests,count=6"),
        *("--data", "kind=synthetic_text,prompt_tokens=24,output_tokens=8"),
        *("--output", "kind=json,path=report.json", "--disable-progress"),
    )
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert requests["errored"] == requests["incomplete"] == []
    assert [each["output_tokens"] for each in requests["successful"]] == [8] * 6
    assert all(each["time_to_first_token_ms"] > 0 for each in requests["successful"])


def test_langchain_gets_structured_output_and_makes_a_tool_round_trip(server, run_client):
    application = Path(__file__).with_name("langchain_app.py")
    seen = json.loads(run_client("python", application, f"{server.http_url}/v1", MODEL))
    print(seen)
    assert seen["json_schema"] == seen["function_calling"] == "Paris"
    assert isinstance(seen["json_mode"], dict)
    assert seen["calls"] == seen["streamed_calls"] == [["weather", {"city": "Oslo"}]]
    assert "17" in seen["answer"]
    assert seen["overflow"]


@pytest.mark.parametrize(
    ("paths", "task"),
    [
        ("--include-path-regex=^/v1/responses", None),
        ("--include-path-regex=^/v1/messages", None),
        ("--include-path-regex=^/v1/(embeddings|rerank|score)", "embed"),
        ("--include-path-regex=^/v1/(rerank|score)", "score"),
        ("--exclude-path-regex=^/v1/(responses|messages)", None),
    ],
    ids=["responses", "messages", "an embedder", "a reranker", "the rest"],
)
def test_schemathesis_finds_no_server_error(cluster, run_client, tmp_path, paths, task):
    """The worker is a fake with a short context, so that valid requests end quickly."""
    scheduler = cluster.scheduler()
    cluster.fake_worker(scheduler, max_model_len=128, task=task)
    router = cluster.router(scheduler).ready()
    # A random model name would end nearly every request at the first check.
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"body.model" = "fake"\n')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    report = run_client(
        "schemathesis",
        *("run", f"{router.http_url}/openapi.json", "--phases", "examples,coverage,fuzzing"),
        *("--checks", f"{checks},response_schema_conformance"),
        *("--max-examples", 100, "--seed", 1, "--max-redirects", 0, "--request-timeout", 120),
        *("--suppress-health-check", "all", "--no-color", paths),
    )
    print(report)
    assert "Traceback" not in router.log

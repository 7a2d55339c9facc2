"""`octavo bench` against a real router and scheduler, with a fake for the model."""

import json
import sys
from xml.etree import ElementTree

import pytest

from octavo.cli.main import main
from tests.support.services import Cluster, free_port

KEY, STEP_MS, POISON = "bench-key", 5, 40_000


@pytest.fixture(scope="module")
def router():
    with Cluster() as cluster:
        scheduler = cluster.scheduler()
        cluster.fake_worker(
            scheduler, step_seconds=STEP_MS / 1000, fail_on=POISON, max_model_len=512
        )
        router = cluster.router(scheduler, api_key=KEY)
        cluster.ready()
        yield router


@pytest.fixture(params=["grpc_address", "http_url"])
def url(request, router):
    return f"--url {getattr(router, request.param)} --api-key {KEY}"


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    """Runs a command line; gives its exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["octavo", "bench", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


def levels(bench, line):
    status, out, _ = bench(f"{line} --output-json -")
    assert status == 0
    return json.loads(out)["levels"]


def test_latency_is_never_less_than_the_steps_that_a_request_takes(bench, url):
    [level] = levels(bench, f"latency {url} --num-requests 3 --output-len 10")
    assert (level["concurrency"], level["input_tokens"], level["output_tokens"]) == (1, 96, 30)
    assert level["ttft_ms"]["p50"] >= STEP_MS
    assert level["e2e_ms"]["p50"] >= 10 * STEP_MS
    assert level["seconds"] >= 30 * STEP_MS / 1000


def test_a_shared_prefix_is_cached_within_a_run_and_never_between_runs(bench, url):
    flags = "--num-requests 4 --prefix-len 64 --input-len 8 --output-len 2 --concurrency 1"
    [level] = levels(bench, f"throughput {url} {flags} --repeats 2")
    assert (level["requests"], level["input_tokens"]) == (8, 8 * 72)
    assert level["cached_tokens"] == 2 * 3 * 64


def test_later_turns_find_the_earlier_ones_cached(bench, url):
    flags = "--num-requests 2 --turns 3 --input-len 48 --output-len 4 --request-rate 50"
    [level] = levels(bench, f"serve {url} {flags}")
    assert (level["requests"], level["output_tokens"]) == (6, 24)
    assert level["cached_tokens"] >= 2 * (48 + 96)


def test_random_words_are_about_a_token_each(bench, url):
    [level] = levels(bench, f"serve {url} --text --num-requests 4 --input-len 400 --output-len 1")
    assert 1600 <= level["input_tokens"] <= 1610


def test_failures_are_counted_shown_and_set_the_status(bench, url, tmp_path):
    prompts = [list(range(100, 140)), [POISON], [7] * 600, [7] * 700]
    lines = [json.dumps({"prompt": prompt, "max_tokens": 3}) for prompt in prompts]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    status, out, _ = bench(f"serve {url} --dataset in.jsonl --slo-e2e 1e6 --output-json out.json")
    [level] = json.loads((tmp_path / "out.json").read_text())["levels"]
    assert (status, level["requests"], level["failed"], level["attainment"]) == (1, 4, 3, 0.25)
    assert list(level["failures"].values()) == [2, 1]
    assert level["cached_tokens"] == 0  # though the warm-up sent the same first prompt
    assert all(f"{count} failed: {cause}" in out for cause, count in level["failures"].items())
    assert KEY not in out + (tmp_path / "out.json").read_text()


def test_sweeps_are_tabled_and_drawn_alone_or_together(bench, router, tmp_path):
    line = f"serve --url {router.grpc_address} --api-key {KEY} --num-requests 4 --output-len 3"
    _, out, _ = bench(f"{line} --concurrency 1,4 --label closed --output-json a.json --plot a.svg")
    assert "1 at a time" in out and "4 at a time" in out
    bench(f"{line} --request-rate 70,90 --label open --output-json b.json")
    assert bench("plot a.json b.json -o both.svg")[0] == 0

    def words(name):
        return set(ElementTree.parse(tmp_path / name).getroot().itertext())

    assert "closed" in words("a.svg")
    assert {"closed", "open", "70/s", "90/s"} <= words("both.svg")


def test_a_wrong_key_model_or_length_stops_before_the_run(bench, url):
    assert "key" in bench(f"serve {url}-wrong")[0]
    assert "fake" in bench(f"serve {url} --model other")[0]
    assert "The warm-up failed" in bench(f"serve {url} --preset W4")[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --url {nobody}", "No Octavo server answers"),
        ("serve --url http://{nobody}", "Cannot reach"),
        ("serve --url {nobody} --output-json missing/out.json", "Cannot write"),
        ("serve --url {nobody} --plot out.txt", "must end in one of .svg"),
        ("serve --url http://{nobody} --extra-body [1]", "must be a JSON object"),
        ("serve --url {nobody} --dataset in.jsonl --turns 2", "--turns is for random prompts"),
        ("latency --url {nobody} --dtype float16", "--dtype is for loading"),
        ("latency", "Give one of --model or --shape"),
        ("latency --shape qwen0.6b --offline --turns 2", "need a server"),
        ("plot missing.json -o out.svg", "Cannot read"),
    ],
)
def test_a_mistake_gets_one_sentence(bench, line, message):
    assert message in bench(line.format(nobody=f"127.0.0.1:{free_port()}"))[0]


@pytest.mark.parametrize("how", ["--offline", pytest.param("", marks=pytest.mark.slow)])
def test_a_shape_is_loaded_with_random_weights(bench, monkeypatch, how):
    from octavo.bench.presets import SHAPES

    toy = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 500}
    monkeypatch.setitem(SHAPES, "qwen0.6b", SHAPES["qwen0.6b"] | toy)
    worker = "--device cpu --max-model-len 128 --num-gpu-blocks-override 32"
    flags = "--num-requests 3 --output-len 4 --vocab-size 500"
    [level] = levels(bench, f"latency --shape qwen0.6b {worker} {flags} {how}")
    assert (level["requests"], level["input_tokens"], level["output_tokens"]) == (3, 96, 12)
    assert 0 < level["ttft_ms"]["p50"] < level["e2e_ms"]["p50"] < 1000 * level["seconds"]

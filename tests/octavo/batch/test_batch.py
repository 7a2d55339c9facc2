"""`octavo run-batch` against a real router, with a fake worker that says what it is told."""

import gzip
import json
import signal
import subprocess
import tracemalloc
from contextlib import contextmanager

import pytest

from octavo.batch import BatchTotals, lines, run_batch, server
from octavo_core.errors import OctavoError
from tests.support.fake_engine import MODEL, script
from tests.support.programs import ROOT
from tests.support.services import OCTAVO, PATIENCE, Cluster, free_port, run_octavo, wait_for

KEY = "batch-key"
ANSWERS = ["né 😀", "two\u2028lines", "three"]


@pytest.fixture(scope="module")
def router():
    with Cluster() as cluster:
        scheduler = cluster.scheduler()
        cluster.fake_worker(scheduler, step_seconds=0.002)
        yield cluster.router(scheduler, api_key=KEY, max_open_requests=8).ready()


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(router, source, output):
    def run(content=None, **options):
        if content is not None:
            source.write_bytes(content.encode() if isinstance(content, str) else content)
        return run_batch(source, output, **{"server": router.http_url, "api_key": KEY} | options)

    return run


def request(custom_id, answer="ok", **changes):
    body = {"messages": [{"role": "user", "content": f"é {script(answer)}"}]}
    line = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(line | changes, ensure_ascii=False) + "\n"


CLEAN = "".join(request(f"id-{answer}", answer) for answer in ANSWERS)


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def answers(path):
    return [
        (each["custom_id"], each["response"]["body"]["choices"][0]["message"]["content"])
        for each in records(path)
    ]


def never():
    raise AssertionError("the server was not needed")


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(CLEAN, id="clean"),
        pytest.param(CLEAN.encode("utf-8-sig"), id="BOM"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(CLEAN.replace("\n", "\r"), id="CR"),
        pytest.param("\n" + CLEAN.replace("\n", " \n\t\n"), id="blank lines"),
        pytest.param(CLEAN.removesuffix("\n"), id="no final newline"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-16"), id="PowerShell"),
        pytest.param(CLEAN.encode("utf-16-be"), id="UTF-16 without a mark"),
        pytest.param(CLEAN.encode("utf-32"), id="UTF-32"),
        pytest.param(CLEAN.encode("utf-32-le"), id="UTF-32 without a mark"),
        pytest.param(CLEAN.replace("\n", "\n\ufeff") + "\x1a", id="joined files"),
    ],
)
def test_file_gives_the_same_results_however_it_was_saved(run, output, saved):
    assert run(saved) == BatchTotals(succeeded=3)
    assert answers(output) == [(f"id-{answer}", answer) for answer in ANSWERS]
    assert run(CLEAN, server=never) == BatchTotals(succeeded=3, skipped=3)


def test_bad_line_gets_an_error_with_its_number_and_the_rest_go_on(run, output, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARS", 1000)
    bad = {
        "not JSON": b'{"custom_id": \n',
        "one whole JSON object": b"[1]\n",
        "not UTF-8": request("latin").encode("cp1252"),
        "longer than": request("long", "x" * 3000).encode(),
        "custom_id": request(None).encode(),
        "method": request("m", method="GET").encode(),
        "url": request("u", url="/v1/moderations").encode(),
        "body is missing": request("b", body=None).encode(),
        "stream": request("s", body={"stream": True}).encode(),
        "top_p": request("t", url="/v1/completions", body={"prompt": "a", "top_p": 7}).encode(),
    }
    summary = run(b"\n" + b"".join(bad.values()) + request("good").encode())
    assert summary == BatchTotals(succeeded=1, failed=len(bad))
    *failures, good = records(output)
    for number, (cause, record) in enumerate(zip(bad, failures, strict=True), 2):
        assert record["error"]["line"] == number
        assert record["error"]["message"].startswith(f"line {number}: ")
        assert cause in record["error"]["message"]
    assert (failures[-1]["custom_id"], failures[-1]["response"]["status_code"]) == ("t", 400)
    assert (good["error"], good["response"]["status_code"]) == (None, 200)


def test_line_may_use_any_api_and_its_result_names_what_was_ignored(run, output):
    said = script("ok")
    message = {"messages": [{"role": "user", "content": said}], "keep_alive": 1}
    content = request("r", url="/v1/responses", body={"input": said})
    assert run(content + request("m", url="/v1/messages", body=message)).succeeded == 2
    first, second = (each["response"] for each in records(output))
    texts = first["body"]["output"][0]["content"][0]["text"], second["body"]["content"][0]["text"]
    assert texts == ("ok", "ok")
    assert "headers" not in first
    assert second["headers"] == {"x-octavo-ignored-fields": "keep_alive"}


def test_results_keep_the_input_order_and_wait_out_a_full_server(run, output):
    texts = ["slow " * 60, *map(str, range(40))]
    assert run("".join(map(request, range(41), texts)), concurrency=16) == BatchTotals(succeeded=41)
    assert answers(output) == list(enumerate(texts))


@pytest.mark.parametrize("cut", [0, 5, 60])
def test_run_resumes_after_the_last_complete_result(run, output, cut):
    run(CLEAN)
    first, second, _ = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(first + second[:cut])
    assert run() == BatchTotals(succeeded=3, skipped=1)
    assert output.read_bytes().startswith(first)
    assert [text for _, text in answers(output)] == ANSWERS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "torn_after", [b"", b'{"i', b'"batch_req_4_', "🙂".encode()[:2], b'"error": null}']
)
def test_run_that_release_0_1_0_began_is_finished(run, output, torn_after, encoding):
    """The results are the release's own. Its fourth may be torn, even within a character."""
    files = ROOT / "tests/release/files"
    *whole, fourth = (files / "results.jsonl").read_bytes().splitlines(keepends=True)[:4]
    output.write_bytes(b"".join(whole) + fourth[: fourth.index(torn_after) + len(torn_after)])
    requests = (files / "requests.jsonl").read_text("utf-8").encode(encoding)
    assert run(requests) == BatchTotals(succeeded=4, failed=2, skipped=3)
    assert output.read_bytes().startswith(b"".join(whole))
    released, finished = records(files / "results.jsonl"), records(output)
    assert [each["id"] for each in finished] == [each["id"] for each in released]
    assert finished[3]["response"]["body"]["choices"][0]["message"]["content"] == "Grüße 🙂"
    assert run(retry_failed=True) == BatchTotals(succeeded=4, failed=2, skipped=4)


def test_output_of_other_work_is_kept_unless_it_may_be_overwritten(run, output):
    run(CLEAN)
    for other in (output.read_bytes(), b"my notes"):
        output.write_bytes(other)
        with pytest.raises(OctavoError, match=r"Line 1 .* --overwrite"):
            run(request("id-né 😀", "changed"), server=never)
        with pytest.raises(OctavoError, match="--api-key"):
            run(overwrite=True, api_key="wrong")
        assert output.read_bytes() == other
    assert run(overwrite=True) == BatchTotals(succeeded=1)
    assert answers(output) == [("id-né 😀", "changed")]


def test_faults_of_the_files_are_named_before_a_server_starts(run, source, tmp_path):
    with pytest.raises(OctavoError, match=r"in\.jsonl: No such file"):
        run(server=never)
    for content, cause in [
        ("\n", "no requests"),
        (gzip.compress(CLEAN.encode()), "compressed"),
        (CLEAN.encode("utf-16")[:-1], "UTF-16"),
    ]:
        with pytest.raises(OctavoError, match=cause):
            run(content, server=never)
    source.write_bytes(CLEAN.encode())
    with pytest.raises(OctavoError, match="same file"):
        run_batch(source, source, server=never, overwrite=True)
    with pytest.raises(OctavoError, match=r"out\.jsonl: No such file"):
        run_batch(source, tmp_path / "missing" / "out.jsonl", server=never)


def test_two_runs_cannot_write_one_file(run, router):
    @contextmanager
    def second_run_meanwhile():
        with pytest.raises(OctavoError, match="Another run"):
            run()
        yield f"{router.http_url}/v1/"

    assert run(CLEAN, server=second_run_meanwhile) == BatchTotals(succeeded=3)


def test_wrong_address_is_named(run, router):
    for url, cause in [
        (f"http://127.0.0.1:{free_port()}", "Cannot reach"),
        (f"{router.http_url}/elsewhere", "status 404"),
        (router.grpc_address, "http://HOST:PORT"),
    ]:
        with pytest.raises(OctavoError, match=cause):
            run(CLEAN, server=url)


def test_server_that_stops_serving_ends_the_run_and_fails_no_line(
    run, output, cluster, monkeypatch
):
    monkeypatch.setattr(server.Server, "has_waited_enough", lambda *_: True)
    monkeypatch.setattr(server, "PROBE_SECONDS", PATIENCE)
    alone = cluster.router(f"127.0.0.1:{free_port()}", replica_timeout=0)
    wait_for(lambda: "Listening" in alone.log)
    with pytest.raises(OctavoError, match=r"status 503.*resume"):
        run(CLEAN, server=alone.http_url)
    assert records(output) == []


def test_memory_does_not_grow_with_the_file(run):
    def peak(count):
        tracemalloc.start()
        try:
            assert run(overwrite=True, concurrency=2).failed == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    line = request("x" * 10_000, url="/nowhere")
    run(line * 100)
    small = peak(100)
    run(line * 1500, overwrite=True)
    assert peak(1500) < small + len(line) * 100


def test_large_lines_are_not_all_read_at_once(run, monkeypatch):
    monkeypatch.setattr("octavo.batch.run.MAX_OPEN_BYTES", 1 << 20)
    run(request("imports"))
    content = (request("a", padding="a" * 400_000) * 64).encode()
    tracemalloc.start()
    totals = run(content, overwrite=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert totals == BatchTotals(succeeded=64) and peak < len(content) / 2


def test_line_of_millions_of_values_is_refused_before_it_is_parsed(run, output):
    assert run(request("a", padding=[[]] * 500_000) + CLEAN) == BatchTotals(succeeded=3, failed=1)
    assert "line 1: holds more than 500000" in records(output)[0]["error"]["message"]


@pytest.mark.slow
def test_command_resumes_after_ctrl_c_and_reads_a_pipe(router, source, output):
    texts = [f"{number} " * 8 for number in range(60)]
    source.write_text("".join(map(request, range(60), texts)), encoding="utf-8")
    command = [*OCTAVO, "run-batch", "-o", output, "--url", router.http_url, "--api-key", KEY]
    with subprocess.Popen(
        [*command, "-i", source, "--concurrency", "1"], stderr=subprocess.PIPE
    ) as first:
        wait_for(lambda: output.exists() and output.stat().st_size)
        first.send_signal(signal.SIGINT)
        assert b"Traceback" not in first.communicate()[1]
    done = len(records(output))
    assert 0 < done < len(texts)

    second = subprocess.run(
        [*command, "-i", "/dev/stdin"],
        input=source.read_bytes(),
        capture_output=True,
        timeout=PATIENCE,
    )
    assert f"60 succeeded, 0 failed ({done} from an earlier run)." in second.stderr.decode()
    assert "60/60" in second.stderr.decode()
    assert answers(output) == list(enumerate(texts))


@pytest.mark.slow
def test_command_loads_a_model_of_its_own(source, output):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 8}
    source.write_text(request("france", body=body), encoding="utf-8")
    ran = run_octavo("run-batch", "-i", source, "-o", output, "--model", MODEL, "--device", "cpu")
    assert ran.returncode == 0, ran.stderr
    [(_, answer)] = answers(output)
    assert "Paris" in answer
    assert "is gone" not in ran.stderr

"""`octavo run-batch` against a fake gateway that stalls, times out and refuses as it is told."""

import errno
import json
import subprocess
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import pytest

from octavo.batch import BatchTotals, connection, run_batch
from octavo.batch import server as serving
from octavo_core.errors import OctavoError
from tests.support.services import OCTAVO, PATIENCE, wait_for

# What release 0.1.0 wrote for the prompts "a" and "b", when a gateway timed the second out.
RELEASED_OUTPUT = (
    '{"id": "batch_req_1_136ffe7aecdb9586", "custom_id": "a", "response": {"status_code": 200'
    ', "request_id": "", "body": {"text": "a"}}, "error": null}\n'
    '{"id": "batch_req_2_99e6be792780d9e7", "custom_id": "b", "response": {"status_code": 504'
    ', "request_id": "", "body": null}, "error": {"code": "bad_response", "message": "line 2:'
    ' the server answered with status 504 and no explanation", "line": 2}}\n'
)


class FakeGateway(BaseHTTPRequestHandler):
    """`answer(body)` gives a status, a status and headers, or None to hang up."""

    def do_GET(self):
        self.server.probes += 1
        self.server.awake.wait()
        self._reply({"data": []}, 200)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.prompts.append(body["prompt"])
        answer = self.server.answer(body)
        if answer == 200:
            self._reply({"text": body["prompt"]}, 200)
        elif answer:
            error = {"error": {"message": "no room [for] you\x1b", "code": "no"}}
            self._reply(error, *(answer if isinstance(answer, tuple) else [answer]))

    def _reply(self, body, status, headers=()):
        data = json.dumps(body).encode()
        self.send_response(status)
        for header in [("Content-Length", len(data)), *headers]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def gateway(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_PAUSE_SECONDS", 0.005)
    monkeypatch.setattr(connection, "MAX_PAUSE_SECONDS", 0.02)
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeGateway) as server:
        server.url, server.answer = f"http://127.0.0.1:{server.server_port}", lambda _: 200
        server.prompts, server.probes, server.awake, server.over = [], 0, Event(), Event()
        server.handle_error = lambda *_: None  # the run hangs up on purpose
        server.awake.set()
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.awake.set()
        server.over.set()
        server.shutdown()


@pytest.fixture
def impatient(monkeypatch):
    """Any failure has lasted as long as an outage may."""
    monkeypatch.setattr(serving.Server, "has_waited_enough", lambda *_: True)
    monkeypatch.setattr(serving, "PROBE_SECONDS", PATIENCE)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def source(tmp_path):
    def write(prompts, models=None):
        with (tmp_path / "in.jsonl").open("w") as file:
            for prompt in prompts:
                body = {"prompt": prompt} | ({"model": models[prompt]} if models else {})
                line = {"custom_id": prompt, "url": "/v1/completions", "body": body}
                print(json.dumps(line), file=file)
        return tmp_path / "in.jsonl"

    return write


@pytest.fixture
def run(gateway, source, output):
    def run(prompts, models=None, **options):
        return run_batch(source(prompts, models), output, server=gateway.url, **options)

    return run


def outcomes(path):
    """Each line's custom_id, in capitals if it failed."""
    records = map(json.loads, path.read_bytes().splitlines())
    return "".join(
        each["custom_id"].upper() if each["error"] else each["custom_id"] for each in records
    )


def failing(prompts, status=500):
    return lambda body: status if body["prompt"] in list(prompts) else 200


def test_server_that_falls_silent_ends_the_run(run, gateway, output, monkeypatch, capsys):
    def freeze_at_b(body):
        if body["prompt"] == "b":
            monkeypatch.setattr(serving, "OUTAGE_SECONDS", 0.3)
            gateway.awake.clear()
            gateway.over.wait()
        return 200

    monkeypatch.setattr(serving, "PROBE_SECONDS", 0.02)
    gateway.answer = freeze_at_b
    with pytest.raises(OctavoError, match=r"stopped serving \(no answer.*resume"):
        run("abc", concurrency=1)
    assert outcomes(output) == "a"
    assert "does not answer; waiting" in capsys.readouterr().err
    with pytest.raises(OctavoError, match=r"Cannot reach.*Timeout"):
        run("abc")


def test_slow_reply_of_a_live_server_is_awaited(run, gateway, monkeypatch):
    def after_many_probes(_):
        enough = time.monotonic() + 1.5 * serving.OUTAGE_SECONDS
        wait_for(lambda: gateway.probes > 3 and time.monotonic() > enough)
        return 200

    monkeypatch.setattr(serving, "PROBE_SECONDS", 0.02)
    monkeypatch.setattr(serving, "OUTAGE_SECONDS", 1.5)
    gateway.answer = after_many_probes
    assert run("a") == BatchTotals(succeeded=1)
    assert gateway.prompts == ["a"]


@pytest.mark.parametrize("status", [502, 503, 504, None])
def test_outage_is_waited_out(run, gateway, status):
    gateway.answer = lambda _: status if len(gateway.prompts) < 12 else 200
    assert run("abc") == BatchTotals(succeeded=3)


@pytest.mark.parametrize("status", [503, 504, None])
def test_outage_that_lasts_fails_no_line(run, gateway, output, impatient, status):
    gateway.answer = lambda body: 200 if body["prompt"] == "a" else status
    with pytest.raises(OctavoError, match=r"stopped serving.*resume"):
        run("abc", concurrency=1)
    assert outcomes(output) == "a"
    gateway.answer = lambda _: 200
    assert run("abc") == BatchTotals(succeeded=3, skipped=1)


@pytest.mark.parametrize("status", [503, 504, None])
def test_line_that_alone_keeps_failing_does_not_block_the_file(
    run, gateway, output, impatient, status
):
    gateway.answer = failing("a", status)
    assert run("abc", concurrency=1) == BatchTotals(succeeded=2, failed=1)
    assert outcomes(output) == "Abc"


def test_lost_model_does_not_block_the_lines_of_another(run, gateway, output, impatient):
    gateway.answer = lambda body: 503 if body["model"] == "lost" else 200
    run("ab", {"a": "lost", "b": "served"}, concurrency=1)
    assert outcomes(output) == "Ab"


@pytest.mark.parametrize(
    ("header", "least"),
    [
        (lambda: "0.4", 0.4),
        (lambda: formatdate(time.time() + 1.4, usegmt=True), 0.3),
        (lambda: "nan", 0),
    ],
    ids=["seconds", "date", "nonsense"],
)
def test_refusal_is_explained_once_and_its_retry_after_is_kept(run, gateway, capsys, header, least):
    times = []

    def full_at_first(_):
        times.append(time.monotonic())
        return {1: (429, [("Retry-After", header())]), 2: 429}.get(len(times), 200)

    gateway.answer = full_at_first
    assert run("a") == BatchTotals(succeeded=1)
    assert times[1] - times[0] >= least
    said = capsys.readouterr().err
    assert said.count(r"Line 1 got status 429 'no room [for] you\x1b'; trying again in") == 1
    assert "━" not in said and "\r" not in said


def test_failed_lines_are_retried_in_place_only_when_asked(run, gateway, output):
    gateway.answer = failing("bde")
    run("abcde")
    output.chmod(0o600)
    gateway.answer, gateway.prompts = failing("d"), []
    assert run("abcde") == BatchTotals(succeeded=2, failed=3, skipped=5)
    assert run("abcdef", retry_failed=True) == BatchTotals(succeeded=5, failed=1, skipped=2)
    assert (outcomes(output), sorted(gateway.prompts)) == ("abcDef", list("bdef"))
    assert output.stat().st_mode & 0o777 == 0o600
    assert {file.name for file in output.parent.iterdir()} == {"in.jsonl", "out.jsonl"}


def test_output_of_the_last_release_resumes_and_is_retried(run, gateway, output):
    output.write_text(RELEASED_OUTPUT)
    assert run("abc", retry_failed=True) == BatchTotals(succeeded=3, skipped=1)
    assert outcomes(output) == "abc"
    assert output.read_text().splitlines()[0] == RELEASED_OUTPUT.splitlines()[0]


def test_users_own_file_beside_the_output_is_left_alone(run, gateway, output):
    (own := output.with_name("out.jsonl.retried")).write_text("mine")
    gateway.answer = failing("a")
    run("a")
    run("a", retry_failed=True)
    assert own.read_text() == "mine"


def test_merge_that_fills_the_disk_gives_the_room_back(run, gateway, output, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    gateway.answer = failing("b")
    run("abc")
    gateway.answer = lambda _: 200
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        with pytest.raises(OctavoError, match="No space left"):
            run("abc", retry_failed=True)
    assert (outcomes(output), len(list(output.parent.iterdir()))) == ("aBc", 3)
    assert run("abc") == BatchTotals(succeeded=3, skipped=3)


def test_journal_left_from_another_output_replaces_no_success(run, gateway, output):
    gateway.answer = failing("a")
    run("ab")
    errors = output.read_bytes()
    gateway.answer = lambda _: 200
    run("ab", overwrite=True)
    output.with_name("out.jsonl.octavo-journal").write_bytes(errors)
    assert run("ab") == BatchTotals(succeeded=2, skipped=2)


def test_retry_that_is_killed_loses_nothing(run, gateway, source, output):
    gateway.answer = failing("bcd")
    run("abcde")
    before, journal = output.read_bytes(), output.with_name("out.jsonl.octavo-journal")
    gateway.answer = lambda body: gateway.over.wait() and None if body["prompt"] == "c" else 200
    gateway.prompts = []
    command = [*OCTAVO, "run-batch", "-i", source("abcde"), "-o", output, "--url", gateway.url]
    with subprocess.Popen([*command, "--retry-failed", "--concurrency", "1"]) as retry:
        try:
            wait_for(lambda: gateway.prompts == ["b", "c"])
        finally:
            retry.kill()
    assert output.read_bytes() == before
    with journal.open("ab") as file:
        file.write(before.splitlines()[2][:-9])  # as if it had died amid a write
    gateway.answer, gateway.prompts = lambda _: 200, []
    ended = subprocess.run([*command, "--fail-on-error"], timeout=PATIENCE)
    assert (ended.returncode, outcomes(output), gateway.prompts) == (3, "abCDe", [])
    assert run("abcde", retry_failed=True) == BatchTotals(succeeded=5, skipped=3)
    assert (outcomes(output), journal.exists()) == ("abcde", False)

"""--api-keys-file in real processes, and a list of prompts against a real scheduler's queue."""

import httpx2
import pytest

from tests.fleet.router_processes import CONNECTIONS, by_process
from tests.support.dummy_model import DUMMY, write_dummy_model
from tests.support.services import PATIENCE, wait_for

pytestmark = pytest.mark.slow


def post(service, secret="none", **more):
    """On a connection of its own, so any process may answer."""
    body = {"prompt": [1, 2], "max_tokens": 3, "ignore_eos": True} | more
    url, headers = f"{service.http_url}/v1/completions", {"x-api-key": secret}
    return httpx2.post(url, json=body, headers=headers, timeout=PATIENCE, verify=False)


def test_every_process_of_serve_reloads_and_they_share_a_keys_rate(cluster, tmp_path):
    (path := tmp_path / "my keys.yaml").write_text("keys: [{name: old, key: sk-old}]\n")
    server = cluster.serve(
        write_dummy_model(tmp_path),
        api_keys_file=path,
        api_key="sk-flag",
        api_server_count=2,
        **DUMMY,
    )
    wait_for(lambda: "Octavo is serving" in server.ready().log)
    statuses = [post(server, each).status_code for each in ("sk-old", "sk-flag", "sk-new")]
    assert statuses == [200, 200, 401]

    path.write_text("keys: [{name: new, key: sk-new, tokens_per_minute: 10}]\n")
    wait_for(lambda: server.log.count("Loaded 1 API key") == 4)
    assert post(server, "sk-old").status_code == 401
    assert post(server, "sk-new", max_tokens=200).is_success  # 19 minutes of debt, in one process

    def refused_by_both():
        # Too large ever to run, so a process that has yet to hear of the debt adds none of its own.
        replies = [post(server, "sk-new", prompt=[1] * 11) for _ in range(CONNECTIONS)]
        return {reply.status_code for reply in replies} == {429}

    wait_for(refused_by_both)
    assert sum(by_process(server, "octavo:key_generation_tokens_total").values()) == 206

    path.write_text("keys: [{name: new, key: sk-new, weight: heavy}]\n")
    wait_for(lambda: by_process(server, "octavo:api_keys_file_ok") == {"0": 0, "1": 0})
    assert "weight must be a number" in server.log
    assert "sk-" not in server.log and "Traceback" not in server.log


def test_broken_file_stops_a_router_with_its_place(cluster, tmp_path):
    (path := tmp_path / "keys.yaml").write_text("keys:\n  - sk-secret\n")
    router = cluster.router([], api_keys_file=path)
    assert router.wait() == 1
    assert f"Error: Cannot use --api-keys-file {path}: line 2, column 5" in router.log
    assert "sk-secret" not in router.log and "Traceback" not in router.log


@pytest.mark.parametrize("stream", [False, True])
def test_list_of_prompts_that_is_longer_than_the_queue_is_served(cluster, stream):
    scheduler = cluster.scheduler(max_queued_requests=2)
    cluster.fake_worker(scheduler, b"", replicas=1, max_num_seqs=2, step_seconds=0.01)
    router = cluster.router(scheduler).ready()
    reply = post(router, prompt=[[n] for n in range(1, 41)], max_tokens=8, stream=stream)
    assert reply.text.count('"finish_reason":"length"') == 40
    assert "Overloaded" not in router.log

"""Adapters that peft trained, through real routers, schedulers and workers and OpenAI's client."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx2
import pytest

from octavo import Client
from tests.fleet.real_workers import WORKER, small_model
from tests.support.adapters import ADAPTER_WEIGHTS, edit_adapter_config, peft_tokens, train_adapter
from tests.support.openai_api import sdk
from tests.support.services import PATIENCE, Cluster, free_port, wait_for

pytestmark = pytest.mark.slow

PROMPT = list(range(1000, 1040))  # two full blocks
TOKENS = 64
NAMES = [f"tune-{number}" for number in range(8)]
KEYS = "keys: [{name: ops, key: admin, admin: true}, {name: team, key: plain}]"


class Fleet:
    """Two routers. The second worker's scheduler is not started, so it joins when a test says."""

    def __init__(self, cluster):
        self.cluster, self.allowed = cluster, cluster.folder / "adapters"
        model = small_model(cluster)
        folders = {name: self.allowed / name for name in (*NAMES, "newer")}
        folders["at-start"] = cluster.folder / "elsewhere"
        for seed, folder in enumerate(folders.values()):
            train_adapter(model, folder, seed=seed, r=2 + seed % 3)
        (keys := cluster.folder / "keys.yaml").write_text(KEYS)
        self.late_port = free_port()
        addresses = [cluster.scheduler().grpc_address, f"127.0.0.1:{self.late_port}"]
        self.routers = [
            cluster.router(addresses, api_keys_file=keys, replica_timeout=PATIENCE)
            for _ in range(2)
        ]
        lora = {"enable_lora": True, "max_loras": 2, "allowed_lora_sources": self.allowed}
        lora |= {"lora_modules": f"at-start={folders['at-start']}", "served_model_name": "base"}
        self.workers = [cluster.worker(model, each, **lora, **WORKER) for each in addresses]
        self.expected = {
            name: peft_tokens(model, folder, [PROMPT], TOKENS)[0]
            for name, folder in (folders | {"base": None}).items()
        }
        assert len(set(map(tuple, self.expected.values()))) == len(self.expected)
        for router in self.routers:
            router.ready()
        for name in NAMES:
            self.load(name, folders[name]).raise_for_status()
        wait_for(lambda: self.names() == {"base", "at-start", *NAMES})

    def load(self, name, path, **more):
        """Through the first router. All else goes through the second."""
        return httpx2.post(
            f"{self.routers[0].http_url}/v1/load_lora_adapter",
            json={"lora_name": name, "lora_path": str(path), **more},
            headers={"x-api-key": "admin"},
            timeout=PATIENCE,
        )

    def names(self):
        return {each.id for each in sdk(self.routers[1], "plain").models.list()}

    def stream(self, name, began=None):
        """The tokens, the receipt and the count of cached tokens."""
        chunks = sdk(self.routers[1], "plain").completions.create(
            model=name,
            prompt=PROMPT,
            max_tokens=TOKENS,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True, "return_token_ids": True},
        )
        tokens = []
        for chunk in chunks:
            assert chunk.model == name
            for choice in chunk.choices:
                tokens += choice.token_ids
            if began:
                began.set()
        return tokens, choice.receipt, chunk.usage.prompt_tokens_details.cached_tokens


@pytest.fixture(scope="module")
def fleet():
    with Cluster() as cluster:
        yield Fleet(cluster)
        cluster.assert_no_traceback()


def test_adapters_loaded_through_one_router_give_pefts_tokens_through_another(fleet):
    names = ["base", "at-start", *NAMES]
    expected = [fleet.expected[name] for name in names]
    assert [fleet.stream(name)[0] for name in names] == expected
    with ThreadPoolExecutor(len(names)) as threads:  # more than there are slots
        assert [tokens for tokens, *_ in threads.map(fleet.stream, names)] == expected


def test_a_refused_replacement_says_why_and_leaves_the_old_adapter_serving(fleet):
    shutil.copytree(fleet.allowed / "newer", dora := fleet.allowed / "dora")
    edit_adapter_config(dora, use_dora=True)
    for path, status, reason in [
        (fleet.allowed / ".." / "elsewhere", 403, "--allowed-lora-sources"),
        (fleet.allowed / "absent", 404, "is not a folder"),
        (dora, 400, "use_dora"),
    ]:
        response = fleet.load(NAMES[0], path, load_inplace=True)
        assert response.status_code == status and reason in response.json()["error"]["message"]
    assert fleet.stream(NAMES[0])[0] == fleet.expected[NAMES[0]]


def test_an_adapter_over_the_size_limit_is_refused_unread(fleet):
    shutil.copytree(fleet.allowed / "newer", huge := fleet.allowed / "huge")
    os.truncate(huge / ADAPTER_WEIGHTS, 16 * 2**30 + 1)  # sparse, so it takes no disk
    response = fleet.load("huge", huge)
    assert response.status_code == 400
    assert "17,179,869,185 bytes, and the limit is 17,179,869,184" in response.text
    assert "huge" not in fleet.names()
    assert fleet.stream(NAMES[0])[0] == fleet.expected[NAMES[0]]


def test_streams_of_a_killed_worker_finish_on_a_replica_that_joins_later(fleet):
    began = Event()
    with ThreadPoolExecutor(len(NAMES)) as threads:
        streams = [threads.submit(fleet.stream, name, began=began) for name in NAMES]
        assert began.wait(PATIENCE)
        fleet.workers[0].kill()
        fleet.cluster.scheduler(grpc_port=fleet.late_port)
        tokens, receipts, _ = zip(*(each.result() for each in streams), strict=True)
    assert list(tokens) == [fleet.expected[name] for name in NAMES]
    assert [each["adapter"] for each in receipts] == NAMES
    assert any(each["migrations"] for each in receipts)


def test_a_replacement_gives_the_new_tokens_and_finds_none_of_the_old_cache(fleet):
    name, folder = NAMES[1], fleet.allowed / NAMES[1]
    fleet.stream(name)
    _, before, cached = fleet.stream(name)
    assert cached == 32
    shutil.copytree(fleet.allowed / "newer", folder, dirs_exist_ok=True)
    assert fleet.stream(name)[0] == fleet.expected[name]  # the files were read at the load
    with Client(fleet.routers[1].grpc_address, api_key="admin") as client:
        loaded = client.load_lora_adapter(name, folder, load_inplace=True)
    fleet.expected[name] = fleet.expected["newer"]
    tokens, after, cached = fleet.stream(name)
    assert (tokens, cached) == (fleet.expected[name], 0)
    assert before["system_fingerprint"] != after["system_fingerprint"] == loaded.identity

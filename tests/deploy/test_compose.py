"""What `docker-compose config` makes of the Compose files. test_processes.py runs them."""

from pathlib import Path

import pytest

from octavo_core.settings.service import ServiceSettings
from tests.deploy.compose import configure
from tests.deploy.dockerfile import image

OURS = ("router", "scheduler", "worker")


@pytest.fixture(scope="module")
def services():
    return configure()


def test_only_the_router_is_published_and_only_on_loopback(services):
    published = {
        (name, port["host_ip"], port["published"], port["target"])
        for name, service in services.items()
        for port in service.get("ports", ())
    }
    assert published == {
        ("router", "127.0.0.1", "8000", 8000),
        ("router", "127.0.0.1", "50051", 50051),
    }


def test_two_workers_share_a_cache_and_can_be_scaled(services):
    worker = services["worker"]
    assert worker["deploy"]["replicas"] == 2
    assert not worker.keys() & {"container_name", "hostname", "ports", "network_mode"}
    [volume] = [each for each in worker["volumes"] if each["source"] == "models"]
    assert volume["type"] == "volume"
    for cache in ("HF_HOME", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"):
        assert Path(image("worker").env[cache]).is_relative_to(volume["target"])
    assert int(worker["shm_size"]) >= 2**30


def test_only_workers_get_the_image_with_torch(services):
    targets = {name: services[name]["build"]["target"] for name in OURS}
    assert targets == {"router": "core", "scheduler": "core", "worker": "worker"}
    for name in OURS:
        build = services[name]["build"]
        assert Path(build["context"], build["dockerfile"]).is_file()


def test_services_stop_from_the_front_and_have_time_to_drain(services):
    for name, needs in [("router", "worker"), ("worker", "scheduler"), ("scheduler", "redis")]:
        # To wait for health would leave the router down while a model loads.
        assert services[name]["depends_on"][needs]["condition"] == "service_started"
        grace = int(services[name]["stop_grace_period"].removesuffix("s"))
        assert grace > ServiceSettings().drain_timeout


def test_no_limit_is_raised_that_a_rootless_engine_could_not_grant(services):
    assert not any("ulimits" in service for service in services.values())
    for variables, memlock in [({}, -1), ({"WORKER_MEMLOCK": "8388608"}, 8388608)]:
        worker = configure("docker-compose.gpu.yml", **variables)["worker"]
        assert worker["ulimits"] == {"memlock": memlock}


def test_each_secret_reaches_only_the_services_that_use_it():
    wanted = {
        "OCTAVO_API_KEY": {"router"},
        "HF_TOKEN": {"worker"},
        "OCTAVO_INTERNAL_TOKEN": set(OURS),
        "REDIS_PASSWORD": {"router", "scheduler", "redis"},
    }
    services = configure(**{name: f"value-of-{name}" for name in wanted})
    for name, users in wanted.items():
        assert {key for key, each in services.items() if f"value-of-{name}" in str(each)} == users
    assert "local-only" not in str(services)


def test_the_gpu_override_gives_one_replica_its_gpus_and_a_cuda_build():
    variables = {"WORKER_GPUS": "4", "TORCH_INDEX_URL": "file:///cpu-wheels"}
    plain, gpu = configure(**variables), configure("docker-compose.gpu.yml", **variables)
    assert plain.pop("worker")["build"]["args"] == {"TORCH_INDEX_URL": "file:///cpu-wheels"}
    worker = gpu.pop("worker")
    assert gpu == plain
    assert worker["build"]["args"] == {"TORCH_INDEX_URL": ""}
    # Compose names the CPU's image octavo-worker.
    assert (worker["image"], worker["pull_policy"]) == ("octavo-worker-cuda", "build")
    assert worker["deploy"]["replicas"] == 1
    assert worker["deploy"]["resources"]["reservations"]["devices"] == [
        {"driver": "nvidia", "count": 4, "capabilities": ["gpu"]}
    ]
    assert worker["environment"]["OCTAVO_DEVICE"] == "cuda"
    assert worker["environment"]["OCTAVO_TENSOR_PARALLEL_SIZE"] == "4"


def test_the_gpus_can_be_attention_ranks():
    sizes = {"WORKER_GPUS": "8", "WORKER_TENSOR_SIZE": "2", "WORKER_ATTENTION_SIZE": "4"}
    worker = configure("docker-compose.gpu.yml", **sizes)["worker"]
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 8
    assert worker["environment"]["OCTAVO_TENSOR_PARALLEL_SIZE"] == "2"
    assert worker["environment"]["OCTAVO_DATA_PARALLEL_ATTENTION_SIZE"] == "4"


def test_the_tiers_are_off_until_they_are_given_sizes(services):
    names = [f"OCTAVO_KV_{each}" for each in ("OFFLOADING_SIZE", "DISK_SIZE", "DISK_PATH")]
    assert [services["worker"]["environment"][each] for each in names] == ["0", "", ""]
    worker = configure(WORKER_KV_HOST_GIB="2", WORKER_KV_DISK_GIB="30")["worker"]
    [volume] = [each for each in worker["volumes"] if each["source"] == "kv"]
    assert [worker["environment"][each] for each in names] == ["2", "30", volume["target"]]


def test_the_split_adds_a_worker_that_differs_only_in_its_role():
    services = configure("docker-compose.split.yml", OCTAVO_MODEL="acme/a", WORKER_KV_DISK_GIB="1")
    worker, prefill = services["worker"], services["prefill"]
    roles = [each["environment"].pop("OCTAVO_ROLE") for each in (worker, prefill)]
    assert roles == ["decode", "prefill"]
    assert [each["deploy"].pop("replicas") for each in (worker, prefill)] == [2, 1]
    assert worker == prefill
    assert set(services["router"]["depends_on"]) == {"worker", "prefill"}

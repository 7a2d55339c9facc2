"""Where the chart's pods may go, what they ask for, and where they keep models."""

import pytest
import typer

from octavo.cli.main import build_app
from tests.deploy.chart import (
    alone,
    container,
    of_kind,
    pods,
    render,
    selects,
    variables,
    volume_at,
)
from tests.deploy.examples import NODES

DISK = {"ephemeral-storage": "20Gi"}


def worker_pod(**worker):
    return pods(alone("worker", worker=worker))["worker"]


def test_a_service_prefers_nodes_and_zones_without_its_own_pods():
    found = pods(render())
    for name in ("router", "scheduler", "worker"):
        [(strength, terms)] = found[name]["spec"]["affinity"]["podAntiAffinity"].items()
        assert strength.startswith("preferred")  # or one node could not hold the chart
        assert {
            term["topologyKey"]: [
                k for k, pod in found.items() if selects(term["labelSelector"], pod)
            ]
            for term in (each["podAffinityTerm"] for each in terms)
        } == {"kubernetes.io/hostname": [name], "topology.kubernetes.io/zone": [name]}


def test_spreading_gives_way_to_the_values_and_to_a_replica_across_nodes():
    nodes = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}}
    found = pods(render(router={"spread": False}, scheduler={"affinity": nodes}, **NODES))
    assert "affinity" not in found["router"]["spec"].keys() | found["worker"]["spec"].keys()
    assert set(found["scheduler"]["spec"]["affinity"]) == {"nodeAffinity", "podAntiAffinity"}


def test_a_worker_is_told_its_attention_ranks():
    pod = worker_pod(dataParallelAttentionSize=8)
    assert variables(pod)["OCTAVO_DATA_PARALLEL_ATTENTION_SIZE"] == "8"


def test_only_workers_that_use_gpus_tolerate_their_taint():
    taint = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
    found = {name: pod["spec"].get("tolerations") for name, pod in pods(render()).items()}
    assert found == {"worker": [taint], "router": None, "scheduler": None, "redis": None}
    assert not worker_pod(device="cpu")["spec"].get("tolerations")
    assert not worker_pod(tolerations=[])["spec"].get("tolerations")


@pytest.mark.parametrize(
    ("worker", "requests", "limits"),
    [
        ({}, {"cpu": "2", "memory": "8Gi"} | DISK, {"nvidia.com/gpu": 1}),
        ({"device": "cpu", "cacheClaim": "mine"}, {"cpu": "2", "memory": "8Gi"}, None),
        (
            {"tensorParallelSize": 8, "pipelineParallelSize": 3, "nodes": 6},
            {"cpu": "8", "memory": "32Gi"} | DISK,
            {"nvidia.com/gpu": 4},
        ),
        (
            {"tensorParallelSize": 2, "dataParallelAttentionSize": 8, "nodes": 4},
            {"cpu": "8", "memory": "32Gi"} | DISK,
            {"nvidia.com/gpu": 4},
        ),
        (
            {"tensorParallelSize": 3, "requestsPerRank": {"cpu": "1500m", "memory": "1.5Gi"}},
            {"cpu": "4500m", "memory": "4.5Gi"} | DISK,
            {"nvidia.com/gpu": 3},
        ),
        (
            {"tensorParallelSize": 2, "model": "/models/a", "resources": {"requests": {"cpu": 1}}},
            {"cpu": 1, "memory": "16Gi"},
            {"nvidia.com/gpu": 2},
        ),
        ({"device": "cpu", "resources": None}, None, None),
        ({"device": "cpu", "resources": {"requests": None}}, None, None),
        (
            {"device": "cpu", "resources": {"requests": {"cpu": None}}},
            {"memory": "8Gi"} | DISK,
            None,
        ),
        (  # The API server refuses a request above its limit.
            {"tensorParallelSize": 2, "resources": {"limits": {"cpu": "4500m", "memory": "17G"}}},
            {"cpu": "4", "memory": "17G"} | DISK,
            {"nvidia.com/gpu": 2, "cpu": "4500m", "memory": "17G"},
        ),
        (
            {"gpuResource": "nvidia.com/mig-3g.40gb", "resources": {"limits": {"memory": "9Gi"}}},
            {"cpu": "2", "memory": "8Gi"} | DISK,
            {"nvidia.com/mig-3g.40gb": 1, "memory": "9Gi"},
        ),
    ],
)
def test_a_workers_resources_follow_its_ranks(worker, requests, limits):
    resources = container(worker_pod(**worker))["resources"]
    assert (resources.get("requests"), resources.get("limits")) == (requests, limits)


def test_the_download_job_fetches_the_workers_model_into_their_cache_without_a_gpu():
    worker = {"args": ["--revision=v2"], "hubTokenSecret": "hub", "nodeSelector": {"pool": "gpu"}}
    objects = render(worker=worker | {"cache": {"claim": "shared", "prefetch": True}})
    [job], [claim] = of_kind(objects, "Job"), of_kind(objects, "PersistentVolumeClaim")
    pod, served = job["spec"]["template"], pods(objects)["worker"]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    for each in (pod, served):
        assert volume_at(each, "/cache")["persistentVolumeClaim"]["claimName"] == "octavo-cache"
    assert variables(pod) == {key: variables(served)[key] for key in ("OCTAVO_MODEL", "HF_TOKEN")}
    assert pod["spec"]["nodeSelector"] == {"pool": "gpu"}
    assert "limits" not in container(pod)["resources"]
    assert container(pod)["args"] == ["download", "--revision=v2"]
    commands = typer.main.get_command(build_app()).commands
    flags = {name: [each.opts for each in commands[name].params] for name in ("download", "worker")}
    assert flags["download"] == flags["worker"]

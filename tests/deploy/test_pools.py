"""Pools of workers, and their KV tiers and ports. test_processes.py runs them."""

import kubernetes_validate
import pytest
import typer

from octavo.cli.main import build_app
from tests.deploy.chart import (
    Refused,
    alone,
    container,
    of_kind,
    open_ports,
    pods,
    render,
    selects,
    variables,
    volume_at,
)
from tests.deploy.examples import AUTOSCALED, KEDA, SPLIT, TIERS

POOLS = {
    "prefill": {"role": "prefill", "replicas": 0, "kv": {"diskGiB": 0, "hostGiB": 0.5}},
    "wide": {"nodes": 2, "dataParallelAttentionSize": 2, "kv": {"diskClaim": {"size": "1Ti"}}},
    "quiet": {"kv": {"serve": False, "diskVolume": {"hostPath": {"path": "/nvme"}}}},
    "off": {"enabled": False},
}
WORKER = TIERS | {"role": "decode", "replicas": 3, "tensorParallelSize": 2, "pools": POOLS}


def workloads(objects):
    """The workers' Deployments and StatefulSets, by pool."""
    return {
        labels["app.kubernetes.io/instance"].partition(".")[2]: each
        for each in of_kind(objects, "Deployment", "StatefulSet")
        if (labels := each["metadata"]["labels"])["app.kubernetes.io/component"] == "worker"
    }


@pytest.fixture(scope="module")
def objects():
    return render(worker=WORKER, monitoring={"serviceMonitor": {"enabled": True}})


@pytest.fixture(scope="module")
def found(objects):
    return {pool: each["spec"]["template"] for pool, each in workloads(objects).items()}


def test_a_pool_has_the_workers_values_under_its_own(objects, found):
    assert {pool: variables(pod)["OCTAVO_ROLE"] for pool, pod in found.items()} == {
        "": "decode",
        "prefill": "prefill",
        "wide": "decode",
        "quiet": "decode",
    }
    assert {variables(pod)["OCTAVO_TENSOR_PARALLEL_SIZE"] for pod in found.values()} == {"2"}
    sizes = {pool: each["spec"]["replicas"] for pool, each in workloads(objects).items()}
    assert sizes == {"": 3, "prefill": 0, "quiet": 3, "wide": 2}
    assert len(of_kind(objects, "StatefulSet")) == 3


def test_pools_have_valid_objects_and_variables(objects, found):
    assert len({(each["kind"], each["metadata"]["name"]) for each in objects}) == len(objects)
    for each in [*workloads(objects).values(), *of_kind(objects, "PersistentVolumeClaim")]:
        kubernetes_validate.validate(each, kubernetes_validate.utils.latest_version(), strict=True)
    worker = typer.main.get_command(build_app()).commands["worker"]
    for pod in found.values():
        assert set(variables(pod)) <= {parameter.envvar for parameter in worker.params}


def test_no_selector_finds_the_pods_of_another_pool(objects, found):
    for each in of_kind(objects, "Deployment", "Service", "PodDisruptionBudget", "NetworkPolicy"):
        labels, spec = each["metadata"]["labels"], each["spec"]
        if labels["app.kubernetes.io/component"] == "worker":
            selector = spec.get("podSelector") or spec["selector"]
            selector = {"matchLabels": selector} if each["kind"] == "Service" else selector
            own = labels["app.kubernetes.io/instance"].partition(".")[2]
            assert [pool for pool, pod in found.items() if selects(selector, pod)] == [own]
    scraped = [
        service["metadata"]["name"]
        for monitor in of_kind(objects, "ServiceMonitor")
        for service in of_kind(objects, "Service")
        if selects(monitor["spec"]["selector"], service)
        and monitor["spec"]["endpoints"][0]["port"] in {p["name"] for p in service["spec"]["ports"]}
    ]
    assert len(scraped) == len(set(scraped)) == 2 + len(found)


def test_a_pod_requests_its_share_of_the_tiers(found):
    def gibibytes(pod, resource):
        amount = container(pod)["resources"]["requests"][resource]
        return float(amount[:-2]) / {"Mi": 1024, "Gi": 1}[amount[-2:]]

    # Two ranks of 8 GiB each, and 20 GiB for the model's files.
    assert {
        pool: (gibibytes(pod, "memory"), gibibytes(pod, "ephemeral-storage"))
        for pool, pod in found.items()
    } == {"": (48, 220), "prefill": (16.5, 20), "wide": (32, 20), "quiet": (48, 20)}


@pytest.mark.parametrize(("device", "memory"), [("cuda", "20480Mi"), ("cpu", "17408Mi")])
def test_a_pod_with_only_a_disk_tier_requests_a_buffer_for_each_rank(device, memory):
    worker = {"device": device, "tensorParallelSize": 4, "nodes": 2, "kv": {"diskGiB": 1}}
    pod = workloads(render(worker=worker))[""]["spec"]["template"]
    assert container(pod)["resources"]["requests"]["memory"] == memory


def test_the_disk_tier_is_on_the_volume_that_the_values_choose(objects, found):
    [claim] = of_kind(objects, "PersistentVolumeClaim")
    assert {
        pool: volume_at(pod, path)
        for pool, pod in found.items()
        if (path := variables(pod).get("OCTAVO_KV_DISK_PATH"))
    } == {
        "": {"name": "kv", "emptyDir": {}},
        "wide": {"name": "kv", "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}},
        "quiet": {"name": "kv", "hostPath": {"path": "/nvme"}},
    }


def test_only_the_fleets_workers_reach_the_port_of_each_rank(objects, found):
    target = found["prefill"]
    numbers = {port["name"]: port["containerPort"] for port in container(target)["ports"]}
    first = int(variables(target)["OCTAVO_KV_PORT"])
    for source in found.values():
        assert {numbers[name] for name in open_ports(objects, source, target)} == {first, first + 1}
        assert not open_ports(objects, source, found["quiet"])
    assert variables(found["quiet"])["OCTAVO_KV_SERVE"] == "off"
    for stranger in (pods(objects)["router"], pods(alone("worker"))["worker"]):
        assert not open_ports(objects, stranger, target)


def test_a_model_is_expected_at_zero_only_if_no_pool_stays():
    def expected(worker):
        return variables(pods(render(worker=worker))["router"]).get("OCTAVO_EXPECTED_MODELS")

    assert expected(SPLIT | KEDA | {"model": "acme/a"}) == "acme/a"
    assert not expected({"pools": {"prefill": KEDA | {"role": "prefill"}}})


def pool(**values):
    return {"worker": {"pools": {"more": values}}}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"worker": {"role": "encode"}}, "worker.role"),
        (pool(kv={"hostGiB": "8Gi"}), "more.kv.hostGiB"),
        (pool(replica=2), "'replica' not allowed|property replica is not allowed"),
        (pool(model="acme/b"), "worker.pools.more cannot set model"),
        ({"worker": {"pools": {"No_Name": {}}}}, "cannot start the names of a pool"),
        (pool(nodes=2), "worker.pools.more.nodes, 2, must divide"),
        (pool(args=["--role=prefill"]), "Set worker.role .* in worker.pools.more.args"),
        (pool(role="prefill", tensorParallelSize=2), "No decoder could use the KV"),
        (pool(role="prefill", kv={"serve": False}), "needs kv.serve=true"),
        (pool(role="prefill") | {"internal": {"tlsSecret": "a"}}, "set internal.rankTlsSecret"),
        (pool(**AUTOSCALED), "worker.pools.more.autoscaling.perModel=true"),
        ({"worker": KEDA | {"pools": {"more": {}}}}, "would both scale"),
        (pool(**TIERS, resources={"limits": {"memory": "32Gi"}}), "must be above the 32768Mi"),
        (pool(kv={"diskVolume": {"emptyDir": {}}, "diskClaim": {"size": "1Gi"}}), "only one of"),
        (pool(kv={"diskGiB": 8, "diskClaim": {"size": "4Gi"}}), "must hold"),
        (pool(replicas=3, kv={"diskGiB": 8, "diskClaim": {"size": "16Gi"}}), r"replica \(3\)"),
    ],
)
def test_a_mistake_in_a_pool_is_refused_by_name(values, complaint):
    with pytest.raises(Refused, match=complaint):
        render(**values)

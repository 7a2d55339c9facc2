"""Helm against Kubernetes' real control plane, with this chart and with that of 0.1.0."""

from contextlib import closing

import pytest

from tests.deploy.chart import CHART, Refused, container, secrets, variables, volume_at
from tests.deploy.control_plane import ControlPlane
from tests.deploy.examples import AUTOSCALED, EVERYTHING, NODES, RELEASED, SPLIT
from tests.support.release import unpack_release
from tests.support.services import Cluster, wait_for

pytestmark = pytest.mark.slow

CLIENT_SIDE = "--server-side=false"  # all that Helm 3 has, and kept for a release that it made
OFF = {"enabled": False}


@pytest.fixture(scope="module")
def plane():
    with Cluster() as cluster:
        started = ControlPlane(cluster)
        with closing(started.api):
            yield started


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder, path = tmp_path_factory.mktemp("released"), "deploy/helm/octavo"
    unpack_release(folder, path)
    return folder / path


def name(thing):
    return thing["metadata"]["name"]


def names(things):
    return {name(each) for each in things}


def size(plane, deployment):
    return plane.get("deployments", deployment)["spec"]["replicas"]


def stored(plane, *secret_names):
    return secrets([plane.get("secrets", each) for each in secret_names])


def images(plane, release):
    return sorted(container(pod)["image"] for pod in plane.find("pods", release))


def fleet_of(tag):
    return [f"octavo-worker:{tag}", *[f"octavo:{tag}"] * 4, "redis:8"]


def scale(plane, deployment, count):
    plane.run("kubectl", "scale", f"deployment/{deployment}", f"--replicas={count}")


def test_install_upgrade_roll_back_and_uninstall(plane):
    notes = plane.install("life", image={"pullPolicy": "Never", "tag": "1"})
    assert "If no GPU is spare" in notes
    plane.roll_out("life")
    assert images(plane, "life") == fleet_of("1")
    first, kept = names(plane.find("pods", "life")), stored(plane, "life-token", "life-redis")

    plane.upgrade("life")
    plane.roll_out("life")
    assert names(plane.find("pods", "life")) == first

    plane.upgrade("life", image={"tag": "2"})
    plane.roll_out("life")
    assert images(plane, "life") == fleet_of("2")

    plane.run("helm", "rollback", "life", "1")
    plane.roll_out("life")
    assert images(plane, "life") == fleet_of("1")
    assert stored(plane, "life-token", "life-redis") == kept

    plane.run("helm", "uninstall", "life")
    wait_for(lambda: not plane.find("pods", "life"), "the pods to go")
    assert names(plane.find("secrets", "life")) == {"life-token"}


@pytest.mark.parametrize("reuse", ["--reuse-values", "--reset-then-reuse-values"])
def test_the_released_chart_upgrades_with_its_values_and_rolls_back(plane, released, reuse):
    release = reuse.removeprefix("--")
    plane.install(release, chart=released, **RELEASED)
    wait_for(lambda: size(plane, f"{release}-router") == 2, "the autoscaler's minimum")
    wait_for(lambda: len(plane.find("pods", release)) == 6, "the pods")
    before = {name(each): each["spec"] for each in plane.find("deployments", release)}
    kept = stored(plane, f"{release}-redis")

    with pytest.raises(Refused, match="speaks internal protocol 1"):
        plane.upgrade(release, reuse)
    plane.upgrade(release, reuse, allowProtocolChange=True)
    plane.roll_out(release)
    for each in plane.find("deployments", release):
        old, new = before[name(each)], each["spec"]
        assert (new["replicas"], new["strategy"]) == (old["replicas"], old["strategy"])
        assert variables(new["template"]) == variables(old["template"])
        assert container(new["template"])["resources"] == container(old["template"])["resources"]
        for setting in ("volumes", "tolerations", "nodeSelector"):
            assert new["template"]["spec"].get(setting) == old["template"]["spec"].get(setting)
    [router, _] = plane.find("pods", release, "router")
    assert container(router)["readinessProbe"]["httpGet"]["path"] == "/health/ready"

    plane.run("helm", "rollback", release, "1")
    after = {name(each): each["spec"] for each in plane.find("deployments", release)}
    assert after == before
    assert stored(plane, f"{release}-redis") == kept


def test_the_released_chart_shows_the_faults_that_the_tests_below_look_for(plane, released):
    plane.install("was", chart=released, worker={"replicas": 4})
    plane.upgrade("was", chart=released, worker=AUTOSCALED)
    assert size(plane, "was-worker") == 1

    scale(plane, "was-scheduler", 3)
    with pytest.raises(Refused, match="conflict"):
        plane.upgrade("was", chart=released)

    plane.run("helm", "uninstall", "was")
    with pytest.raises(Refused, match="invalid ownership"):
        plane.install("was-too", chart=released, fleet="was")


@pytest.mark.parametrize(("release", "options"), [("auto", ()), ("auto-3", (CLIENT_SIDE,))])
def test_enabling_autoscaling_keeps_the_counts_until_the_autoscaler_decides(
    plane, release, options
):
    def sizes():
        return size(plane, f"{release}-worker"), size(plane, f"{release}-router")

    plane.install(release, *options, worker={"replicas": 4}, router={"replicas": 5})
    plane.upgrade(release, worker=AUTOSCALED, router=AUTOSCALED)
    assert sizes() == (4, 5)
    plane.upgrade(release)
    assert sizes() == (4, 5)

    plane.upgrade(release, worker={"autoscaling": {"minReplicas": 6}})
    wait_for(lambda: sizes() == (6, 5), "the autoscaler")
    plane.upgrade(release, image={"tag": "2"})
    plane.upgrade(release, image={"tag": "3"})
    assert sizes() == (6, 5)
    plane.run("helm", "rollback", release)
    assert sizes() == (6, 5)


@pytest.mark.parametrize("options", [(), (CLIENT_SIDE,)])
@pytest.mark.parametrize("first", ["this", "released"])
def test_a_rollback_leaves_alone_what_was_always_autoscaled(plane, released, first, options):
    release = f"{first}-{len(options)}"
    chart = released if first == "released" else CHART
    router = {"autoscaling": {"enabled": True, "minReplicas": 1}}
    plane.install(release, *options, chart=chart, router=router)
    scale(plane, f"{release}-router", 5)  # as the autoscaler would
    plane.upgrade(release, allowProtocolChange=True)
    assert size(plane, f"{release}-router") == 5
    plane.run("helm", "rollback", release)
    assert size(plane, f"{release}-router") == 5


def test_autoscaling_can_be_enabled_in_the_upgrade_from_the_released_chart(plane, released):
    plane.install("both", CLIENT_SIDE, chart=released, worker={"replicas": 4})
    plane.upgrade("both", allowProtocolChange=True, worker=AUTOSCALED)
    assert size(plane, "both-worker") == 4


@pytest.mark.parametrize("count", [0, 3])
def test_an_upgrade_keeps_a_count_set_by_hand_until_the_value_changes(plane, count):
    release = f"hand-{count}"
    plane.install(release)
    scale(plane, f"{release}-worker", count)
    notes = plane.upgrade(release, image={"tag": "2"})
    assert size(plane, f"{release}-worker") == count
    assert f"{release}-worker was scaled by hand and stays at {count}" in notes

    plane.upgrade(release, "--force-conflicts", worker={"replicas": 2})
    assert size(plane, f"{release}-worker") == 2
    plane.upgrade(release, worker={"replicas": 5})
    assert size(plane, f"{release}-worker") == 5
    scale(plane, f"{release}-worker", count)
    plane.run("helm", "rollback", release, "1", "--force-conflicts")
    assert size(plane, f"{release}-worker") == 1


def test_schedulers_move_to_another_release_and_keep_the_token(plane):
    plane.install("whole")
    token = stored(plane, "whole-token")
    plane.upgrade("whole", fleet="whole", scheduler=OFF)
    alone = {"fleet": "whole", "router": OFF, "worker": OFF, "redis": OFF}
    plane.install("part", **alone)
    plane.upgrade("part")
    assert stored(plane, "whole-token") == token

    for release in ("whole", "part"):
        plane.run("helm", "uninstall", release)
    for release in ("third", "whole"):
        plane.install(release, **alone)
        assert stored(plane, "whole-token") == token
        plane.run("helm", "uninstall", release)


def layouts(plane, release, count):
    """Once there are `count` worker pods, each replica's: its pods' nodes, flags and node 0."""

    def settled():
        sets = {each["metadata"]["uid"] for each in plane.find("statefulsets", release)}
        pods = plane.find("pods", release, "worker")
        owned = all(pod["metadata"]["ownerReferences"][0]["uid"] in sets for pod in pods)
        return owned and len(pods) == count and pods

    found = {}
    for pod in wait_for(settled, f"{count} workers"):
        env = variables(pod)
        settings = env["OCTAVO_NNODES"], *container(pod)["args"][1:], env["OCTAVO_MASTER_ADDR"]
        found.setdefault(pod["metadata"]["labels"]["octavo/replica"], set()).add(settings)
    assert all(len(each) == 1 for each in found.values()), "a replica's pods disagree"
    return [settings[:-1] for _, [settings] in sorted(found.items())]


def test_the_pods_of_a_replica_across_nodes_always_agree(plane):
    release, flag = "a-name-of-forty-characters-is-the-limits", "--max-model-len=2048"
    plane.install(release, **NODES)
    assert layouts(plane, release, 4) == [("2",), ("2",)]

    plane.upgrade(release, worker={"args": [flag]})
    layouts(plane, release, 4)
    plane.run("kubectl", "delete", "pod", name(plane.find("pods", release, "worker")[1]))
    assert layouts(plane, release, 4) == [("2", flag), ("2", flag)]

    plane.upgrade(release, worker={"nodes": 4})
    assert layouts(plane, release, 8) == [("4", flag), ("4", flag)]
    plane.run("helm", "rollback", release, "1")
    assert layouts(plane, release, 4) == [("2",), ("2",)]


def load(plane, release):
    """Report every worker ready, and wait until each StatefulSet says so."""

    def loaded():
        for pod in plane.find("pods", release, "worker"):
            plane.report(pod, ready=True)
        sets = plane.find("statefulsets", release)
        return all(s["status"].get("readyReplicas") == s["spec"]["replicas"] for s in sets)

    wait_for(loaded, "the replicas")


def tags(plane, release):
    """For each replica, the image tags of its StatefulSets."""
    found = {}
    for each in plane.find("statefulsets", release):
        pod = each["spec"]["template"]
        tag = container(pod)["image"].partition(":")[2]
        found.setdefault(pod["metadata"]["labels"]["octavo/replica"], []).append(tag)
    return [" ".join(sorted(each)) for _, each in sorted(found.items())]


@pytest.mark.parametrize(
    ("release", "options", "strategy", "steps"),
    [
        ("surge", (), {}, [["1 2", "1"], ["2", "1 2"]]),
        ("in-place", (CLIENT_SIDE,), {"maxSurge": 0, "maxUnavailable": "50%"}, [["2", "1"]]),
    ],
)
def test_replicas_across_nodes_are_replaced_as_the_strategy_allows(
    plane, release, options, strategy, steps
):
    worker = NODES["worker"] | {"strategy": strategy, "cache": {"claim": "perPod"}}
    plane.install(release, *options, image={"pullPolicy": "Never", "tag": "1"}, worker=worker)
    load(plane, release)
    last = sorted(plane.find("pods", release, "worker"), key=name)[-1]
    plane.upgrade(release, image={"tag": "never-loads"})
    for step in steps:
        for _ in range(2):  # the second finds the new replica still loading
            assert "not finished" in plane.upgrade(release, image={"tag": "2"})
            assert tags(plane, release) == step
        load(plane, release)
    assert plane.get("pods", name(last))["metadata"]["uid"] == last["metadata"]["uid"]
    assert "not finished" not in plane.upgrade(release)
    assert tags(plane, release) == ["2", "2"]


def test_released_replicas_across_nodes_serve_until_a_protocol_change_is_allowed(plane, released):
    elsewhere = {"schedulerAddress": "elsewhere:50052", "internal": {"tokenSecret": "token"}}
    plane.install("far", chart=released, scheduler=OFF, **elsewhere, **NODES)
    load(plane, "far")
    for _ in range(2):
        plane.upgrade("far", image={"tag": "2"})
        assert tags(plane, "far") == ["0.1.0 2", "0.1.0"]
    plane.upgrade("far", allowProtocolChange=True)
    assert tags(plane, "far") == ["2", "2"]

    load(plane, "far")
    plane.upgrade("far", image={"tag": "3"})  # which reuses allowProtocolChange
    assert tags(plane, "far") == ["2 3", "2"]


def test_a_new_scheduler_is_published_before_the_next_may_be_evicted(plane):
    def allowed():
        return plane.get("poddisruptionbudgets", "drain-scheduler")["status"]["disruptionsAllowed"]

    def published():
        slices = plane.find("endpointslices", "drain", "scheduler")
        ends = [end for each in slices for end in each["endpoints"] or ()]
        return [end["addresses"] for end in ends if end["conditions"]["ready"]]

    def successors():
        return [p for p in plane.find("pods", "drain", "scheduler") if name(p) not in names(old)]

    plane.install("drain")
    plane.roll_out("drain")
    old = plane.find("pods", "drain", "scheduler")
    wait_for(allowed, "the disruption budget")
    assert plane.evict(old[0])

    [new] = wait_for(successors, "a new scheduler")
    assert container(new)["readinessProbe"]["initialDelaySeconds"] > 30  # DNS caches keep 30 s
    plane.report(new, ready=False, address="192.0.2.7")
    wait_for(lambda: ["192.0.2.7"] in published(), "its address")
    assert not plane.evict(old[1])
    plane.report(new, ready=True)
    wait_for(lambda: plane.evict(old[1]), "the second eviction")


def test_one_job_fills_the_shared_cache_and_another_follows_a_new_model(plane):
    plane.install("shared", worker={"replicas": 2, "cache": {"claim": "shared", "prefetch": True}})
    [job] = wait_for(lambda: plane.find("pods", "shared", "download"), "the job's pod")
    assert volume_at(job, "/cache")["persistentVolumeClaim"] == {"claimName": "shared-cache"}
    first = names(plane.find("jobs", "shared"))
    plane.upgrade("shared", worker={"replicas": 3})
    assert names(plane.find("jobs", "shared")) == first

    plane.upgrade("shared", worker={"model": "Qwen/Qwen3-8B"})
    [job] = plane.find("jobs", "shared")
    assert variables(job["spec"]["template"])["OCTAVO_MODEL"] == "Qwen/Qwen3-8B"
    plane.run("helm", "uninstall", "shared")
    assert names(plane.find("persistentvolumeclaims", "shared")) == {"shared-cache"}


@pytest.mark.parametrize("nodes", [1, 2])
def test_each_pod_can_have_a_claim_of_its_own(plane, nodes):
    release = f"own-{nodes}"
    worker = {"replicas": 2, "nodes": nodes, "tensorParallelSize": 2, "cache": {"claim": "perPod"}}
    plane.install(release, worker=worker)

    def claims():
        return {each for each in names(plane.find("persistentvolumeclaims")) if release in each}

    first = wait_for(lambda: len(claims()) == 2 * nodes and claims(), "the claims")
    plane.upgrade(release)
    assert claims() == first
    plane.run("helm", "uninstall", release)
    wait_for(lambda: not claims(), "the claims to go")


def test_the_api_server_takes_every_option_that_needs_no_operator(plane):
    plane.install("all", **EVERYTHING)
    plane.upgrade("all")
    plane.roll_out("all")
    assert names(plane.find("ingresses", "all")) == {"all-router", "all-router-grpc"}
    assert wait_for(lambda: plane.find("pods", "all", "download"), "the job's pod")


def test_a_pool_comes_and_goes_in_upgrades_that_leave_the_other_workers_alone(plane):
    plane.install("split", worker={"role": "decode"})
    plane.roll_out("split")
    before = names(plane.find("pods", "split"))
    plane.upgrade("split", worker=SPLIT)
    [pod] = wait_for(lambda: plane.find("pods", "split.prefill"), "the pool's pod")
    assert variables(pod)["OCTAVO_ROLE"] == "prefill"
    plane.upgrade("split", worker={"pools": {"prefill": OFF}})
    assert not plane.find("deployments", "split.prefill")
    assert names(plane.find("pods", "split")) == before

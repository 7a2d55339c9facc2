"""The chart's manifests. test_processes.py runs them."""

import json
import re
import shlex
import tomllib

import kubernetes_validate
import pytest
import typer
import yaml

from octavo.cli.main import build_app
from tests.deploy.chart import (
    CHART,
    PRELOADED,
    SERVICES,
    Refused,
    alone,
    container,
    containers,
    helm,
    of_kind,
    open_ports,
    pods,
    render,
    secrets,
    selects,
    variables,
    volume_at,
)
from tests.deploy.examples import (
    AUTOSCALED,
    CLASSES,
    EVERYTHING,
    EXTRAS,
    KEDA,
    NODES,
    PEER,
    PLACEMENT,
    RELEASED,
)
from tests.support.programs import ROOT

METADATA = yaml.safe_load((CHART / "Chart.yaml").read_text())
OLDEST_KUBERNETES = re.search(r"\d+\.\d+", METADATA["kubeVersion"])[0]
OURS = ("router", "scheduler", "worker")

BY_MODEL = {"external": {"metric": {"selector": {"matchLabels": {"model_name": "Qwen/Qwen3-8B"}}}}}
VALUES = {
    "defaults": PRELOADED,
    "released": RELEASED
    | {name: RELEASED[name] | CLASSES for name in SERVICES}
    | {"serviceAccountName": "inference"},
    "everything": EVERYTHING,
    "nodes": PRELOADED | NODES,
}


@pytest.fixture(scope="module")
def releases():
    return {name: render(**values) for name, values in VALUES.items()}


@pytest.mark.parametrize("name", VALUES)
def test_helm_finds_nothing_to_complain_of(name):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=VALUES[name])


def test_the_chart_deploys_this_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert METADATA["appVersion"] == project["version"]


@pytest.mark.parametrize("version", [OLDEST_KUBERNETES, kubernetes_validate.utils.latest_version()])
def test_manifests_fit_the_schemas_of_kubernetes(releases, version):
    distinct = {json.dumps(each) for objects in releases.values() for each in objects}
    for each in distinct:
        kubernetes_validate.validate(json.loads(each), version, strict=True)

    misspelt = json.dumps(of_kind(releases["defaults"], "Deployment")[0]).replace("Probe", "probe")
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(json.loads(misspelt), version, strict=True)


def test_the_examples_in_the_manual_render(monkeypatch):
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs/kubernetes.md").read_text().replace("\\\n", "")
    commands = re.findall(r"^helm install (.*)", page, re.MULTILINE)
    printed = [helm("template", *shlex.split(command)) for command in commands]
    first, second = (pods(filter(None, yaml.safe_load_all(text))) for text in printed)
    assert (set(first), set(second)) == (set(SERVICES), {"worker"})
    for shared in ("OCTAVO_SCHEDULER_ADDRESS", "OCTAVO_INTERNAL_TOKEN"):
        assert variables(second["worker"])[shared] == variables(first["worker"])[shared]

    examples = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert examples
    for values in examples:
        assert render(**yaml.safe_load(values))


def test_every_variable_is_one_that_its_command_reads(releases):
    """A misspelt flag stops a service, but a misspelt variable would pass unnoticed."""
    commands = typer.main.get_command(build_app()).commands
    for objects in releases.values():
        for name in OURS:
            used = {key for key in variables(pods(objects)[name]) if key.startswith("OCTAVO_")}
            assert used <= {parameter.envvar for parameter in commands[name].params}


@pytest.mark.parametrize("service", SERVICES)
def test_each_service_can_be_installed_alone(service):
    objects = alone(service)
    assert {each["metadata"]["labels"]["app.kubernetes.io/component"] for each in objects} == {
        service
    }
    assert list(pods(objects)) == [service]
    assert "OCTAVO_REDIS_URL" not in variables(pods(objects)[service])


def test_every_selector_finds_its_own_pods_and_no_others(releases):
    for objects in releases.values():
        everyone = pods(objects) | {f"other {k}": v for k, v in pods(render("other")).items()}
        for each in of_kind(objects, "Deployment", "Service", "PodDisruptionBudget"):
            selector = each["spec"]["selector"]
            selector = {"matchLabels": selector} if each["kind"] == "Service" else selector
            found = [name for name, pod in everyone.items() if selects(selector, pod)]
            assert found == [each["metadata"]["labels"]["app.kubernetes.io/component"]]


def test_no_service_sets_variables_that_are_also_flags(releases):
    for objects in releases.values():
        assert all(pod["spec"]["enableServiceLinks"] is False for pod in pods(objects).values())


def test_prometheus_is_sent_to_the_port_that_answers_probes(releases):
    for objects in releases.values():
        for pod in map(pods(objects).get, OURS):
            notes, probe = pod["metadata"]["annotations"], container(pod)["livenessProbe"]
            assert notes["prometheus.io/port"] == variables(pod)["OCTAVO_PORT"]
            assert notes["prometheus.io/scheme"].upper() == probe["httpGet"]["scheme"]


def test_ranks_get_shared_memory(releases):
    for objects in releases.values():
        volume = volume_at(pods(objects)["worker"], "/dev/shm")
        assert volume["emptyDir"] == {"medium": "Memory", "sizeLimit": "2Gi"}


def test_a_slow_load_is_given_its_time():
    objects = render(worker={"startupSeconds": 7201})
    probe = container(pods(objects)["worker"])["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] >= 7201
    specs = {each["metadata"]["name"]: each["spec"] for each in of_kind(objects, "Deployment")}
    assert specs["octavo-worker"]["progressDeadlineSeconds"] > 7201


def test_pods_are_not_killed_before_they_have_drained():
    drained = pods(render(**{name: {"drainSeconds": 900} for name in OURS}))
    for name in OURS:
        hook = container(drained[name]).get("lifecycle")
        pause = hook["preStop"]["sleep"]["seconds"] if hook else 0
        assert (pause > 0) == (name == "router")
        assert variables(drained[name])["OCTAVO_DRAIN_TIMEOUT"] == "900"
        assert drained[name]["spec"]["terminationGracePeriodSeconds"] > pause + 900


def test_disruption_budgets_can_be_changed_or_left_out():
    objects = render(router={"maxUnavailable": None}, worker={"maxUnavailable": 0})
    budgets = of_kind(objects, "PodDisruptionBudget")
    assert {each["metadata"]["name"]: each["spec"]["maxUnavailable"] for each in budgets} == {
        "octavo-scheduler": 1,
        "octavo-worker": 0,
    }


def test_pods_run_without_privileges(releases):
    for pod in pods(releases["defaults"]).values():
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
        assert not pod["spec"]["automountServiceAccountToken"]
        assert container(pod)["securityContext"]["readOnlyRootFilesystem"]
        assert container(pod)["securityContext"]["capabilities"] == {"drop": ["ALL"]}


def test_an_autoscaled_workload_leaves_its_size_to_the_autoscaler(releases):
    assert not of_kind(releases["defaults"], "HorizontalPodAutoscaler")
    objects = releases["released"]
    scalers = of_kind(objects, "HorizontalPodAutoscaler")
    unsized = [each for each in of_kind(objects, "Deployment") if "replicas" not in each["spec"]]
    assert (
        {each["spec"]["scaleTargetRef"]["name"] for each in scalers}
        == {each["metadata"]["name"] for each in unsized}
        == {"octavo-router", "octavo-worker"}
    )


def test_an_autoscaler_that_is_off_is_not_checked():
    assert render(worker={"autoscaling": {"metrics": [BY_MODEL]}})


def test_optional_values_reach_the_pods(releases):
    found = pods(releases["released"])
    assert container(found["router"])["image"] == "registry.example/team/octavo:7"
    assert container(found["worker"])["image"] == "registry.example/team/octavo-worker:7"
    for pod in found.values():
        assert pod["metadata"]["annotations"]["team"] == "inference"
        assert pod["spec"]["tolerations"] == PLACEMENT["tolerations"]
        assert pod["spec"]["imagePullSecrets"] == [{"name": "pull"}]
    assert volume_at(found["worker"], "/models") == EXTRAS["volumes"][0]
    assert volume_at(found["worker"], "/cache")["persistentVolumeClaim"]["claimName"] == "downloads"


def test_variables_init_containers_and_objects_of_ones_own_are_added(releases):
    objects = releases["everything"]
    for pod in map(pods(objects).get, OURS):
        assert container(pod)["envFrom"] == [{"secretRef": {"name": "proxy"}}]
        assert pod["spec"]["schedulerName"] == "gang"
        [init] = pod["spec"]["initContainers"]
        assert (init["image"], init["securityContext"]) == (
            "busybox",
            container(pod)["securityContext"],
        )
    assert {"plain", "octavo-extra"} < {each["metadata"]["name"] for each in objects}


def test_each_service_can_have_its_own_tag_and_digest(releases):
    assert {
        name: container(pod)["image"] for name, pod in pods(releases["everything"]).items()
    } == {
        "router": f"registry.example/octavo:{METADATA['appVersion']}",
        "scheduler": f"registry.example/octavo:{METADATA['appVersion']}",
        "worker": "registry.example/octavo-worker:8@sha256:" + "ab" * 32,
        "redis": "registry.example/redis:8",
    }


def test_images_that_name_their_registry_need_no_other():
    found = pods(render(image={"core": "one.example/core", "worker": "two.example/worker"}))
    assert container(found["worker"])["image"].startswith("two.example/worker:")


def test_a_privilege_for_workers_goes_to_no_other_service():
    context = {"capabilities": {"add": ["IPC_LOCK"]}, "readOnlyRootFilesystem": False}
    own = {"securityContext": context, "podSecurityContext": {"fsGroup": 0}}
    for name, pod in pods(render(worker=own | {"serviceAccountName": "buckets"})).items():
        context, worker = container(pod)["securityContext"], name == "worker"
        assert context["capabilities"] == {"drop": ["ALL"]} | (
            {"add": ["IPC_LOCK"]} if worker else {}
        )
        assert context["readOnlyRootFilesystem"] != worker
        assert pod["spec"]["securityContext"]["fsGroup"] == (0 if worker else 10001)
        assert pod["spec"].get("serviceAccountName") == ("buckets" if worker else None)


def test_the_keys_file_is_mounted_so_that_the_kubelet_updates_it(releases):
    router = pods(releases["everything"])["router"]
    folder, _, file = variables(router)["OCTAVO_API_KEYS_FILE"].rpartition("/")
    secret = {"secretName": "teams", "items": [{"key": "keys.yaml", "path": file}]}
    assert volume_at(router, folder)["secret"] == secret
    assert not any("subPath" in each for each in container(router)["volumeMounts"])


def test_workers_across_nodes_get_a_private_key_only_if_it_is_their_own():
    for internal, keys in [({}, []), ({"rankTlsSecret": "ranks"}, ["ranks"])]:
        worker = pods(render(internal={"tlsSecret": "private"} | internal, **NODES))["worker"]
        mounted = [each["secret"] for each in worker["spec"]["volumes"] if "secret" in each]
        assert [each["secretName"] for each in mounted if "items" not in each] == keys
        assert ("OCTAVO_INTERNAL_TLS_KEY" in variables(worker)) == bool(keys)


def test_each_secret_reaches_only_the_services_that_use_it(releases):
    found = pods(releases["released"])
    assert {
        name: {source["secretKeyRef"]["name"] for source in sources if isinstance(source, dict)}
        for name, sources in ((name, variables(found[name]).values()) for name in OURS)
    } == {
        "router": {"token", "keys", "octavo-redis"},
        "scheduler": {"token", "octavo-redis"},
        "worker": {"token", "hub"},
    }
    assert "octavo-token" not in secrets(releases["released"])
    for name in ("router", "worker"):
        items = volume_at(found[name], "/etc/octavo/internal")["secret"]["items"]
        assert [item["key"] for item in items] == ["ca.crt"]


def test_each_replica_across_nodes_meets_at_its_own_first_pod(releases):
    workers = [each for each in containers(releases["nodes"]) if each.service == "worker"]
    assert [each.env["OCTAVO_NODE_RANK"] for each in workers] == ["0", "1", "0", "1"]
    meets_at = [
        [
            index
            for index, host in enumerate(workers)
            if each.env["OCTAVO_MASTER_ADDR"] in host.names
        ]
        for each in workers
    ]
    assert meets_at == [[0], [0], [2], [2]]
    replicas = [each["spec"] for each in of_kind(releases["nodes"], "StatefulSet")]
    for spec in replicas:
        # In order, the first pod would wait to be ready for a second that is never made.
        assert spec["podManagementPolicy"] == "Parallel"
        assert [each for each in replicas if selects(spec["selector"], each["template"])] == [spec]


def test_network_policies_admit_the_fleet_and_no_one_else():
    objects = [each for service in SERVICES for each in alone(service)]
    fleet = pods(objects)
    strangers = {f"other {name}": pod for name, pod in pods(render("other")).items()}
    sources = fleet | strangers
    assert {
        (source, destination): ports
        for source in sources
        for destination in fleet
        if (ports := open_ports(objects, sources[source], fleet[destination]))
    } == {(source, "router"): {"http", "grpc"} for source in sources} | {
        ("router", "scheduler"): {"grpc"},
        ("worker", "scheduler"): {"grpc"},
        ("worker", "worker"): {"kv-0"},
        ("router", "redis"): {"redis"},
        ("scheduler", "redis"): {"redis"},
    }


def test_only_ranks_may_reach_ranks(releases):
    found = pods(releases["nodes"])
    reach = {
        name: open_ports(releases["nodes"], pod, found["worker"]) for name, pod in found.items()
    }
    ranks = {"*", "kv-0", "kv-1", "kv-2", "kv-3"}
    assert reach == {"worker": ranks, "router": set(), "scheduler": set(), "redis": set()}


def test_named_peers_are_admitted(releases):
    objects, visitor = releases["released"], {"metadata": {"labels": {"app": "visitor"}}}
    found = pods(objects)
    assert {name: open_ports(objects, visitor, pod) for name, pod in found.items()} == {
        "router": {"http", "grpc"},
        "scheduler": {"http", "grpc"},
        "worker": {"http"},
        "redis": {"redis"},
    }
    assert not open_ports(objects, found["redis"], found["router"])


def test_prometheus_and_helm_test_are_admitted_when_they_are_used():
    values = {
        "monitoring": {"serviceMonitor": {"enabled": True}},
        "networkPolicy": {"clients": [PEER]},
    }
    objects = render(**values)
    [test] = render("octavo", "--show-only", "templates/test.yaml", **values)
    prometheus = {"metadata": {"labels": {"app.kubernetes.io/name": "prometheus"}}}
    for visitor, reached in [(prometheus, OURS), (test, ["router"])]:
        for name, pod in pods(objects).items():
            assert open_ports(objects, visitor, pod) == ({"http"} if name in reached else set())


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"worker": {"replica": 2}}, "'replica' not allowed|property replica is not allowed"),
        ({"worker": {"model": ""}}, "worker.model"),
        ({"worker": {"nodes": 0}}, "worker.nodes"),
        ({"worker": {"nodes": 2, "tensorParallelSize": 3}}, "must divide"),
        ({"worker": {"nodes": 2, "tensorParallelSize": 2} | AUTOSCALED}, "several nodes"),
        ({"worker": {"args": ["--tensor-parallel-size", "2"]}}, "Set worker.tensorParallelSize"),
        ({"router": {"args": ["--api-key=visible"]}}, "Set router.apiKeySecret"),
        ({"scheduler": {"enabled": False}}, "set fleet or schedulerAddress"),
        ({"schedulerAddress": "elsewhere:50052"}, "set internal.tokenSecret"),
        ({"redis": {"urlSecret": "external"}}, "set redis.enabled=false"),
        ({"fullnameOverride": "qwen3-0.6b"}, "cannot start a Service's name"),
        ({"image": {}}, "make push REGISTRY=.* set image.registry"),
        ({"internal": {"rankTlsSecret": "ranks"}}, "set internal.tlsSecret"),
        ({"worker": {"cache": {"prefetch": True}}}, "needs a claim to fill"),
        ({"worker": {"cache": {"claim": "shared"}, "cacheClaim": "mine"}}, "only one of"),
        ({"worker": {"keda": {"enabled": True}}}, "Set worker.keda.prometheusAddress"),
        ({"worker": KEDA | AUTOSCALED}, "only one of worker.autoscaling and worker.keda"),
        ({"worker": KEDA | {"args": ["--served-model-name=a"]}}, "set worker.servedModelName"),
        ({"worker": {"autoscaling": {"enabled": True, "metrics": [BY_MODEL]}}}, "no label's value"),
        ({"monitoring": {"alerts": {"enabled": True, "disabled": ["Typo"]}}}, "has Typo"),
        ({"router": {"ingress": {"enabled": True}}}, "Set router.ingress.host"),
        ({"router": {"ingress": {"enabled": True, "grpcHost": "a"}}}, "only with TLS"),
        ({"router": {"gateway": {"enabled": True}}}, "Set router.gateway.parentRefs"),
    ],
)
def test_a_mistake_in_the_values_is_refused_by_name(values, complaint):
    with pytest.raises(Refused, match=complaint):
        render(**values)

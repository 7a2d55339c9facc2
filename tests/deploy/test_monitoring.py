"""The chart's monitors, rules and autoscaling queries. A real Prometheus evaluates the last two."""

import json
import re
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import pytest
import yaml

from tests.deploy.chart import (
    CHART,
    NAMESPACE,
    container,
    of_kind,
    pods,
    render,
    selects,
    variables,
)
from tests.deploy.examples import KEDA, OPERATORS
from tests.support.prometheus import Prometheus
from tests.support.services import wait_for

ALERTS = yaml.safe_load((CHART / "files/alerts.yml").read_text())
JSON = {"Content-Type": "application/json"}
PER_MODEL = {"autoscaling": {"enabled": True, "perModel": True}}


@pytest.fixture(scope="module")
def objects():
    return render(**OPERATORS)


def rules(groups):
    return [rule for group in groups for rule in group["rules"]]


def test_each_service_monitor_scrapes_its_own_pods_once(objects):
    monitors = of_kind(objects, "ServiceMonitor")
    assert len(monitors) == 3
    for monitor in monitors:
        assert monitor["metadata"]["labels"]["release"] == "prometheus"
        [endpoint] = monitor["spec"]["endpoints"]
        [(service, port)] = [
            (service["spec"], port)
            for service in of_kind(objects, "Service")
            for port in service["spec"]["ports"]
            if selects(monitor["spec"]["selector"], service) and port["name"] == endpoint["port"]
        ]
        [pod] = [
            p for p in pods(objects).values() if selects({"matchLabels": service["selector"]}, p)
        ]
        assert (
            container(pod)["name"] == monitor["metadata"]["labels"]["app.kubernetes.io/component"]
        )
        assert str(port["port"]) == variables(pod)["OCTAVO_PORT"]


def test_every_alert_is_installed_and_reads_only_its_own_fleet(objects):
    [installed] = of_kind(objects, "PrometheusRule")
    found = rules(installed["spec"]["groups"])
    assert [each["alert"] for each in found] == [each["alert"] for each in rules(ALERTS["groups"])]
    for rule in found:
        scoped = re.findall(r'octavo:[\w:]+\{namespace="serving",fleet="octavo"', rule["expr"])
        assert len(scoped) == rule["expr"].count("octavo:") > 0
        assert rule["labels"].keys() >= {"fleet", "severity"}


def test_an_alert_can_be_left_out_and_the_dashboard_is_the_one_in_the_repository():
    alerts = {"enabled": True, "disabled": ["OctavoNoReplica"]}
    objects = render(monitoring={"alerts": alerts, "dashboard": {"enabled": True}})
    [installed], [board] = of_kind(objects, "PrometheusRule"), of_kind(objects, "ConfigMap")
    assert len(rules(installed["spec"]["groups"])) == len(rules(ALERTS["groups"])) - 1
    assert board["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert board["data"] == {"octavo.json": (CHART / "files/grafana-dashboard.json").read_text()}


class TwoFleets(Prometheus):
    """Scrapes the services as two fleets, so that a query that is not scoped counts twice."""

    def __init__(self, cluster, services, groups):
        (file := cluster.folder / "rules.yml").write_text(json.dumps({"groups": groups}))
        fleets = [{"namespace": NAMESPACE, "fleet": fleet} for fleet in ("octavo", "other")]
        super().__init__(cluster, services, file, fleets)
        self.ready()

    def expect(self, queries, **wanted):
        """Until each query gives one series, as an autoscaler demands, with the wanted value."""

        def values(name):
            return [float(each["value"][1]) for each in self.query(queries[name])]

        wait_for(lambda: all(values(name) == [wanted[name]] for name in wanted), wanted, 90)


def keda_queries(objects):
    [scaled] = of_kind(objects, "ScaledObject")
    triggers = {each["name"]: each["metadata"] for each in scaled["spec"]["triggers"]}
    assert {each["ignoreNullValues"] for each in triggers.values()} == {"false"}
    return {name: each["query"] for name, each in triggers.items()}


def adapter_queries(objects):
    """What an adapter asks for each of the autoscaler's metrics."""
    [scaler] = of_kind(objects, "HorizontalPodAutoscaler")
    queries = {}
    for metric in (each["external"]["metric"] for each in scaler["spec"]["metrics"]):
        labels = metric["selector"]["matchLabels"] | {"namespace": NAMESPACE}
        matchers = ",".join(f'{key}="{text}"' for key, text in labels.items())
        queries[re.search("running|waiting", metric["name"])[0]] = f"{metric['name']}{{{matchers}}}"
    return queries


@contextmanager
def long_calls(router, model, count):
    """They stay open until the block ends."""
    body = json.dumps({"model": model, "prompt": "Hi", "max_tokens": 4000, "ignore_eos": True})
    with ExitStack() as stack:
        for _ in range(count):
            connection = stack.enter_context(closing(HTTPConnection("127.0.0.1", router.port)))
            connection.request("POST", "/v1/completions", body, JSON)
        yield


@pytest.mark.slow
def test_autoscalers_see_their_own_models_load_even_from_zero(cluster):
    sleeper = render(monitoring={"alerts": {"enabled": True}}, worker=KEDA | {"model": "acme/a"})
    other = render(worker=PER_MODEL | {"model": "acme/b"})
    keda, adapter = keda_queries(sleeper), adapter_queries(other)
    groups = [
        g for each in of_kind(sleeper + other, "PrometheusRule") for g in each["spec"]["groups"]
    ]
    [no_replica] = [
        each["expr"] for each in rules(groups) if each.get("alert") == "OctavoNoReplica"
    ]

    scheduler = cluster.scheduler()
    expected = variables(pods(sleeper)["router"])["OCTAVO_EXPECTED_MODELS"]
    router = cluster.router(
        scheduler, env={"OCTAVO_EXPECTED_MODELS": expected}, replica_timeout=200
    )
    slow = {"step_seconds": 0.1, "max_num_seqs": 2, "max_model_len": 4096, "num_blocks": 1024}
    second = cluster.fake_worker(scheduler, name="acme/b", **slow)
    cluster.ready()
    prometheus = TwoFleets(cluster, [scheduler, router], groups)

    with long_calls(router, "acme/b", 3):
        prometheus.expect(adapter, running=2, waiting=1)
        prometheus.expect(keda, open=0, waiting=0, used=0)
        assert prometheus.query(no_replica) == []  # at zero on purpose

        with long_calls(router, "acme/a", 5):
            prometheus.expect(keda, open=5, waiting=0, used=0)
            cluster.fake_worker(scheduler, name="acme/a", **slow)
            prometheus.expect(keda, open=5, waiting=3, used=1)
            prometheus.expect(adapter, running=2, waiting=1)

    prometheus.expect(keda, open=0, waiting=0)
    second.kill()
    lost = wait_for(lambda: prometheus.query(no_replica), "the alert's series")
    assert [each["metric"]["model_name"] for each in lost] == ["acme/b"]

    unscraped = render("unscraped", worker=KEDA | {"model": "acme/a"})
    assert [prometheus.query(each) for each in keda_queries(unscraped).values()] == [[]] * 3


@pytest.mark.slow
def test_each_pool_scales_on_the_load_of_its_own_role(cluster):
    objects = render(
        worker=PER_MODEL
        | {
            "model": "acme/a",
            "role": "decode",
            "pools": {"prefill": KEDA | {"role": "prefill", "autoscaling": {"enabled": False}}},
        }
    )
    prefill, decode = keda_queries(objects), adapter_queries(objects)
    [recorded] = of_kind(objects, "PrometheusRule")
    scheduler = cluster.scheduler()
    router = cluster.router(scheduler)
    slow = {"name": "acme/a", "step_seconds": 0.1, "max_model_len": 4096, "num_blocks": 1024}
    cluster.fake_worker(scheduler, role="prefill", **slow)
    cluster.ready()
    prometheus = TwoFleets(cluster, [scheduler, router], recorded["spec"]["groups"])

    with long_calls(router, "acme/a", 1):
        prometheus.expect(prefill, open=1)
        prometheus.expect(decode, running=0)
    prometheus.expect(prefill, open=0)
    cluster.fake_worker(scheduler, role="decode", **slow).ready()
    prometheus.expect({"roles": 'count(octavo:replica_role{fleet="octavo"})'}, roles=2)
    with long_calls(router, "acme/a", 1):
        prometheus.expect(decode, running=1)
        prometheus.expect(prefill, open=0)

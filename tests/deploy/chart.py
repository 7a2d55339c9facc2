"""Renders the Helm chart, and turns its workloads into containers as a kubelet would."""

import base64
import json
import os
import re
import subprocess
import tempfile

import yaml

from tests.deploy.containers import Container
from tests.deploy.dockerfile import image
from tests.support.programs import ROOT, find_program

CHART = ROOT / "deploy/helm/octavo"
NAMESPACE = "serving"
SERVICES = ("router", "scheduler", "worker", "redis")
PRELOADED = {"image": {"pullPolicy": "Never"}}
TARGETS = {"octavo": "core", "octavo-worker": "worker"}


class Refused(Exception):
    pass


def run_client(program, *arguments, kubeconfig, given=None):
    """With an empty home and no variable but the kubeconfig, so it can find no other cluster."""
    with tempfile.TemporaryDirectory() as home:
        ran = subprocess.run(
            [find_program(program), "--namespace", NAMESPACE, *arguments],
            input=given,
            env={"HOME": home, "KUBECONFIG": str(kubeconfig)},
            capture_output=True,
            text=True,
        )
    if ran.returncode:
        raise Refused(ran.stdout + ran.stderr)
    return ran.stdout


def helm(*arguments, values=None, kubeconfig=os.devnull):
    given = json.dumps(values or {})
    return run_client("helm", *arguments, "--values", "-", kubeconfig=kubeconfig, given=given)


def render(release="octavo", *options, kubeconfig=os.devnull, **values):
    """What an install makes, on nodes that have the images unless the values say otherwise."""
    options = options if "--show-only" in options else (*options, "--skip-tests")
    values = PRELOADED | values
    text = helm("template", release, CHART, *options, values=values, kubeconfig=kubeconfig)
    return [each for each in yaml.safe_load_all(text) if each]


def alone(service, **values):
    """A release of one service, in the fleet `shared`."""
    for name in SERVICES:
        values[name] = values.get(name, {}) | {"enabled": name == service}
    return render(f"the-{service}", fleet="shared", **values)


def of_kind(objects, *kinds):
    return [each for each in objects if each["kind"] in kinds]


def pods(objects):
    """The pod template of each service; of the last replica, if there are several."""
    templates = [each["spec"]["template"] for each in of_kind(objects, "Deployment", "StatefulSet")]
    return {each["spec"]["containers"][0]["name"]: each for each in templates}


def container(pod):
    return pod["spec"]["containers"][0]


def variables(pod):
    return {
        each["name"]: each.get("value", each.get("valueFrom")) for each in container(pod)["env"]
    }


def volume_at(pod, path):
    [name] = [each["name"] for each in container(pod)["volumeMounts"] if each["mountPath"] == path]
    return next(each for each in pod["spec"]["volumes"] if each["name"] == name)


def secrets(objects):
    return {
        each["metadata"]["name"]: {k: base64.b64decode(v).decode() for k, v in each["data"].items()}
        for each in of_kind(objects, "Secret")
    }


def selects(selector, pod):
    labels = pod["metadata"]["labels"]
    rules = selector.get("matchExpressions", ())
    assert all(rule["operator"] == "In" for rule in rules)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(rule["key"]) in rule["values"] for rule in rules
    )


def open_ports(objects, source, destination):
    """The ports that the network policies let one pod reach on another; "*" is all of them."""
    policies = [each["spec"] for each in of_kind(objects, "NetworkPolicy")]
    [policy] = [each for each in policies if selects(each["podSelector"], destination)]
    return {
        port["port"]
        for rule in policy.get("ingress", ())
        if "from" not in rule or any(selects(peer["podSelector"], source) for peer in rule["from"])
        for port in rule.get("ports", [{"port": "*"}])
    }


def containers(objects, own_secrets=None):
    """One for each pod. `own_secrets` are those that an operator has made."""
    known = secrets(objects) | (own_secrets or {})
    return [
        _container(workload, index, of_kind(objects, "Service"), known)
        for workload in of_kind(objects, "Deployment", "StatefulSet")
        for index in range(workload["spec"].get("replicas", 1))
    ]


def _container(workload, index, services, known):
    pod = workload["spec"]["template"]
    [spec] = pod["spec"]["containers"]
    target = TARGETS.get(spec["image"].partition(":")[0])
    fields = {"status.podIP": "127.0.0.1"}  # which the engine makes the container's own
    if workload["kind"] == "StatefulSet":
        fields["metadata.labels['apps.kubernetes.io/pod-index']"] = str(index)
    env = {each["name"]: value_of(each, fields, known) for each in spec["env"]}
    words = (spec.get("command") or image(target).entrypoint) + spec["args"]
    ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
    volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", ())}
    return Container(
        service=spec["name"],
        names=list(_names(workload, index, services, ports)),
        command=[re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], word) for word in words],
        env=(image(target).env if target else {}) | env,
        probes={
            kind: _probe(spec[f"{kind}Probe"], ports)
            for kind in ("startup", "readiness", "liveness")
        },
        files={
            mount["mountPath"]: _files(volumes[mount["name"]], known)
            for mount in spec.get("volumeMounts", ())
        },
    )


def value_of(variable, fields, known):
    if "value" in variable:
        return variable["value"]
    if key := variable["valueFrom"].get("secretKeyRef"):
        return known[key["name"]][key["key"]]
    return fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]


def _names(workload, index, services, ports):
    for service in services:
        name, spec = service["metadata"]["name"], service["spec"]
        if selects({"matchLabels": spec["selector"]}, workload["spec"]["template"]):
            assert all(port["port"] == ports[port["targetPort"]] for port in spec["ports"])
            yield name
            if workload["spec"].get("serviceName") == name and spec["publishNotReadyAddresses"]:
                host = f"{workload['metadata']['name']}-{index}"
                yield f"{host}.{name}.{NAMESPACE}.svc.cluster.local"


def _probe(probe, ports):
    if get := probe.get("httpGet"):
        return get | {"port": ports[get["port"]]}
    return probe["exec"]["command"]


def _files(volume, known):
    if "secret" not in volume:
        return {}
    data = known[volume["secret"]["secretName"]]
    items = volume["secret"].get("items")
    return {item["path"]: data[item["key"]] for item in items} if items else data

"""A real etcd, API server and controller manager on loopback.

There is no node, so no container starts. `report` is a fake kubelet: it only writes a pod's status.
"""

import json
import secrets
import ssl
from contextlib import suppress

import httpx2

from tests.deploy.chart import CHART, NAMESPACE, PRELOADED, helm, run_client
from tests.support.certificates import write_certificate
from tests.support.programs import find_program
from tests.support.services import Service, free_port, wait_for

CONTROLLERS = (
    "deployment,replicaset,statefulset,job,horizontalpodautoscaling,disruption,endpointslice,"
    "serviceaccount,garbagecollector,pvc-protection,ephemeral-volume"
)
GROUPS = {
    "deployments": "apis/apps/v1",
    "statefulsets": "apis/apps/v1",
    "jobs": "apis/batch/v1",
    "endpointslices": "apis/discovery.k8s.io/v1",
    "ingresses": "apis/networking.k8s.io/v1",
    "poddisruptionbudgets": "apis/policy/v1",
}


class ControlPlane:
    def __init__(self, cluster):
        self._cluster, self._kubeconfig = cluster, cluster.folder / "kubeconfig"
        cert, key = write_certificate(cluster.folder)
        port, token = free_port(), secrets.token_hex()
        url = f"https://127.0.0.1:{port}"
        self._write_kubeconfig(url, cert, token)
        self.api = httpx2.Client(
            base_url=url,
            verify=ssl.create_default_context(cafile=cert),
            headers={"Authorization": f"Bearer {token}"},
            trust_env=False,
            timeout=60,
        )
        self._start_api_server(self._start_etcd(), port, cert, key, token)
        wait_for(self._ready, "the API server")
        self._start(
            "kube-controller-manager",
            kubeconfig=self._kubeconfig,
            controllers=CONTROLLERS,
            leader_elect="false",
            secure_port=0,
            horizontal_pod_autoscaler_sync_period="1s",
            flex_volume_plugin_dir=cluster.folder / "plugins",
        )
        # So a pod that the strictest of the Pod Security Standards refuses is never made.
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        namespace = {"metadata": {"name": NAMESPACE, "labels": labels}}
        self.api.post("/api/v1/namespaces", json=namespace).raise_for_status()
        wait_for(lambda: self.find("serviceaccounts"), "the controllers")

    def install(self, release, *options, chart=CHART, **values):
        values = PRELOADED | values
        return helm("install", release, chart, *options, values=values, kubeconfig=self._kubeconfig)

    def upgrade(self, release, *options, chart=CHART, **values):
        """These values go on top of the release's own, unless an option says otherwise."""
        options = (
            options if any("values" in each for each in options) else (*options, "--reuse-values")
        )
        return helm("upgrade", release, chart, *options, values=values, kubeconfig=self._kubeconfig)

    def run(self, program, *arguments):
        return run_client(program, *arguments, kubeconfig=self._kubeconfig)

    def get(self, kind, name):
        return self.api.get(self._path(kind, name)).raise_for_status().json()

    def find(self, kind, release=None, service=None):
        """The objects of a release and a service, or of all, that are not being deleted."""
        labels = {"instance": release, "component": service}
        selector = ",".join(f"app.kubernetes.io/{k}={v}" for k, v in labels.items() if v)
        reply = self.api.get(self._path(kind), params={"labelSelector": selector})
        items = reply.raise_for_status().json()["items"]
        return [each for each in items if "deletionTimestamp" not in each["metadata"]]

    def report(self, pod, *, ready, address=None):
        condition = {"type": "Ready", "status": str(ready)}
        status = {"phase": "Running", "conditions": [condition]}
        if address:
            status |= {"podIP": address, "podIPs": [{"ip": address}]}
        reply = self.api.patch(
            self._path("pods", pod["metadata"]["name"], "status"),
            content=json.dumps({"status": status}),
            headers={"Content-Type": "application/merge-patch+json"},
        )
        assert reply.status_code in (200, 404), reply.text  # a rollout may have taken it

    def evict(self, pod):
        """As `kubectl drain` does. False if a disruption budget forbids it."""
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        reply = self.api.post(self._path("pods", name, "eviction"), json=eviction)
        return reply.status_code != 429 and bool(reply.raise_for_status())

    def roll_out(self, release):
        """Report pods ready until each of the release's Deployments has only current ones."""

        def done():
            for pod in self.find("pods", release):
                if pod["status"]["phase"] == "Pending":
                    self.report(pod, ready=True)
            return all(map(_is_current, self.find("deployments", release)))

        wait_for(done, f"{release} to roll out")

    def _path(self, kind, *more):
        return "/".join(["", GROUPS.get(kind, "api/v1"), "namespaces", NAMESPACE, kind, *more])

    def _ready(self):
        for each in self._cluster.services:
            assert each.process.poll() is None, f"{each.log_path.stem} has exited"
        with suppress(httpx2.TransportError):
            return self.api.get("/readyz").is_success
        return False

    def _write_kubeconfig(self, url, cert, token):
        config = {
            "clusters": [
                {"name": "own", "cluster": {"server": url, "certificate-authority": cert}}
            ],
            "users": [{"name": "own", "user": {"token": token}}],
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
            "current-context": "own",
        }
        self._kubeconfig.touch(0o600)
        self._kubeconfig.write_text(json.dumps(config))

    def _start_etcd(self):
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            "etcd",
            data_dir=self._cluster.folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        return clients

    def _start_api_server(self, etcd, port, cert, key, token):
        tokens = self._cluster.folder / "tokens.csv"
        tokens.write_text(f"{token},admin,admin,system:masters\n")
        self._start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",  # which would refuse that address
            secure_port=port,
            tls_cert_file=cert,
            tls_private_key_file=key,
            token_auth_file=tokens,
            anonymous_auth="false",
            service_account_issuer="tests",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="198.51.100.0/24",
        )

    def _start(self, program, **options):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        command = ["env", "-i", find_program(program), *flags]  # as for `run_client`
        folder = self._cluster.folder
        self._cluster.services.append(Service(command, folder / f"{program}.log", None, cwd=folder))


def _is_current(deployment):
    status = deployment["status"]
    counts = {status.get(key, 0) for key in ("replicas", "updatedReplicas", "readyReplicas")}
    seen = status.get("observedGeneration") == deployment["metadata"]["generation"]
    return seen and counts == {deployment["spec"]["replicas"]}

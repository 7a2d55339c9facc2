"""An upgrade keeps the chart's random secrets, and does not change the protocol unasked."""

import json
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from octavo_core.protocol.version import PROTOCOL_VERSION
from tests.deploy.chart import NAMESPACE, Refused, of_kind, pods, render, secrets

ONLINE = ("--dry-run=server", "--disable-openapi-validation")


def discovery(objects):
    """The pages on which an API server lists the kinds of these objects."""
    pages = {
        "/version": {"major": "1", "minor": "33", "gitVersion": "v1.33.0"},
        "/api": {"versions": ["v1"]},
        "/apis": {"groups": []},
    }
    for version in {each["apiVersion"] for each in objects}:
        kinds = {each["kind"] for each in objects if each["apiVersion"] == version}
        resources = [
            {"name": f"{kind.lower()}s", "kind": kind, "namespaced": True} for kind in kinds
        ]
        group, _, number = version.rpartition("/")
        path = f"/apis/{version}" if group else f"/api/{version}"
        pages[path] = {"groupVersion": version, "resources": resources}
        if group:
            versions = [{"groupVersion": version, "version": number}]
            pages["/apis"]["groups"].append({"name": group, "versions": versions})
    return pages


@pytest.fixture
def api(tmp_path):
    """A fake API server that answers GETs: its pages, and a kubeconfig for it."""
    pages = discovery(render())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(self.path.partition("?")[0])
            self.send_response(200 if page else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(page or {}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        config = {
            "clusters": [{"name": "test", "cluster": {"server": address}}],
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "current-context": "test",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        yield pages, tmp_path / "kubeconfig"
        server.shutdown()


def test_the_token_and_the_redis_password_are_random_and_survive_an_upgrade(api):
    pages, kubeconfig = api
    first, other = (render("octavo", *ONLINE, kubeconfig=kubeconfig) for _ in range(2))
    for name, key in [("octavo-token", "token"), ("octavo-redis", "password")]:
        assert len(secrets(first)[name][key]) >= 32
        assert secrets(first)[name][key] != secrets(other)[name][key]

    for secret in of_kind(first, "Secret"):
        secret["metadata"]["annotations"] = {"meta.helm.sh/release-name": "octavo"}  # as Helm adds
        pages[f"/api/v1/namespaces/{NAMESPACE}/secrets/{secret['metadata']['name']}"] = secret
    upgraded = render("octavo", *ONLINE, "--is-upgrade", kubeconfig=kubeconfig)
    assert secrets(upgraded) == secrets(first)
    assert pods(upgraded) == pods(first)


def test_a_change_of_protocol_is_refused_unless_it_is_allowed_or_makes_another_fleet(api):
    pages, kubeconfig = api
    services = {each["metadata"]["name"]: each for each in of_kind(render(), "Service")}
    running = services["octavo-scheduler"]
    pages[f"/api/v1/namespaces/{NAMESPACE}/services/octavo-scheduler"] = running
    upgrade = partial(render, "octavo", *ONLINE, "--is-upgrade", kubeconfig=kubeconfig)
    assert pods(upgrade())

    del running["metadata"]["annotations"]  # as the chart of protocol 1 left it
    both = f"protocol 1 and this chart speaks protocol {PROTOCOL_VERSION},"
    with pytest.raises(Refused, match=both):
        upgrade()
    workers = {name: {"enabled": False} for name in ("router", "scheduler", "redis")}
    with pytest.raises(Refused, match=both):
        render("more", *ONLINE, kubeconfig=kubeconfig, fleet="octavo", **workers)
    assert pods(upgrade(allowProtocolChange=True))
    assert pods(render("octavo-next", *ONLINE, kubeconfig=kubeconfig))

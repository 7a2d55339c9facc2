"""The chart's Ingress and Gateway routes, against the routes that the router has."""

import re

import pytest

from tests.deploy.chart import of_kind, render
from tests.deploy.examples import HOSTS
from tests.support.programs import ROOT

NGINX = "nginx.ingress.kubernetes.io/"
BOTH = {
    "ingress": HOSTS | {"tlsSecret": "edge"},
    "gateway": HOSTS | {"parentRefs": [{"name": "a"}]},
}
PRIVATE = ("/metrics", "/dashboard", "/doctor", "/trace", "/docs", "/openapi.json")


@pytest.fixture(scope="module")
def objects():
    return render(router=BOTH | {"service": {"httpPort": 80, "grpcPort": 90}})


def prefixes(objects):
    """Those of the HTTP Ingress, which must be the HTTPRoute's too."""
    ingress, [route] = of_kind(objects, "Ingress")[0], of_kind(objects, "HTTPRoute")
    paths = [each["path"] for each in ingress["spec"]["rules"][0]["http"]["paths"]]
    rules = route["spec"]["rules"]
    assert [match["path"]["value"] for rule in rules for match in rule["matches"]] == paths
    assert all(len(rule["matches"]) <= 8 for rule in rules)
    return paths


def is_under(path, prefixes):
    return any(path == each or path.startswith(each.rstrip("/") + "/") for each in prefixes)


def test_the_whole_api_is_published_and_nothing_else(objects):
    """A new route fails here until it is published or listed as private."""
    surface = (ROOT / "tests/install/public_surface.txt").read_text()
    routes = set(re.findall(r"\b(?:GET|POST|PUT|DELETE) (/\S*)", surface))
    assert {"/metrics", "/v1/chat/completions"} < routes
    published = {path for path in routes if is_under(path, prefixes(objects))}
    assert published == {path for path in routes - {"/"} if not is_under(path, PRIVATE)}


def test_more_paths_can_be_published():
    extra = ["/dashboard", "/doctor", "/docs", "/openapi.json"]
    assert prefixes(render(router=BOTH | {"extraPaths": extra}))[-4:] == extra


def test_streams_are_neither_buffered_nor_cut_short(objects):
    for ingress in of_kind(objects, "Ingress"):
        notes = ingress["metadata"]["annotations"]
        assert notes[NGINX + "proxy-buffering"] == "off"
        assert int(notes[NGINX + "proxy-read-timeout"]) >= 3600
    [route] = of_kind(objects, "HTTPRoute")
    assert [rule["timeouts"] for rule in route["spec"]["rules"]] == [{"request": "0s"}] * 2


def test_each_protocol_goes_to_its_own_port(objects):
    assert {
        (
            rule["host"],
            path["backend"]["service"]["name"],
            path["backend"]["service"]["port"]["name"],
        )
        for ingress in of_kind(objects, "Ingress")
        for rule in ingress["spec"]["rules"]
        for path in rule["http"]["paths"]
    } == {("llm.example", "octavo-router", "http"), ("grpc.llm.example", "octavo-router", "grpc")}
    assert {
        route["kind"]: (route["spec"]["hostnames"], route["spec"]["rules"][0]["backendRefs"])
        for route in of_kind(objects, "HTTPRoute", "GRPCRoute")
    } == {
        "HTTPRoute": (["llm.example"], [{"name": "octavo-router", "port": 80}]),
        "GRPCRoute": (["grpc.llm.example"], [{"name": "octavo-router", "port": 90}]),
    }


def test_an_ingress_speaks_tls_to_routers_that_do(objects):
    secure = render(router=BOTH | {"tlsSecret": "public"})
    assert [
        each["metadata"]["annotations"][NGINX + "backend-protocol"]
        for each in of_kind(objects + secure, "Ingress")
    ] == ["HTTP", "GRPC", "HTTPS", "GRPCS"]

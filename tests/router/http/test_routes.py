"""What is said of the routes: in the OpenAPI document, and to a client that asks for another."""

import re

import pytest
from jsonschema import Draft202012Validator

from router.http.endpoints import ENDPOINTS
from tests.support.fake_engine import script
from tests.support.http_apis import FULL_REPLY
from tests.support.openai_api import user


@pytest.mark.parametrize(
    ("method", "path", "advice"),
    [
        ("POST", "/embeddings", "Use /v1/embeddings, and check the base URL"),
        ("POST", "/v2/embed", "Use /v1/embeddings"),
        ("POST", "/v1/batches", "run-batch"),
        ("GET", "/v1/responses/resp_1", "stores no replies"),
        ("POST", "/chat/completions", "Use /v1/chat/completions, and check the base URL"),
        ("POST", "/v1/v1/messages", "Use /v1/messages, and check the base URL"),
        ("GET", "/elsewhere", "/docs lists the routes"),
    ],
)
def test_missing_route_is_named_with_advice(api, method, path, advice):
    response = api.request(method, path)
    message = response.json()["error"]["message"]
    assert response.status_code == 404
    assert message.startswith(f"{method} {path} is not a route") and advice in message


def test_error_carries_the_id_that_logs_show(api):
    def id_of(**body):
        response = api.post("/v1/completions", json=body, headers={"x-request-id": "abc"})
        assert response.is_client_error
        return response.headers["x-request-id"]

    assert (id_of(), id_of(prompt="Hi", model="other")) == ("abc", "cmpl-abc")


@pytest.mark.parametrize("endpoint", ENDPOINTS, ids=lambda each: each.path)
def test_example_reply_and_error_match_the_document(api, endpoint):
    document = api.get("/openapi.json").json()
    operation = document["paths"][endpoint.path]["post"]

    def check(described, value):
        schema = described["content"]["application/json"]["schema"]
        Draft202012Validator(schema | {"components": document["components"]}).validate(value)

    body = endpoint.example | {"model": "qwen"}
    if "messages" in body:
        body["messages"] = user(script(FULL_REPLY))
    check(operation["requestBody"], body)
    check(operation["responses"]["200"], api.post(endpoint.path, json=body).json())
    check(operation["responses"]["4XX"], api.post(endpoint.path, json={"model": 1}).json())


def test_every_field_of_every_request_has_a_description(api):
    document = api.get("/openapi.json").json()
    bodies = [op.get("requestBody") for path in document["paths"].values() for op in path.values()]
    shapes, pending, seen = document["components"]["schemas"], [bodies], set()
    while pending:
        found = set(re.findall(r"#/components/schemas/([\w-]+)", str(pending.pop()))) - seen
        seen |= found
        pending += [shapes[name] for name in found]
    fields = [(s, *each) for s in seen for each in shapes[s].get("properties", {}).items()]
    assert len(fields) > 200
    assert [f"{shape}.{name}" for shape, name, field in fields if "description" not in field] == []

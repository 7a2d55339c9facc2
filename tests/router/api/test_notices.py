"""A field that has no effect is named, counted and logged, or under --strict-requests refused."""

import re
from urllib.parse import unquote

import httpx2
import pytest
from prometheus_client import CollectorRegistry

from octavo_core.api.notices import MAX_HEADER_BYTES
from router.api.notices import MAX_LOGGED_NAMES, IgnoredFieldPolicy, Notices
from tests.support.http_apis import KEY, ignored_fields
from tests.support.openai_api import user
from tests.support.scraping import metric
from tests.support.services import PATIENCE

CHAT = "/v1/chat/completions"
BODIES = {
    CHAT: {"messages": user("Hi"), "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": {"messages": user("Hi"), "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": user("Hi")},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}


@pytest.fixture(scope="module")
def strict(scripted_routers):
    url = scripted_routers[1].http_url
    with httpx2.Client(base_url=url, headers={"x-api-key": KEY}, timeout=PATIENCE) as client:
        yield client


def post(client, route=CHAT, /, **more):
    return client.post(route, json={"model": "smollm"} | BODIES[route] | more)


@pytest.mark.parametrize("route", BODIES)
def test_every_route_names_an_unknown_field_and_a_strict_server_refuses_it(api, strict, route):
    assert ignored_fields(post(api, route)) == ignored_fields(post(strict, route)) == []
    assert ignored_fields(post(api, route, keep_alive="10m", unset=None)) == ["keep_alive"]
    refused = post(strict, route, keep_alive="10m")
    assert refused.status_code == 400
    assert re.match("keep_alive: .*--strict-requests", refused.json()["error"]["message"])


def test_stream_names_fields_at_any_depth_and_a_repeated_one_once(api):
    noted = [{"role": role, "content": "Hi", "id": 1} for role in ("user", "assistant", "user")]
    response = post(api, messages=noted, stream=True, stream_options={"beat": 1}, unknown=["x"])
    assert ignored_fields(response) == ["unknown", "messages[0].id", "stream_options.beat"]


def test_fields_that_agents_send_for_other_servers_pass(api):
    others = {
        "reasoning": {"effort": "low"},
        "thinking": {"type": "enabled"},
        "enable_thinking": False,
        "verbosity": "low",
        "usage": {"include": True},
        "promptCacheKey": "k",
        "store": True,
        "num_ctx": 4096,
    }
    assert ignored_fields(post(api, **others)) == list(others)


CALLER = [*user("Hi"), {"role": "assistant", "content": "", "tool_calls": [{"id": "a"}]}]


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        (CHAT, {"messages": [{"role": "user", "parts": [{"text": "Hi"}]}]}, "messages[0]"),
        (CHAT, {"tool_choice": "any"}, "tool_choice"),
        (CHAT, {"messages": [user("Who?")[0] | {"images": ["AAAA"]}]}, "messages[0].images"),
        (CHAT, {"system": "Be brief."}, "system"),
        (CHAT, {"instructions": "Be brief."}, "instructions"),
        (
            CHAT,
            {"tools": [{"function": {"name": "f", "input_schema": {}}}]},
            "tools[0].function.input_schema",
        ),
        ("/v1/responses", {"messages": user("Hi")}, "messages"),
        ("/v1/responses", {"system": "Be brief."}, "system"),
        ("/v1/responses", {"input": CALLER}, "input[1].tool_calls"),
        (
            "/v1/responses",
            {"tools": [{"type": "function", "name": "f", "input_schema": {}}]},
            "tools[0].input_schema",
        ),
        ("/v1/responses", {"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ("/v1/messages", {"instructions": "Be brief."}, "instructions"),
        ("/v1/messages", {"messages": CALLER}, "messages[1].tool_calls"),
        ("/v1/messages", {"tools": [{"name": "f", "parameters": {}}]}, "tools[0].parameters"),
    ],
)
def test_part_of_a_prompt_in_another_apis_form_is_refused_not_ignored(api, route, body, field):
    response = post(api, route, **body)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(f"{field}: ")


def test_empty_reply_may_come_back_with_an_unknown_field(api):
    messages = [*user("Hi"), {"role": "assistant", "content": None, "id": 1}, *user("Well?")]
    assert ignored_fields(post(api, messages=messages, system="")) == ["messages[1].id"]


def test_setting_that_the_model_lacks_is_treated_as_unknown(api, strict):
    assert ignored_fields(post(api, reasoning_effort="medium")) == ["reasoning_effort"]
    assert ignored_fields(post(api, reasoning_effort="medium", model="qwen")) == []
    refused = post(strict, "/v1/responses", reasoning={"effort": "low"}, stream=True)
    assert refused.json()["error"]["param"] == "reasoning.effort"


def test_each_request_is_counted_and_each_name_logged_once(api, scripted_routers):
    def counted():
        return metric(scripted_routers[0], "ignored_fields_total")

    post(api, "/v1/completions", chat_id="private")
    before = counted()
    post(api, "/v1/completions", chat_id="private", session_id="private", prompt=["a", "b"])
    assert counted() == before + 1
    log = scripted_routers[0].log
    assert (log.count("chat_id"), log.count("session_id"), log.count("private")) == (1, 1, 0)


def test_names_stay_text_in_the_header_and_the_log(api, scripted_routers):
    names = ["a\r\nset-cookie: b", "c, d", "é\x1b[31m", "%s"]
    response = post(api, **dict.fromkeys(names, 1))
    assert list(map(unquote, ignored_fields(response))) == names
    assert "set-cookie" not in response.headers
    assert not re.search("^set-cookie|\x1b", scripted_routers[0].log, re.MULTILINE)


def test_header_and_log_are_bounded(caplog):
    policy = IgnoredFieldPolicy(CollectorRegistry(), strict=False)
    for request in range(100):
        notices = Notices(policy, CHAT)
        notices.ignore(f"{request}-{index}-{'😀' * 9999}" for index in range(10**9))
        [value] = notices.report().values()
        assert len(value) <= MAX_HEADER_BYTES and value.endswith(", ...")
    assert len(caplog.records) == MAX_LOGGED_NAMES


def test_keyword_that_no_grammar_can_enforce_is_named_unless_strict(api):
    tags = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    schema = {"type": "object", "properties": {"tags": tags}}

    def reply(strict):
        wanted = {"name": "form", "schema": schema, "strict": strict}
        return post(api, response_format={"type": "json_schema", "json_schema": wanted})

    dropped = reply(strict=False).headers["x-octavo-dropped-keywords"]
    assert dropped == "response_format.properties.tags.uniqueItems"
    assert "uniqueItems" in reply(strict=True).json()["error"]["message"]
    tool = {"name": "tag", "input_schema": schema}
    forced = post(api, "/v1/messages", tools=[tool], tool_choice={"type": "any"})
    dropped = forced.headers["x-octavo-dropped-keywords"]
    assert dropped == "tools[0].input_schema.properties.tags.uniqueItems"
    tools = [{"function": {"name": name, "parameters": schema}} for name in ("hidden", "tag")]
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    dropped = post(api, tools=tools, tool_choice=only).headers["x-octavo-dropped-keywords"]
    assert dropped == "tools[1].parameters.properties.tags.uniqueItems"

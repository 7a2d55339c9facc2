"""The routes, through the openai SDK and by hand, against a real router with fake workers."""

import json
import socket
import ssl

import httpx2
import openai
import pytest

from octavo_core.api.limits import MAX_REQUEST_BYTES
from tests.support.certificates import write_certificate
from tests.support.fake_engine import script
from tests.support.openai_api import chat_both_ways, complete_both_ways, sdk, user, wait_for_models
from tests.support.services import PATIENCE, Cluster, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions

KEY, OTHER_KEY = "first-key", "second-key"
MODEL = "team/fast"
CONTEXT = 256
FAILING_TOKEN = 40_000
OPEN_REQUESTS = 40
# One request at a time, for longer than any test waits: the next runs only if that one is aborted.
SLOW = {"name": "slow", "step_seconds": 0.05, "max_num_seqs": 1, "max_model_len": 30_000}
ENDLESS = {"model": "slow", "prompt": [5], "max_tokens": 29_000}


@pytest.fixture(scope="module")
def router():
    with Cluster() as cluster:
        scheduler = cluster.scheduler()
        router = cluster.router(
            scheduler,
            api_key=[KEY, OTHER_KEY],
            allowed_origins="http://app.test",
            max_open_requests=OPEN_REQUESTS,
        )
        cluster.fake_worker(
            scheduler, name=MODEL, max_model_len=CONTEXT, fail_on=FAILING_TOKEN, step_seconds=0.001
        )
        cluster.fake_worker(scheduler, b"", **SLOW)
        wait_for_models(sdk(router.ready(), KEY), 2)
        yield router
        assert "Traceback" not in router.log


@pytest.fixture(scope="module")
def client(router):
    return sdk(router, KEY)


@pytest.fixture(scope="module")
def http(router):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    with httpx2.Client(base_url=router.http_url, headers=headers, timeout=PATIENCE) as http:
        yield http


def complete(http, **fields):
    return http.post(
        "/v1/completions", content=json.dumps({"model": MODEL, "prompt": "Hi"} | fields)
    )


def chat(http, **fields):
    body = {"model": MODEL, "messages": user("Hi"), "max_tokens": 2} | fields
    return http.post("/v1/chat/completions", content=json.dumps(body))


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    *chunks, done, nothing = response.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def test_models_are_listed_and_retrieved(client, http):
    assert [model.id for model in client.models.list()] == ["slow", MODEL]
    assert client.models.retrieve(MODEL).max_model_len == CONTEXT
    assert http.get(f"/v1/models/{MODEL}").json()["id"] == MODEL
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    assert refusal(chat(http, model="other"), 404)["code"] == "model_not_found"
    assert refusal(chat(http, model=None))["param"] == "model"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 3},
        {"logprobs": 2},
        {"echo": True},
        {"echo": True, "logprobs": 0, "n": 2},
        {"prompt": ["One", "Two words", "Three more words"], "n": 2},
        {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 1},
        {"prompt": script("né 😀 \u2028 end"), "logprobs": 1},
        {"prompt": script("😀"), "max_tokens": 1},
        {"prompt": script("one two three"), "stop": ["two t"]},
    ],
    ids=str,
)
def test_streamed_completion_equals_unstreamed(client, options):
    request = {"model": MODEL, "prompt": "Hello", "seed": 1, "n": 1} | options
    prompts = len(request["prompt"]) if isinstance(request["prompt"], list) else 1
    reply = complete_both_ways(client, **request)
    assert [choice.index for choice in reply.choices] == list(range(prompts * request["n"]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 3},
        {"logprobs": True, "top_logprobs": 2, "messages": user(script("né 😀"))},
        {"messages": user(script("one two three")), "stop": "two t"},
        {"messages": user(script(""))},
    ],
    ids=str,
)
def test_streamed_chat_equals_unstreamed(client, options):
    request = {"model": MODEL, "messages": user("Hello"), "seed": 1, "max_tokens": 9} | options
    assert len(chat_both_ways(client, **request).choices) == options.get("n", 1)


def test_batch_gives_each_prompt_its_own_choices_and_counts_it_once(client):
    common = {"model": MODEL, "seed": 3, "n": 2, "max_tokens": 4}
    prompts = [[5, 6, 7], [8]]
    batch = client.completions.create(prompt=prompts, **common)
    alone = [client.completions.create(prompt=prompt, **common) for prompt in prompts]
    assert [c.text for c in batch.choices] == [c.text for reply in alone for c in reply.choices]
    assert (batch.usage.prompt_tokens, batch.usage.completion_tokens) == (4, 16)


def test_completion_has_sixteen_tokens_unless_told_and_chat_fills_the_context(http):
    assert complete(http).json()["usage"]["completion_tokens"] == 16
    assert chat(http, max_tokens=None).json()["usage"]["total_tokens"] == CONTEXT
    assert chat(http, max_completion_tokens=5).json()["usage"]["completion_tokens"] == 5


def test_echo_offsets_point_into_the_text(client):
    prompt = f"é😀 {script('ça 😀 va')}"
    [choice] = client.completions.create(model=MODEL, prompt=prompt, echo=True, logprobs=1).choices
    assert choice.text == prompt + "ça 😀 va"
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    pairs = zip(choice.logprobs.tokens[:-1], choice.logprobs.text_offset, strict=False)
    assert all(choice.text.startswith(token, at) for token, at in pairs if "\ufffd" not in token)


def test_echo_without_output_scores_the_prompt(client):
    reply = complete_both_ways(
        client, model=MODEL, prompt="One two three", echo=True, logprobs=1, max_tokens=0
    )
    assert reply.choices[0].logprobs.tokens == ["One", " two", " three"]
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("One two three", 0)


def test_chat_logprobs_carry_the_bytes_of_split_characters(client):
    reply = client.chat.completions.create(
        model=MODEL, messages=user(script("😀é")), logprobs=True, top_logprobs=3
    )
    *entries, _eos = reply.choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "😀é"
    assert {len(entry.top_logprobs) for entry in entries} == {3}


def test_vllm_extras_in_the_reply(http):
    extras = {"return_token_ids": True, "prompt_logprobs": 2, "return_tokens_as_token_ids": True}
    [choice] = complete(http, prompt=[9, 8, 7], logprobs=0, **extras).json()["choices"]
    assert choice["prompt_token_ids"] == [9, 8, 7]
    assert choice["logprobs"]["tokens"] == [f"token_id:{each}" for each in choice["token_ids"]]
    first, second, _ = choice["prompt_logprobs"]
    assert first is None
    assert {token: entry["rank"] for token, entry in second.items()} == {"8": 1, "7": 2}

    reply = chat(http, **extras).json()
    tokens = http.post("/tokenize", json={"model": MODEL, "messages": user("Hi")}).json()["tokens"]
    assert reply["prompt_token_ids"] == tokens
    assert len(reply["prompt_logprobs"]) == len(tokens)
    assert events(chat(http, stream=True, **extras))[0]["prompt_token_ids"] == tokens


def test_stop_options(http):
    def ending(**fields):
        [choice] = complete(http, prompt=script("a b<|im_start|> c"), **fields).json()["choices"]
        return choice["text"], choice["stop_reason"]

    assert ending() == ("a b c", None)
    assert ending(stop="b") == ("a ", "b")
    assert ending(stop="b", include_stop_str_in_output=True) == ("a b", "b")
    assert ending(stop_token_ids=[1]) == ("a b", 1)
    assert ending(skip_special_tokens=False) == ("a b<|im_start|> c", None)
    ignored = complete(http, prompt=script("a"), ignore_eos=True).json()
    assert ignored["choices"][0]["finish_reason"] == "length"


def test_prompt_can_be_truncated(http):
    fields = {"prompt": "One two three", "truncate_prompt_tokens": 2, "max_tokens": 0, "echo": True}
    assert complete(http, **fields).json()["choices"][0]["text"] == " two three"
    fitted = chat(http, messages=user("word " * 999), truncate_prompt_tokens=-1).json()
    assert fitted["usage"]["total_tokens"] == CONTEXT


def test_final_message_can_be_continued_and_echoed(http):
    messages = [*user(script(" blue.")), {"role": "assistant", "content": "It is"}]
    fields = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    tokens = http.post("/tokenize", json={"model": MODEL, "return_token_strs": True, **fields})
    assert tokens.json()["token_strs"][-2:] == ["It", " is"]
    reply = chat(http, echo=True, max_tokens=9, **fields).json()
    assert reply["choices"][0]["message"]["content"] == "It is blue."


def test_receipt_reports_a_seed_that_repeats_the_reply(http):
    [first] = complete(http).json()["choices"]
    assert first["receipt"]["replica"] and first["receipt"]["migrations"] == 0
    last = events(complete(http, stream=True, seed=first["receipt"]["seed"]))[-1]["choices"][0]
    assert first["text"].endswith(last["text"])
    assert last["receipt"]["seed"] == first["receipt"]["seed"]
    assert complete(http, seed=-1).json()["choices"][0]["text"] != first["text"]


def test_cached_tokens_are_reported_within_one_key_and_salt(router):
    def cached(key, **extra):
        reply = sdk(router, key).completions.create(
            model=MODEL, prompt=list(range(100, 140)), max_tokens=1, extra_body=extra
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(KEY), cached(KEY), cached(OTHER_KEY), cached(KEY, cache_salt="x")] == [
        0,
        32,
        0,
        0,
    ]


def test_continuous_usage_counts_up_to_the_total(http):
    options = {"include_usage": True, "continuous_usage_stats": True}
    parts = [{"type": "text", "text": "Hello"}, {"type": "text", "text": "again"}]
    response = chat(http, messages=user(parts), stream=True, stream_options=options, max_tokens=20)
    *chunks, total = events(response)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(set(counts)) and counts[-1] == 20
    assert {chunk["usage"]["prompt_tokens"] for chunk in chunks} == {
        total["usage"]["prompt_tokens"]
    }


def test_chat_stream_opens_with_the_role_and_has_no_usage_unless_asked(http):
    chunks = events(chat(http, stream=True))
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert all(
        chunk["object"] == "chat.completion.chunk" and "usage" not in chunk for chunk in chunks
    )


def test_request_id_is_a_label_that_comes_back(http):
    response = http.post(
        "/v1/completions", json={"model": MODEL, "prompt": "Hi"}, headers={"X-Request-Id": "abc"}
    )
    assert response.json()["id"] == response.headers["x-request-id"] == "cmpl-abc"
    assert chat(http, request_id="a\r\né").json()["id"] == "chatcmpl-a\r\né"


def test_tokenizer_routes_give_what_lm_eval_reads(http):
    info = http.get("/tokenizer_info", params={"model": MODEL}).json()
    assert (info["bos_token"], info["eos_token"]) == ("<|im_start|>", "<|im_end|>")
    assert info["pad_token"] and "<|im_start|>" in info["chat_template"]
    text = "né 😀 " * CONTEXT
    found = http.post("/tokenize", json={"model": MODEL, "prompt": text}).json()
    assert found["count"] == len(found["tokens"]) > found["max_model_len"] == CONTEXT
    back = http.post("/detokenize", json={"model": MODEL, "tokens": found["tokens"]})
    assert back.json() == {"prompt": text}
    assert (
        refusal(http.post("/detokenize", json={"model": MODEL, "tokens": [-1]}))["param"]
        == "tokens"
    )


def test_model_without_a_tokenizer_serves_token_ids(http):
    reply = complete(http, model="slow", prompt=[5], max_tokens=1, echo=True, logprobs=0).json()
    assert reply["choices"][0]["logprobs"]["tokens"][0] == "token_id:5"
    assert refusal(chat(http, model="slow"))["param"] == "messages"


def test_fields_that_ask_for_nothing_pass(http):
    harmless = {
        "user": "u",
        "metadata": {"a": "b"},
        "store": False,
        "service_tier": "auto",
        "best_of": 1,
        "use_beam_search": False,
        "length_penalty": 1.0,
        "bad_words": [],
        "stop": [],
        "logit_bias": {},
        "n": None,
        "never_heard_of": None,
        "top_k": -1,
        "response_format": {"type": "text"},
        "stream_options": None,
        "max_tokens": 2.0,
    }
    assert complete(http, suffix="", **harmless).is_success
    assert chat(http, tools=[], tool_choice="auto", modalities=["text"], **harmless).is_success


VIDEO = {"type": "video_url", "video_url": {"url": "data:,"}}
BAD_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": 1}}]}
BAD_FUNCTION = {"name": "f", "parameters": {"properties": {"a": {"type": "nope"}}}}
BAD_STRICT_TOOL = {"function": BAD_FUNCTION | {"strict": True}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("send", "fields", "param"),
    [
        (complete, {"prompt": ""}, "prompt"),
        (complete, {"prompt": []}, "prompt"),
        (complete, {"prompt": None}, "prompt"),
        (complete, {"prompt": [[5], [10**6]]}, "prompt"),
        (complete, {"prompt": [5, "a"]}, "prompt[1]"),
        (complete, {"prompt": ["a"] * 2049}, "prompt"),
        (complete, {"prompt": "a\ud800"}, "prompt"),
        (complete, {"max_tokens": 0}, "max_tokens"),
        (complete, {"logprobs": 21, "echo": True}, "logprobs"),
        (complete, {"suffix": "end"}, "suffix"),
        (complete, {"best_of": 2}, "best_of"),
        (complete, {"guided_choice": []}, "guided_choice"),
        (complete, {"guided_grammar": "root ::= ("}, "guided_grammar"),
        (complete, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        (complete, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        (chat, {"messages": []}, "messages"),
        (chat, {"messages": [{"content": "Hi"}]}, "messages[0].role"),
        (chat, {"messages": user([VIDEO])}, "messages[0].content[0].type"),
        (chat, {"messages": user("\udc00")}, "messages[0].content"),
        (chat, {"messages": [BAD_CALL]}, "messages[0].tool_calls[0].function.arguments"),
        (chat, {"temperature": float("nan")}, "temperature"),
        (chat, {"temperature": -1}, "temperature"),
        (chat, {"seed": 2**64}, "seed"),
        (chat, {"n": 0}, "n"),
        (chat, {"max_completion_tokens": -1}, "max_completion_tokens"),
        (chat, {"logit_bias": {"999999": 1}}, "logit_bias"),
        (chat, {"logit_bias": {"the": 1}}, "logit_bias.the"),
        (chat, {"top_logprobs": 2}, "top_logprobs"),
        (chat, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (chat, {"use_beam_search": True}, "use_beam_search"),
        (chat, {"functions": [{"name": "f"}]}, "functions"),
        (chat, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (chat, {"truncation_side": "middle"}, "truncation_side"),
        (chat, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (chat, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (chat, {"documents": [{"text": "a"}]}, "documents"),
        (chat, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (chat, {"response_format": {"type": "structural_tag"}}, "response_format.type"),
        (chat, {"tools": [BAD_STRICT_TOOL], "tool_choice": "required"}, "tools[0].parameters"),
    ],
    ids=lambda value: ascii(value)[:40] if isinstance(value, dict) else "",
)
def test_value_that_cannot_be_honoured_is_refused_by_name(http, send, fields, param, stream):
    error = refusal(send(http, stream=stream, **fields))
    assert error["param"] == param
    assert error["message"].startswith(f"{param}: ")


def test_invalid_keyword_of_a_tool_that_is_not_strict_is_dropped_by_name(http):
    response = chat(http, tools=[{"function": BAD_FUNCTION}], tool_choice="required")
    assert response.headers["x-octavo-dropped-keywords"] == "tools[0].parameters.properties.a.type"


def test_overflow_is_named_as_clients_expect_and_never_quotes_the_prompt(client, router):
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded") as caught:
        client.chat.completions.create(model=MODEL, messages=user("secret " * 300), stream=True)
    assert caught.value.code == "context_length_exceeded"
    assert str(CONTEXT) in str(caught.value)
    assert "secret" not in str(caught.value) + router.log
    assert KEY not in router.log


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"n": ' + b"9" * 5000 + b"}", b'{"\\ud800": 1}'],
    ids=lambda body: str(body[:12]),
)
def test_body_that_is_no_json_object_is_refused(http, body):
    assert refusal(http.post("/v1/completions", content=body))["param"] == "body"


def test_body_is_bounded_in_size_and_depth(http):
    deep = json.loads("[" * 100 + "]" * 100)
    assert refusal(chat(http, metadata=deep))["param"] == "metadata"
    megabytes = (b" " * 2**20 for _ in range(MAX_REQUEST_BYTES // 2**20 + 1))
    refusal(http.post("/v1/completions", content=megabytes), 413)


def test_faults_of_http_itself_have_the_same_shape(http):
    refusal(http.get("/v1/files"), 404)
    refusal(http.get("/v1/completions"), 405)
    assert refusal(http.get("/doctor?seconds=soon"))["param"] == "seconds"
    refusal(http.post("/v1/completions", content="{}", headers={"Content-Type": "text/plain"}), 415)


def test_every_route_but_health_metrics_and_the_docs_needs_a_key(router, http):
    paths = http.get("/openapi.json").json()["paths"]
    with httpx2.Client(base_url=router.http_url, timeout=PATIENCE) as stranger:
        statuses = {
            path: stranger.request(method, path).status_code
            for path, methods in paths.items()
            for method in methods
        }
        assert stranger.get("/docs").is_success
    open_paths = {path for path, status in statuses.items() if status != 401}
    assert open_paths == {"/health", "/health/live", "/health/ready", "/metrics"}
    with pytest.raises(openai.AuthenticationError, match="not valid"):
        sdk(router, "wrong").models.list()


def test_only_allowed_origins_may_call_from_a_browser(router):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return httpx2.options(f"{router.http_url}/v1/completions", headers=headers).status_code

    assert (preflight("http://app.test"), preflight("http://other.test")) == (200, 400)


def test_failed_request_is_a_500_and_harms_no_other(http):
    assert refusal(complete(http, prompt=[[5], [FAILING_TOKEN]]), 500)["type"] == "server_error"
    assert complete(http).is_success


def test_full_router_answers_429_before_any_stream(client, http):
    with client.completions.create(**ENDLESS, n=OPEN_REQUESTS, stream=True):
        response = complete(http, stream=True)
        assert refusal(response, 429)["type"] == "rate_limit_error"
        assert int(response.headers["retry-after"]) > 0
    wait_for(lambda: complete(http).is_success)


@pytest.mark.parametrize("stream", [False, True])
def test_closed_socket_aborts_every_prompt_of_the_request(router, http, stream):
    def has_room():
        return complete(http, n=OPEN_REQUESTS - 1, max_tokens=1).is_success

    # The second prompt is still queued when the socket closes, so no status has been sent.
    body = json.dumps(ENDLESS | {"prompt": [[5], [6]], "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", router.port)) as connection:
        connection.sendall((head + body).encode())
        # Not by asking for room, which could take it from this very request.
        wait_for(lambda: "octavo:open_requests 2.0" in http.get("/metrics").text, "both prompts")
        assert not has_room()
    wait_for(has_room)
    assert complete(http, **ENDLESS | {"max_tokens": 1}).is_success


def test_router_with_tls_reports_its_health_and_a_failure_mid_stream(cluster):
    cert, key = write_certificate(cluster.folder)
    scheduler = cluster.scheduler()
    router = cluster.router(scheduler, ssl_certfile=cert, ssl_keyfile=key, replica_timeout=0)
    verify = ssl.create_default_context(cafile=cert)
    http = httpx2.Client(base_url=router.http_url, verify=verify, timeout=PATIENCE)
    wait_for(lambda: "Listening" in router.log)
    assert http.get("/health/live").is_success
    refusal(http.get("/health"), 503)
    assert http.get("/v1/models").json()["data"] == []
    unserved = http.post("/v1/completions", json=ENDLESS)
    assert refusal(unserved, 503) and unserved.headers["retry-after"]

    worker = cluster.fake_worker(scheduler, b"", **SLOW)
    client = sdk(router.ready()).with_options(http_client=http)
    stream = client.completions.create(**ENDLESS, stream=True)
    next(stream)
    worker.kill()
    with pytest.raises(openai.APIError) as caught:
        list(stream)
    assert caught.value.body["type"] == "server_error"

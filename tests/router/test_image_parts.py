"""Image parts in every API, over a fake whose tokens depend on each image's bytes and place."""

import base64
import json

import httpx2
import pytest

from octavo import Client, SamplingParams
from octavo.batch import run_batch
from octavo_core.api.call import Chat
from octavo_core.errors import InvalidRequest
from tests.support.fake_engine import smollm_bundle
from tests.support.fake_images import BROKEN, BROKEN_ERROR, fake_image
from tests.support.http_apis import ignored_fields
from tests.support.image_prompts import data_url, request_of, say, vision_bundle
from tests.support.openai_api import sdk, wait_for_models
from tests.support.services import PATIENCE, Cluster

CAT, DOG = fake_image(b"a secret cat", (9, 5)), fake_image(b"a secret dog", (9, 5))
BAD = fake_image(b"a secret " + BROKEN)
SHORT = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


@pytest.fixture(scope="module")
def router():
    with Cluster() as cluster:
        scheduler = cluster.scheduler()
        started = cluster.router(scheduler)
        cluster.fake_worker(scheduler, vision_bundle(), name="vision", images=True)
        cluster.fake_worker(scheduler, smollm_bundle(), name="text")
        wait_for_models(sdk(started.ready()), 2)
        yield started
        logs = cluster.logs()
        assert "Traceback" not in logs and "secret" not in logs and digits(CAT)[:16] not in logs


@pytest.fixture(scope="module")
def post(router):
    with httpx2.Client(base_url=router.http_url, timeout=PATIENCE) as http:
        yield lambda path, **body: http.post(path, json={"model": "vision"} | body)


@pytest.fixture(scope="module")
def client(router):
    with Client(router.grpc_address, model="vision", timeout=PATIENCE) as opened:
        yield opened


def digits(file):
    return base64.b64encode(file).decode()


def said(reply):
    return reply["choices"][0]["message"]["content"]


def as_chat(first, second):
    calling = {"role": "assistant", "tool_calls": [CALL]}
    result = say("tool", "Found:", second, tool_call_id="c")
    return {"messages": [say("system", "Be brief."), say("user", "See", first), calling, result]}


def as_responses(first, second):
    def parts(text, file):
        image = {"type": "input_image", "image_url": data_url(file), "detail": "auto"}
        return [{"type": "input_text", "text": text}, image]

    items = [
        {"role": "user", "content": parts("See", first)},
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": parts("Found:", second)},
    ]
    return {"instructions": "Be brief.", "input": items}


def as_messages(first, second):
    def blocks(text, **source):
        return [{"type": "text", "text": text}, {"type": "image", "source": source}]

    found = blocks("Found:", type="base64", media_type="image/jpeg", data=digits(second))
    messages = [
        {"role": "user", "content": blocks("See", type="url", url=data_url(first))},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look"}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": found}],
        },
    ]
    return {"system": "Be brief.", "messages": messages}


def test_every_api_runs_the_same_prompt_with_the_same_images(post, client):
    replies = []
    for files in (CAT, DOG), (DOG, CAT), (CAT, CAT):
        chat = post(CHAT, **as_chat(*files), **SHORT)
        responses = post(RESPONSES, **as_responses(*files), **SHORT)
        messages = post(MESSAGES, **as_messages(*files), **SHORT)
        assert not any(map(ignored_fields, (chat, responses, messages)))
        text = said(chat.json())
        assert responses.json()["output"][0]["content"][0]["text"] == text
        assert messages.json()["content"][0]["text"] == text
        by_grpc = client.chat(as_chat(*files)["messages"], SamplingParams(**SHORT))
        assert by_grpc.outputs[0].text == text
        replies.append(text)
    assert len(set(replies)) == 3


def test_tokenizer_routes_count_what_would_run(post, client):
    chat = as_chat(CAT, DOG)
    ids = request_of(Chat(chat["messages"])).prompt.tolist()
    assert post(CHAT, **chat, **SHORT, return_token_ids=True).json()["prompt_token_ids"] == ids
    assert post("/tokenize", **chat).json()["tokens"] == client.tokenize(chat["messages"]) == ids
    counted = post(f"{MESSAGES}/count_tokens", **as_messages(CAT, DOG))
    assert counted.json() == {"input_tokens": len(ids)}


@pytest.mark.parametrize(
    ("path", "body_of", "fields"),
    [
        (CHAT, as_chat, ("messages[1].content[1]", "messages[3].content[1]")),
        ("/tokenize", as_chat, ("messages[1].content[1]", "messages[3].content[1]")),
        (RESPONSES, as_responses, ("input[0].content[1]", "input[2].output[1]")),
        *(
            (path, as_messages, ("messages[0].content[1]", "messages[2].content[0].content[1]"))
            for path in (MESSAGES, f"{MESSAGES}/count_tokens")
        ),
    ],
)
def test_error_names_the_image_as_its_caller_wrote_it(post, path, body_of, fields):
    def refusal(*files, **more):
        response = post(path, **body_of(*files), **more)
        assert response.status_code == 400 and "secret" not in response.text
        return response.json()["error"]["message"]

    assert refusal(CAT, BAD) == f"{fields[1]}: {BROKEN_ERROR}"
    assert refusal(b"", DOG) == f"{fields[0]}: is an image of no bytes"
    assert refusal(CAT, DOG, model="text") == f"{fields[0]}: is an image, and text takes no images"


def test_client_names_a_broken_image_and_other_media(client):
    with pytest.raises(InvalidRequest, match=rf"^messages\[3\].content\[1\]: {BROKEN_ERROR}"):
        client.chat(as_chat(CAT, BAD)["messages"])
    with pytest.raises(InvalidRequest, match="videos are not supported"):
        client.chat([{"role": "user", "content": [{"type": "video_url", "video_url": "data:,"}]}])


def test_url_may_be_a_string_and_detail_is_listed_as_ignored(post):
    url = data_url(CAT)
    parts = [{"type": "image_url", "image_url": url}, {"image_url": {"url": url, "detail": "low"}}]
    reply = post(CHAT, messages=[{"role": "user", "content": parts}], **SHORT)
    assert ignored_fields(reply) == ["messages[0].content[1].image_url.detail"]
    usual = post(CHAT, messages=[say("user", CAT, CAT)], **SHORT)
    assert said(reply.json()) == said(usual.json())


@pytest.mark.parametrize(
    ("path", "part", "error"),
    [
        (CHAT, {"type": "input_audio"}, "type: audio clips are not"),
        (CHAT, {"type": "video_url"}, "type: videos are not"),
        (CHAT, {"type": "image_embeds"}, "type: embeddings of images are not"),
        (CHAT, {"type": "image_url", "image_url": {}}, "image_url.url: is required"),
        (RESPONSES, {"type": "input_image", "file_id": "f"}, "file_id: is not supported"),
        (MESSAGES, {"type": "image", "source": {"type": "file"}}, "source.type: files are not"),
    ],
)
def test_part_that_cannot_be_served_is_refused_by_name(post, path, part, error):
    key = "input" if path == RESPONSES else "messages"
    message = post(path, **{key: [{"role": "user", "content": [part]}]}).json()["error"]["message"]
    assert message.startswith(f"{key}[0].content[0].{error}")


def test_prompt_logprobs_cover_the_images_tokens_and_echo_leaves_images_out(post):
    messages = [say("user", CAT), say("assistant", DOG, "It is")]
    options = {"continue_final_message": True, "add_generation_prompt": False, "echo": True}
    reply = post(CHAT, messages=messages, prompt_logprobs=0, **options, **SHORT).json()
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    assert said(reply).startswith("It is")


@pytest.mark.slow
def test_batch_file_takes_a_line_of_large_images(router, post, tmp_path):
    large = [fake_image(bytes([n]) * (13 << 20)) for n in (1, 2)]
    bodies = [{"model": "vision", **as_chat(*files), **SHORT} for files in (large, (CAT, BAD))]
    lines = [{"custom_id": n, "url": CHAT, "body": body} for n, body in enumerate(bodies)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run_batch(tmp_path / "in.jsonl", tmp_path / "out.jsonl", server=router.http_url)
    results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    good, bad = (each["response"] for each in sorted(results, key=lambda each: each["custom_id"]))
    assert said(good["body"]) == said(post(CHAT, **bodies[0]).json())
    assert bad["body"]["error"]["param"] == "messages[3].content[1]"

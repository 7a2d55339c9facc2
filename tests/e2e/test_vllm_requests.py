"""Requests and a command line as vLLM's users write them, against a server of a real model."""

import json
import re
import shutil
from functools import partial
from typing import Literal

import httpx2
import jsonschema
import pydantic
import pytest
import tokenizers
import torch

from gpu_worker.checkpoint.hub import fetch_tokenizer
from tests.support.checkpoints import edit_config, edit_weights
from tests.support.fake_engine import EOS, MODEL
from tests.support.http_apis import ignored_fields
from tests.support.openai_api import user
from tests.support.schemas import record
from tests.support.services import PATIENCE, Cluster

pytestmark = pytest.mark.slow

# It reads a message's content only as a list of parts.
PARTS_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% endif %}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VLLM_FLAGS = "--max-model-len 2k --dtype half -tp 1 --seed 0 --enable-chunked-prefill"


def post(service, route, **body):
    body = {"temperature": 0, "max_tokens": 3} | body
    return httpx2.post(service.http_url + route, json=body, timeout=PATIENCE)


def chat(service, **body):
    return post(service, "/v1/chat/completions", **{"messages": user("Hello")} | body)


def succeeded(response):
    assert response.is_success, response.text
    return response.json()


def completion(service, **body):
    return succeeded(post(service, "/v1/completions", **{"prompt": "Snow is"} | body))["choices"][0]


def prompt_ids(service, **body):
    choice = completion(service, prompt="a b c d e", return_token_ids=True, **body)
    return choice["prompt_token_ids"]


def prompt_of(service, messages, **body):
    reply = succeeded(chat(service, messages=messages, return_token_ids=True, **body))
    return succeeded(post(service, "/detokenize", tokens=reply["prompt_token_ids"]))["prompt"]


def fill_in(service, schema, **body):
    wanted = {"type": "json_schema", "json_schema": {"name": "form", "schema": schema}}
    body = {"messages": user("Answer in short JSON."), "max_tokens": 80} | body
    return chat(service, response_format=wanted, **body)


def valid_answer(response, schema):
    answer = json.loads(succeeded(response)["choices"][0]["message"]["content"])
    jsonschema.validate(answer, schema)
    return answer


def test_call_that_was_cut_off_can_be_sent_back(server):
    parameters = record(text={"type": "string", "minLength": 200})
    tools = [{"type": "function", "function": {"name": "write", "parameters": parameters}}]
    question = user("Write about snow.")
    cut = chat(server, messages=question, tools=tools, tool_choice="required", max_tokens=30)
    message = succeeded(cut)["choices"][0]["message"]
    [call] = message["tool_calls"]
    with pytest.raises(json.JSONDecodeError):
        json.loads(call["function"]["arguments"])
    result = {"role": "tool", "tool_call_id": call["id"], "content": "That was cut off."}
    prompt = prompt_of(server, [*question, message, result], tools=tools)
    assert call["function"]["arguments"][-5:] in prompt and "That was cut off." in prompt


def test_earlier_refusal_is_in_the_prompt(server):
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "Not today."}]}
    assert "Not today." in prompt_of(server, [*user("Sing."), refusal, *user("Hum, then.")])


SCHEMAS = {
    "a key under a pattern too": record(stars={"type": "integer", "minimum": 1, "maximum": 5})
    | {"patternProperties": {"^stars$": {"type": "integer"}}},
    "Zod's optional": record(
        ok={"anyOf": [{"anyOf": [{"not": {}}, {"type": "boolean"}]}, {"type": "null"}]}
    ),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_schema_as_libraries_write_it_gets_a_valid_answer(server, name):
    valid_answer(fill_in(server, SCHEMAS[name]), SCHEMAS[name])


def test_union_whose_tags_have_defaults_is_accepted(server):
    class Dot(pydantic.BaseModel):
        kind: Literal["dot"] = "dot"
        red: bool

    class Box(pydantic.BaseModel):
        kind: Literal["box"] = "box"
        open: bool

    class Drawing(pydantic.BaseModel):
        shape: Dot | Box = pydantic.Field(discriminator="kind")

    succeeded(fill_in(server, Drawing.model_json_schema(), max_tokens=8))


def test_keys_of_a_record_match_their_pattern(server):
    schema = {"type": "object", "propertyNames": {"pattern": "^[a-z]+$"}}
    schema["additionalProperties"] = {"type": "integer"}
    response = fill_in(server, schema, messages=user('Copy this JSON: {"Red Apples": 3}'))
    text = succeeded(response)["choices"][0]["message"]["content"]
    keys = re.findall(r'"([^"]*)"', text)
    assert keys and all(re.fullmatch("[a-z]+", key) for key in keys)


@pytest.mark.parametrize("name", ["path", "binary"])
def test_format_that_only_annotates_is_accepted(server, name):
    succeeded(fill_in(server, record(value={"type": "string", "format": name}), max_tokens=2))


def test_set_is_accepted_and_its_keyword_named(server):
    numbers = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    response = fill_in(server, record(value=numbers), max_tokens=2)
    assert response.headers["x-octavo-dropped-keywords"].endswith("value.uniqueItems")


def test_schema_does_not_start_again_in_a_continued_message(server):
    schema, start = record(hot={"type": "boolean"}), '{"hot":'
    messages = [*user("Is fire hot?"), {"role": "assistant", "content": start}]
    open_ended = {"continue_final_message": True, "add_generation_prompt": False}
    response = fill_in(server, schema, messages=messages, **open_ended)
    assert response.status_code == 400 and "continue_final_message" in response.text


def test_fields_without_effect_are_named(server):
    named = ignored_fields(chat(server, keep_alive="5m", reasoning_effort="medium"))
    assert named == ["keep_alive", "reasoning_effort"]


def test_stop_string_may_be_a_special_token(server):
    body = {"stop": ["<|im_start|>"], "logit_bias": {"1": 100}, "return_token_ids": True}
    choice = completion(server, **body)
    assert (choice["finish_reason"], choice["token_ids"]) == ("stop", [1])


def test_fields_that_were_not_asked_for_are_null(server):
    choice = completion(server)
    assert choice["prompt_logprobs"] is choice["prompt_token_ids"] is None


def test_own_token_is_the_first_of_its_alternatives(server):
    choice = completion(server, prompt="Snow is plaid", max_tokens=0, echo=True, logprobs=1)
    logprobs = choice["logprobs"]
    tops = logprobs["top_logprobs"][1:]
    assert [next(iter(top)) for top in tops] == logprobs["tokens"][1:]
    assert max(map(len, tops)) == 2


def test_logprobs_of_chosen_ids_are_reported(server):
    body = {"logprobs": 1, "logprob_token_ids": [100, 200], "return_tokens_as_token_ids": True}
    for top in completion(server, **body)["logprobs"]["top_logprobs"]:
        assert {"token_id:100", "token_id:200"} <= set(top)


def test_prompt_is_truncated_on_the_side_that_is_named(server):
    ids = partial(prompt_ids, server)

    kept = [ids(truncate_prompt_tokens=2, truncation_side=side) for side in ("left", "right")]
    assert kept == [ids()[-2:], ids()[:2]]


def test_prompt_text_and_the_tokenizer_are_shown(server):
    shown = succeeded(chat(server, return_prompt_text=True))["prompt_text"]
    assert shown == prompt_of(server, user("Hello"))
    library = tokenizers.Tokenizer.from_file(str(fetch_tokenizer(MODEL) / "tokenizer.json"))
    counted = succeeded(post(server, "/tokenize", messages=user("Hello"), add_special_tokens=True))
    assert counted["tokens"] == library.encode(shown).ids
    info = httpx2.get(f"{server.http_url}/tokenizer_info", timeout=PATIENCE).json()
    assert info["tokenizer_class"] == "GPT2Tokenizer"


@pytest.fixture(scope="module")
def altered(server, tmp_path_factory):
    """A copy of the model with a BOS, a default length and stale tensors, under vLLM's flags."""
    folder = shutil.copytree(fetch_tokenizer(MODEL), tmp_path_factory.mktemp("altered") / "model")
    edit_config(folder, name="generation_config.json", max_new_tokens=5)
    rotary = "model.layers.0.self_attn.rotary_emb"
    edit_weights(folder, add={f"{rotary}.{name}_cached": torch.ones(8) for name in ("cos", "sin")})
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    with Cluster() as cluster:
        words = folder, *VLLM_FLAGS.split(), "--served-model-name", "small", "tiny"
        yield cluster.octavo("serve", *words, chat_template=PARTS_TEMPLATE).ready()


def test_vllm_flags_give_the_names_and_the_context(altered):
    models = httpx2.get(f"{altered.http_url}/v1/models", timeout=PATIENCE).json()["data"]
    assert {(each["id"], each["max_model_len"]) for each in models} == {
        ("small", 2000),
        ("tiny", 2000),
    }
    succeeded(chat(altered, model="tiny"))


def test_template_that_reads_only_parts_shows_the_question(altered):
    assert "Why is snow white?" in prompt_of(altered, user("Why is snow white?"))


def test_reply_ends_at_the_length_that_the_model_names(altered):
    reply = succeeded(chat(altered, max_tokens=None, logit_bias={EOS: -100}))
    assert reply["usage"]["completion_tokens"] == 5


def test_truncated_prompt_keeps_its_bos(altered):
    ids = partial(prompt_ids, altered)

    assert ids(truncate_prompt_tokens=4) == [0, *ids()[-3:]]

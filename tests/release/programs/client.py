"""A user's program, written for release 0.1.0. It prints what it saw, as JSON.

python client.py grpc ADDRESS | http URL | llm MODEL
"""

import asyncio
import json
import sys

import grpc
import openai

import octavo
from octavo import AsyncClient, Client, SamplingParams
from octavo_core.pb import inference_pb2 as pb
from octavo_core.pb.inference_pb2_grpc import InferenceStub

KEY, PROMPT = "a-key", "The capital of France is"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüße 🙂"}]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA |= {"additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "report", "parameters": SCHEMA}}]
SETTINGS = [
    {},
    {"n": 2, "logprobs": 2, "prompt_logprobs": 1},
    {"temperature": 0.8, "seed": 7, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"stop": ".", "include_stop_str_in_output": True},
    {"logit_bias": {42: 100}, "stop_token_ids": [42], "min_tokens": 2},
    {"logit_bias": {2: 100}, "ignore_eos": True, "skip_special_tokens": False},
    {"json_schema": SCHEMA, "max_tokens": 16},
    {"regex": "[0-9]{3}"},
    {"choice": ["Paris", "Rome"]},
    {"lark_grammar": 'start: "yes" | "no"'},
]


def params(**settings):
    return SamplingParams(**{"temperature": 0, "max_tokens": 6} | settings)


def read(thing, names):
    return {name: getattr(thing, name) for name in names.split()}


def positions(listed):
    return listed and [
        at and {i: read(each, "logprob rank decoded_token") for i, each in at.items()}
        for at in listed
    ]


def shown(result):
    names = "index text token_ids finish_reason stop_reason error cumulative_logprob"
    outputs = [
        read(each, names)
        | read(each.usage, "prompt_tokens completion_tokens")
        | read(each.receipt, "preemptions migrations drafted_tokens accepted_tokens")
        | {"logprobs": positions(each.logprobs)}
        for each in result.outputs
    ]
    about = read(result, "request_id prompt_token_ids finished")
    return about | {"outputs": outputs, "prompt_logprobs": positions(result.prompt_logprobs)}


def streamed(deltas):
    tokens = [token for delta in deltas for token in delta.token_ids]
    return ["".join(delta.text for delta in deltas), tokens, deltas[-1].finish_reason]


def failure(call):
    try:
        call()
    except octavo.OctavoError as error:
        return [type(error).__name__, getattr(error, "field", None)]
    except openai.APIStatusError as error:
        return [error.status_code, error.type, error.code, error.param]


def by_grpc(address):
    with Client(address, api_key=KEY, timeout=120) as client:
        [model] = client.models()
        yield "model", read(model, "name max_model_len vocab_size replicas")
        yield "tokens", [client.tokenize(PROMPT), client.tokenize(CHAT)]
        for settings in SETTINGS:
            yield str(settings), shown(client.generate(PROMPT, params(**settings), request_id="r"))
        yield "ids", shown(client.generate([5, 6], params(), priority=-1, cache_salt="s"))
        yield "chat", shown(client.chat(CHAT, params(), model=model.name, chat_template_kwargs={}))
        opened = [*CHAT, {"role": "assistant", "content": "Hallo"}]
        yield "continued", shown(client.chat(opened, params(), continue_final_message=True))
        yield "stream", streamed(list(client.generate_stream(PROMPT, params())))
        yield "chat stream", streamed(list(client.chat_stream(CHAT, params())))
        yield "invalid", failure(lambda: client.generate(PROMPT, params(top_p=2)))
        yield "too long", failure(lambda: client.generate([5] * 5000, params()))
        yield "no model", failure(lambda: client.generate(PROMPT, params(), model="other"))
    yield "no key", failure(Client(address).models)
    yield "async", asyncio.run(by_asyncio(address))
    request = pb.GenerateRequest(prompt=PROMPT, sampling={"temperature": 0, "max_tokens": 6})
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        metadata = [("authorization", f"Bearer {KEY}")]
        yield "stub", streamed(list(InferenceStub(channel).Generate(request, metadata=metadata)))


async def by_asyncio(address):
    async with AsyncClient(address, api_key=KEY) as client:
        results = await asyncio.gather(
            client.generate(PROMPT, params()), client.chat(CHAT, params())
        )
        deltas = [delta async for delta in client.chat_stream(CHAT, params())]
        names = [model.name for model in await client.models()]
        return [*map(shown, results), streamed(deltas), names, await client.tokenize(PROMPT)]


def by_http(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
    [model] = client.models.list()
    shared = {"model": model.id, "temperature": 0, "max_tokens": 6, "seed": 7}

    def chat(**fields):
        return client.chat.completions.create(messages=CHAT, **shared | fields)

    def complete(**fields):
        return client.completions.create(**shared | {"prompt": PROMPT} | fields)

    yield "model", model.to_dict()
    yield "chat", chat(n=2, logprobs=True, top_logprobs=2).to_dict()
    yield "completion", complete(prompt=[PROMPT, "One"], echo=True, logprobs=1).to_dict()
    extras = {"return_token_ids": True, "prompt_logprobs": 1, "guided_choice": ["Paris", "Rome"]}
    yield "extras", complete(extra_body=extras).to_dict()
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
    yield "schema", chat(response_format=wanted, max_tokens=16).to_dict()
    named = {"type": "function", "function": {"name": "report"}}
    # Not its usage: the sample call in the prompt has gained line breaks (docs/upgrading.md).
    yield "tool", chat(tools=TOOLS, tool_choice=named, max_tokens=48).choices[0].to_dict()
    *chunks, last = chat(stream=True, stream_options={"include_usage": True})
    yield (
        "stream",
        ["".join(each.choices[0].delta.content or "" for each in chunks), last.to_dict()],
    )
    for route, body in [("tokenize", {"messages": CHAT}), ("detokenize", {"tokens": [5, 600]})]:
        yield route, client.post(f"{url}/{route}", body=body, cast_to=object)
    yield "tokenizer", client.get(f"{url}/tokenizer_info", cast_to=object)
    yield "invalid", failure(lambda: chat(top_p=2))
    yield "too long", failure(lambda: complete(max_tokens=5000))
    yield "no model", failure(lambda: chat(model="other"))
    yield "no key", failure(client.with_options(api_key="wrong").models.list)


def by_llm(model):
    settings = {"device": "cpu", "max_model_len": 512, "num_gpu_blocks_override": 128}
    with octavo.LLM(model, plan_window=2, enable_prefix_caching=True, **settings) as llm:
        each = [params(**settings) for settings in SETTINGS]
        results = llm.generate([PROMPT] * len(each), each, priority=list(range(len(each))))
        yield "settings", [shown(result) | {"prompt": result.prompt} for result in results]
        prompts = [[5, 6], {"prompt": PROMPT, "cache_salt": "s"}, {"prompt_token_ids": [5, 6]}]
        yield "prompts", list(map(shown, llm.generate(prompts, params(), use_tqdm=False)))
        yield "chats", list(map(shown, llm.chat([CHAT, CHAT[1:]], params())))
        yield "tokens", [llm.detokenize(llm.tokenize(CHAT)), llm.max_model_len]
        yield "invalid", failure(lambda: llm.generate(PROMPT, params(top_p=2)))
        yield "too long", failure(lambda: llm.generate([5] * 5000, params()))
    yield "closed", failure(lambda: llm.generate(PROMPT))
    yield "no setting", failure(lambda: octavo.LLM(model, max_model_length=1))


if __name__ == "__main__":
    use = {"grpc": by_grpc, "http": by_http, "llm": by_llm}[sys.argv[1]]
    seen = dict(use(sys.argv[2]))
    print(json.dumps({"package": octavo.__file__, "seen": seen}))

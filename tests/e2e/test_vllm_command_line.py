"""One real server, started as a user of vLLM would start it."""

import httpx2
import openai
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.openai_api import user
from tests.support.services import Cluster, wait_for
from tests.support.vllm_flags import ROWS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions

COMMONEST = list(dict.fromkeys(row.flag for row in ROWS))[:30]
# Of a flag's rows the last counts, so it must suit the model below.
STARTING = [row for row in ROWS if row.flag in COMMONEST and row.outcome != "refused"]
CONFIG = """\
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
chat-template: "{{ greeting }} {{ name }}: {{ messages[0].content }}"
default-chat-template-kwargs: {greeting: Hello, name: Ada}
hf_overrides:
  max_position_embeddings: 4096
allowed-origins: '["*"]'
num-gpu-blocks-override: 64
device: cpu
kernel-check: off
enforce-eager: true
"""


@pytest.fixture(scope="module")
def server():
    with Cluster() as cluster:
        model = write_checkpoint(cluster.folder / "model", "qwen3_moe", vocab_size=49152)
        config = cluster.folder / "config.yaml"
        config.write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")
        words = ["--model", model, *(word for row in STARTING for word in row.words)]
        yield cluster.octavo("serve", *words, config=config, env={"VLLM_API_KEY": "secret"}).ready()


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="secret") as client:
        yield client


def test_the_30_commonest_flags_start_a_server_under_each_of_its_names(server, client):
    assert len({row.flag for row in STARTING}) == 30
    listed = [(model.id, model.root, model.max_model_len) for model in client.models.list()]
    assert listed == [("first", "first", 2048), ("second", "first", 2048)]
    first, second = (
        client.completions.create(model=name, prompt="Hi", max_tokens=4, temperature=0)
        for name in ("first", "second")
    )
    assert (second.model, second.choices[0].text) == ("first", first.choices[0].text)
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="third", prompt="Hi")


def test_each_harmless_flag_gets_one_log_line(server):
    wait_for(lambda: "Octavo is serving first" in server.log)
    noted = [line.split()[3] for line in server.log.splitlines() if " no effect: " in line]
    assert noted == [row.flag for row in STARTING if row.outcome == "harmless"]
    assert "secret" not in server.log


def test_vllms_variable_guards_the_server(server):
    reply = httpx2.post(f"{server.http_url}/v1/completions", json={"prompt": "Hi"})
    assert reply.status_code == 401


def test_a_json_list_of_origins_lets_them_in(server):
    headers = {"Origin": "http://app.test", "Access-Control-Request-Method": "POST"}
    reply = httpx2.options(f"{server.http_url}/v1/completions", headers=headers)
    assert reply.headers["access-control-allow-origin"] == "*"


def test_lists_of_tokens_reach_the_ranks_and_come_back_as_logprobs(client):
    lists = {"allowed_token_ids": [50, 60], "logprob_token_ids": [60, 7]}
    body = lists | {"return_tokens_as_token_ids": True}
    chat = client.chat.completions.create(
        model="first", messages=user("Hi"), max_tokens=6, logprobs=True, extra_body=body
    )
    entries = chat.choices[0].logprobs.content
    assert len(entries) == 6
    for entry in entries:
        assert entry.token in ("token_id:50", "token_id:60")
        assert [each.token for each in entry.top_logprobs] == ["token_id:60", "token_id:7"]
    text = client.completions.create(model="first", prompt="Hi", logprobs=0, extra_body=body)
    assert {"token_id:60", "token_id:7"} <= text.choices[0].logprobs.top_logprobs[0].keys()
    with pytest.raises(openai.BadRequestError, match="needs logprobs"):
        client.completions.create(model="first", prompt="Hi", extra_body=body)


def test_a_requests_template_variables_beat_the_defaults(client):
    more = {"chat_template_kwargs": {"name": "Bob"}, "return_prompt_text": True}
    reply = client.chat.completions.create(
        model="first", messages=user("Hi"), max_tokens=1, extra_body=more
    )
    assert reply.prompt_text == "Hello Bob: Hi"

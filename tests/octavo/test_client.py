"""The clients and `octavo chat`, against a real router and scheduler with fake workers."""

import asyncio
import io
import json
import os
import signal
import subprocess
from contextlib import aclosing

import pytest

import octavo
from octavo import AsyncClient, Client, SamplingParams
from octavo.chat import run_chat
from octavo_core.protocol.request import Sampling
from tests.support.certificates import write_certificate
from tests.support.fake_engine import expected_output, script
from tests.support.fake_images import BROKEN, BROKEN_ERROR, fake_image
from tests.support.services import OCTAVO, PATIENCE, Cluster, free_port, run_octavo, wait_for
from tests.support.texts import smollm

KEY, FAILS = "a-key", 999
FOUR = SamplingParams(max_tokens=4, temperature=0)
# "slow" runs one request at a time, and this one would keep it busy for longer than any test waits.
ENDLESS = SamplingParams(max_tokens=8000, ignore_eos=True)
ASK = [{"role": "user", "content": script("Grüße 🙂")}]


@pytest.fixture(scope="module")
def options():
    """What a client needs to reach a router that wants TLS and a key."""
    with Cluster() as cluster:
        cert, key = write_certificate(cluster.folder)
        scheduler = cluster.scheduler()
        cluster.fake_worker(scheduler, name="fast", max_model_len=128, fail_on=FAILS)
        cluster.fake_worker(scheduler, name="slow", max_num_seqs=1, step_seconds=0.05, images=True)
        router = cluster.router(scheduler, api_key=KEY, ssl_certfile=cert, ssl_keyfile=key)
        cluster.ready()
        found = {"address": router.grpc_address, "api_key": KEY, "ca_file": cert, "model": "fast"}
        with Client(**found) as client:
            wait_for(lambda: len(client.models()) == 2, "both models")
        yield found


@pytest.fixture
def client(options):
    with Client(**options, timeout=PATIENCE) as opened:
        yield opened


@pytest.fixture
async def async_client(options):
    async with AsyncClient(**options, timeout=PATIENCE) as opened:
        yield opened


def test_generate_takes_text_or_ids(client):
    ids = client.tokenize("one two")
    assert ids == smollm().encode("one two")
    for prompt in ("one two", ids):
        [output] = client.generate(prompt, FOUR).outputs
        assert output.token_ids == expected_output(ids, Sampling(max_tokens=4))
        assert (output.text, output.finish_reason) == (smollm().decode(output.token_ids), "length")


def test_streamed_choices_add_up_to_the_unstreamed_ones(client):
    params = SamplingParams(max_tokens=9, n=3, logprobs=1, prompt_logprobs=1, seed=5)
    unstreamed, deltas = (
        client.generate([4, 5], params),
        list(client.generate_stream([4, 5], params)),
    )
    assert len({output.text for output in unstreamed.outputs}) == 3
    for output in unstreamed.outputs:
        assert "".join(d.text for d in deltas if d.index == output.index) == output.text
        assert (output.cumulative_logprob, output.receipt.seed) == (-9, 5)
    assert unstreamed.prompt_logprobs == [None, {5: octavo.Logprob(-1, 1, smollm().token_text(5))}]


def test_chat_streamed_and_not(client):
    [output] = client.chat(ASK).outputs
    assert output.text == "".join(delta.text for delta in client.chat_stream(ASK)) == "Grüße 🙂"
    assert output.usage.prompt_tokens == len(client.tokenize(ASK))
    assert len(client.tokenize(ASK, add_generation_prompt=False)) < output.usage.prompt_tokens


def test_cache_salt_reaches_the_server(client):
    cached = [client.generate([7] * 40, FOUR, cache_salt=salt).num_cached_tokens for salt in "aab"]
    assert cached == [0, 32, 0]


def test_models_are_listed(client):
    listed = [(model.name, model.max_model_len, model.replicas) for model in client.models()]
    assert listed == [("fast", 128, 1), ("slow", 8192, 1)]


async def test_async_client_gives_the_same_answers_concurrently(client, async_client):
    results = await asyncio.gather(*(async_client.generate([i], FOUR) for i in range(20)))
    wanted = [expected_output([i], Sampling(max_tokens=4)) for i in range(20)]
    assert [result.outputs[0].token_ids for result in results] == wanted
    assert (await async_client.chat(ASK)).outputs[0].text == "Grüße 🙂"
    assert "".join([delta.text async for delta in async_client.chat_stream(ASK)]) == "Grüße 🙂"
    assert await async_client.tokenize(ASK) == client.tokenize(ASK)
    assert await async_client.models() == client.models()


@pytest.mark.parametrize(
    ("kind", "message", "prompt", "params", "more"),
    [
        (octavo.InvalidRequest, "^top_p: ", [1], SamplingParams(top_p=2), {}),
        (octavo.ContextTooLong, "200 tokens.* 128 ", [1] * 200, FOUR, {}),
        (octavo.ModelNotFound, "absent", [1], FOUR, {"model": "absent"}),
        (octavo.RequestFailed, "told to fail", [FAILS], FOUR, {}),
        (octavo.TimedOut, "timeout", [1], ENDLESS, {"model": "slow", "timeout": 0.2}),
        (TypeError, "max_tokens", [1], None, {"max_tokens": 1}),
    ],
)
async def test_statuses_become_octavos_errors(
    client, async_client, kind, message, prompt, params, more
):
    with pytest.raises(kind, match=message):
        client.generate(prompt, params, **more)
    with pytest.raises(kind, match=message):
        await async_client.generate(prompt, params, **more)


async def test_request_past_the_size_limit_is_refused_by_name(client, async_client):
    params = SamplingParams(regex="a" * (96 << 20))
    with pytest.raises(octavo.InvalidRequest, match=r"^request: "):
        client.generate([1], params)
    with pytest.raises(octavo.InvalidRequest, match=r"^request: "):
        await async_client.generate([1], params)


@pytest.mark.parametrize("api_key", [None, "wrong", "clé\n"])
def test_missing_or_wrong_key_is_refused(options, api_key):
    with pytest.raises(octavo.Unauthenticated), Client(**options | {"api_key": api_key}) as client:
        client.models()


@pytest.mark.parametrize("tls", [False, True])
def test_server_is_not_used_without_trusting_its_certificate(options, tls):
    changed = options | {"ca_file": None, "tls": tls}
    with Client(**changed) as client, pytest.raises(octavo.Unavailable, match="TLS"):
        client.models()


def test_leaving_a_stream_stops_its_work(client):
    for _ in client.generate_stream([1], ENDLESS, model="slow"):
        break
    stream = client.generate_stream([1], ENDLESS, model="slow")
    next(stream)
    stream.close()
    assert client.generate([1], FOUR, model="slow").outputs[0].finish_reason == "length"


async def test_leaving_or_cancelling_an_async_stream_stops_its_work(async_client):
    async for _ in async_client.generate_stream([1], ENDLESS, model="slow"):
        break
    async with aclosing(async_client.generate_stream([1], ENDLESS, model="slow")) as stream:
        await anext(stream)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(async_client.generate([1], ENDLESS, model="slow"), 0.3)
    result = await async_client.generate([1], FOUR, model="slow")
    assert result.outputs[0].finish_reason == "length"


@pytest.fixture
def talk(options, monkeypatch, capsys):
    """Types lines into the chat. Gives what it printed, and the messages of each request."""
    sent, stream = [], AsyncClient.chat_stream

    def watched(self, messages, *arguments, **more):
        sent.append([message["content"] for message in messages])
        return stream(self, messages, *arguments, **more)

    def talk(*lines, **more):
        monkeypatch.setattr(AsyncClient, "chat_stream", watched)
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        run_chat(**options | more)
        return capsys.readouterr(), sent

    return talk


@pytest.fixture
def photos(tmp_path):
    files = {"one.png": fake_image(b"1"), "my two.png": fake_image(b"2"), "bad.png": BROKEN}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    return [str(tmp_path / name) for name in files]


def with_image(content, text):
    return [{"type": "image", "image": fake_image(content)}, {"type": "text", "text": text}]


def test_chat_sends_each_image_with_the_next_message_and_keeps_it_in_the_history(talk, photos):
    ask = script("Yes")
    lines = ask, f"/image '{photos[1]}'", ask, f"/image {photos[0]}", "/clear", ask
    printed, sent = talk(*lines, model="slow", images=photos[:1])
    first = with_image(b"1", ask)
    assert sent == [[first], [first, "Yes", with_image(b"2", ask)], [ask]]
    assert printed.out == "Yes\n" * 3


def test_chat_names_a_broken_image_by_its_path_and_goes_on_without_it(talk, photos, monkeypatch):
    monkeypatch.setattr("io.StringIO", type("Terminal", (io.StringIO,), {"isatty": lambda _: True}))
    printed, sent = talk("/image", "What?", ask := script("Yes"), model="slow", images=photos)
    assert f"error: {photos[2]}: {BROKEN_ERROR}" in printed.err and "needs the path" in printed.err
    assert sent[1] == [ask]
    with pytest.raises(octavo.InvalidRequest, match=r"one\.png: fast takes no images"):
        talk(images=photos)


def test_chat_forgets_the_oldest_images_when_there_are_too_many(talk, photos, monkeypatch):
    monkeypatch.setattr("octavo.chat.MAX_PROMPT_IMAGE_BYTES", len(fake_image(b"1")))
    ask = script("Yes")
    printed, sent = talk(ask, f"/image {photos[1]}", ask, model="slow", images=photos[:1])
    assert sent[1] == [with_image(b"2", ask)] and "too many images" in printed.err


def test_chat_keeps_history_until_it_is_cleared(talk):
    one, two = script("One."), script("Two.")
    printed, sent = talk(one, "", two, "/clear", one, "/quit", two, system="Be brief.")
    assert printed.out == "One.\nTwo.\nOne.\n"
    assert sent == [["Be brief.", one], ["Be brief.", one, "One.", two], ["Be brief.", one]]


def test_chat_forgets_the_oldest_exchange_when_the_context_is_full(talk):
    lines = ["word " * 50 + script(answer) for answer in ("One.", "Two.")]
    printed, sent = talk(*lines)
    assert (printed.out, sent[-1]) == ("One.\nTwo.\n", lines[1:])
    assert "context is full" in printed.err


def test_chat_without_a_key_names_the_flag(talk):
    with pytest.raises(octavo.Unauthenticated, match="needs a valid --api-key"):
        talk("hi", api_key=None)


def test_chat_names_the_models_to_choose_from(talk):
    with pytest.raises(octavo.ModelNotFound, match="--model: fast, slow"):
        talk("hi", model="")


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(options):
    command = [*OCTAVO, "chat", options["address"], "--model", "slow", "--api-key", KEY, "--tls"]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": options["ca_file"]},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as chat:
        try:
            chat.stdin.write(f"ramble\n{script('Still here.')}\n".encode())
            chat.stdin.close()
            assert chat.stdout.read(1)
            chat.send_signal(signal.SIGINT)
            assert chat.wait(PATIENCE) == 0
            assert chat.stdout.read().endswith(b"\nStill here.\n")
        finally:
            chat.kill()


def test_chat_with_no_server_says_how_to_start_one():
    ran = run_octavo("chat", f"127.0.0.1:{free_port()}")
    assert ran.returncode == 1
    assert "`octavo serve MODEL`" in ran.stderr
    assert len(ran.stderr.splitlines()) == 1


def test_real_model_answers_a_chat_and_keeps_to_a_schema(server):
    ask = [{"role": "user", "content": "What is the capital of France?"}]
    schema = {"properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    schema |= {"type": "object", "additionalProperties": False}
    with Client(server.grpc_address) as client:
        free = client.chat(ask, SamplingParams(temperature=0, max_tokens=8))
        bound = client.chat(ask, SamplingParams(temperature=0, json_schema=schema))
    assert "Paris" in free.outputs[0].text
    assert json.loads(bound.outputs[0].text) == {"city": "Paris"}

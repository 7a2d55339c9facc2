"""The real SmolVLM behind real services, on pictures that the tests draw."""

import json

import openai
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from octavo import Client, SamplingParams
from tests.support.image_prompts import say
from tests.support.scraping import metric
from tests.support.services import Cluster, wait_for
from tests.support.vision_checkpoints import saved, user

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FEW_TILES = {"size": {"longest_edge": 1024}}  # at most five, and not seventeen
TOKENS = 24
GREEDY = SamplingParams(temperature=0, max_tokens=TOKENS)


def circle(colour):
    image = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(image).circle((320, 240), 150, colour)
    return image


def sign(word):
    image = Image.new("RGB", (600, 200), "white")
    ImageDraw.Draw(image).text((300, 100), word, "black", ImageFont.load_default(110), "mm")
    return image


def chat(*parts):
    """One turn in OpenAI's form, of texts, pictures and files."""

    files = (saved(each) if isinstance(each, Image.Image) else each for each in parts)
    return [say("user", *files)]


def transformers_answer(parts, **pixels):
    processor = AutoProcessor.from_pretrained(MODEL, **pixels)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    inputs = processor.apply_chat_template(
        [user(*parts)],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


def ask(client, *parts):
    return client.chat(chat(*parts), GREEDY).outputs[0]


@pytest.fixture(scope="module")
def fleet():
    with Cluster() as cluster:
        redis_url = cluster.redis().ready().url
        cluster.the_scheduler = scheduler = cluster.scheduler(redis_url=redis_url)
        cluster.the_router = cluster.router(scheduler, redis_url=redis_url)
        options = {"num_gpu_blocks_override": 512, "mm_processor_kwargs": json.dumps(FEW_TILES)}
        cluster.workers = [cluster.worker(MODEL, scheduler, device="cpu", **options) for _ in "ab"]
        yield cluster.ready()


@pytest.fixture(scope="module")
def client(fleet):
    with Client(fleet.the_router.grpc_address) as connected:
        wait_for(lambda: [model.replicas for model in connected.models()] == [2])
        yield connected


def encoded(fleet):
    return metric(fleet.the_scheduler, "encoded_image_tokens_total")


def test_with_no_flags_it_gives_transformers_tokens_and_reads_a_sign(cluster):
    parts = sign("HARBOUR"), "Which word is written here?"
    server = cluster.serve(MODEL, device="cpu").ready()
    with Client(server.grpc_address) as client:
        answer = ask(client, *parts)
    assert list(answer.token_ids) == transformers_answer(parts)
    assert "harbour" in answer.text.lower()


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ((circle("red"), "Describe this image."), ["red", "circle"]),
        ((circle("green"), sign("OPEN"), "Which word is in the second image?"), ["open"]),
    ],
    ids=["one picture", "two of different sizes"],
)
def test_it_gives_transformers_tokens_and_says_what_is_in_a_picture(client, parts, words):
    answer = ask(client, *parts)
    assert list(answer.token_ids) == transformers_answer(parts, **FEW_TILES)
    assert all(word in answer.text.lower() for word in words), answer.text


def test_a_second_question_finds_its_image_and_another_of_the_same_size_does_not(fleet, client):
    first = ask(client, circle("blue"), "What colour is the circle?")
    before = encoded(fleet)
    second = ask(client, circle("blue"), "What shape is this?")
    assert second.receipt.replica == first.receipt.replica
    assert second.usage.cached_tokens >= 0.9 * second.usage.prompt_tokens
    assert encoded(fleet) == before > 0

    other = ask(client, circle("yellow"), "What colour is the circle?")
    assert other.usage.prompt_tokens == first.usage.prompt_tokens
    assert other.usage.cached_tokens == 0  # an image starts in the first block
    assert encoded(fleet) == before + 5 * 64
    assert "blue" in first.text.lower() and "yellow" in other.text.lower()


def test_a_phones_photo_is_read_upright_through_openais_client(fleet):
    tag = Image.Exif()
    tag[0x0112] = 3  # it was stored upside down
    photo = saved(sign("EXIT").rotate(180), "JPEG", exif=tag)
    with openai.OpenAI(base_url=f"{fleet.the_router.http_url}/v1", api_key="none") as client:
        reply = client.chat.completions.create(
            model=MODEL, messages=chat(photo, "Which word is written here?"), temperature=0
        )
    assert "exit" in reply.choices[0].message.content.lower()


def test_a_stream_about_an_image_goes_on_unchanged_when_its_worker_is_killed(fleet, client):
    messages = chat(sign("WELCOME"), "Describe this image.")
    sampling = SamplingParams(seed=3, temperature=1.0, max_tokens=200, ignore_eos=True)
    [whole] = client.chat(messages, sampling).outputs
    stream = client.chat_stream(messages, sampling)
    deltas = [next(stream)]
    next(each for each in fleet.workers if f" as {whole.receipt.replica}" in each.log).kill()
    deltas += stream
    assert deltas[-1].receipt.migrations == 1
    assert [token for delta in deltas for token in delta.token_ids] == list(whole.token_ids)

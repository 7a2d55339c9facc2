"""Images in `LLM`: its own logic over the fake engine, and its ids against transformers'."""

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoProcessor, ProcessorMixin

from octavo import LLM, InvalidRequest, SamplingParams, Unavailable
from tests.support.fake_engine import FakeEngine, fake_spec
from tests.support.fake_images import BROKEN, PLACEHOLDER, fake_image, image_limits
from tests.support.image_host import ImageHost
from tests.support.image_prompts import data_url, say, vision_bundle, vision_tokenizer
from tests.support.vision_checkpoints import (
    KINDS,
    Reference,
    picture,
    saved,
    user,
    write_vision_checkpoint,
)

FOUR = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
CAT, DOG = fake_image(b"cat", (9, 5)), fake_image(b"dog", (9, 5))
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture
def start(monkeypatch):
    def start(**settings):
        engine = FakeEngine(fake_spec(**image_limits()), vision_bundle())
        monkeypatch.setattr("octavo.llm._start_engine", lambda *_: engine)
        monkeypatch.setattr("octavo.llm.Tokenizer", lambda _: vision_tokenizer())
        return LLM("fake", **settings), engine

    return start


def tokens(results):
    return [result.outputs[0].token_ids for result in results]


def at_url(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def test_generate_with_multi_modal_data_is_the_chat_of_the_same_prompt(start):
    llm, _ = start()
    [chat] = llm.chat([say("user", CAT, "and", DOG)], FOUR)
    assert chat.prompt.count(PLACEHOLDER) == 2
    prompts = [
        {"prompt": chat.prompt, "multi_modal_data": {"image": images, "video": []}}
        for images in ([CAT, data_url(DOG)], [DOG, CAT])
    ]
    same, swapped = tokens(llm.generate(prompts, FOUR))
    assert tokens([chat]) == [same] != [swapped]


def test_batch_decodes_an_image_once_however_many_prompts_show_it(start):
    llm, engine = start()
    llm.chat([[say("user", CAT, "One?")]], FOUR)
    [alone] = engine.images.prepared.values()
    llm.chat([[say("user", DOG, f"{number}?")] for number in range(3)], FOUR)
    assert list(engine.images.prepared.values()) == [alone, alone]


@pytest.mark.parametrize(
    ("prompt", "error"),
    [
        ({"image": [fake_image(BROKEN)]}, r"multi_modal_data.image\[0\]: is not an .*prompt 1 of"),
        ({"image": "cat.png"}, "local files are never read"),
        ({"image": [CAT, DOG]}, "once for each image"),
        ({"image": CAT, "audio": b"a"}, "multi_modal_data.audio: is not supported"),
        ([CAT], "multi_modal_data: must be a dict"),
    ],
)
def test_bad_multi_modal_data_is_refused_by_name(start, prompt, error):
    with pytest.raises(InvalidRequest, match=error):
        start()[0].generate(["Hi", {"prompt": PLACEHOLDER, "multi_modal_data": prompt}], FOUR)


def test_images_beside_token_ids_are_refused(start):
    with pytest.raises(InvalidRequest, match="needs a prompt of text"):
        start()[0].generate({"prompt_token_ids": [1], "multi_modal_data": {"image": CAT}})


def test_closed_llm_says_so_when_asked_for_an_images_tokens(start):
    llm, _ = start()
    llm.close()
    with pytest.raises(Unavailable, match="closed"):
        llm.tokenize([say("user", CAT)])


def test_remote_image_is_fetched_once_and_only_from_an_allowed_host(start):
    with ImageHost() as host:
        chat = at_url(host.offer(CAT))
        with pytest.raises(InvalidRequest, match="allowed-media-domains"):
            start()[0].chat(chat, FOUR)
        assert not host.connections
        llm, _ = start(allowed_media_domains=[host.address])
        first, second, sent = tokens(llm.chat([chat, chat, at_url(data_url(CAT))], FOUR))
    assert first == second == sent and len(host.requests) == 1


def conversations(wide, tall):
    """Newlines beside an image merge with those at the ends of Gemma 3's and SmolVLM's texts."""
    system = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    reply = {"role": "assistant", "content": [{"type": "text", "text": "Shapes."}]}
    return [
        [user(wide)],
        [system, user("Look:\n", wide, "\nWhat is it?", " Say.")],
        [user(wide, tall, "Compare."), reply, user("And this? ", wide, "\n\n")],
    ]


def as_sent(messages, form):
    def part(given):
        return form(given["image"]) if given["type"] == "image" else given

    return [each | {"content": list(map(part, each["content"]))} for each in messages]


def assert_ids_are_the_processors(llm, processor, wide, tall, template=None):
    forms = (
        lambda image: {"type": "image_pil", "image_pil": image},
        lambda image: {"type": "image_url", "image_url": {"url": data_url(saved(image))}},
    )
    for messages in conversations(wide, tall):
        # SmolVLM's own method only adds defaults for video, which would need torchvision.
        [expected] = ProcessorMixin.apply_chat_template(
            processor, messages, chat_template=template, tokenize=True, add_generation_prompt=True
        )
        for form in forms:
            assert llm.tokenize(as_sent(messages, form)) == list(map(int, expected))


@pytest.mark.parametrize(
    "kind",
    [each if each == "gemma3" else pytest.param(each, marks=pytest.mark.slow) for each in KINDS],
)
def test_ids_are_those_of_transformers_processor(tmp_path, kind):
    folder = write_vision_checkpoint(tmp_path, kind)
    processor = Reference(folder).processor
    with LLM(folder, device="cpu", num_gpu_blocks_override=128) as llm:
        template = processor.tokenizer.chat_template
        assert_ids_are_the_processors(llm, processor, picture(60, 24), picture(20, 44), template)


@pytest.mark.slow
def test_ids_are_those_of_smolvlms_own_processor():
    folder = snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt"])
    options = {"device": "cpu", "load_format": "dummy", "num_gpu_blocks_override": 512}
    with LLM(SMOLVLM, **options) as llm:
        processor = AutoProcessor.from_pretrained(folder)
        assert_ids_are_the_processors(llm, processor, picture(640, 200), picture(300, 400))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_prompt_logprobs_after_an_image_are_those_of_transformers(tmp_path, kind):
    reference = Reference(folder := write_vision_checkpoint(tmp_path, kind))
    messages = [user("See ", picture(60, 24), " What is it?")]
    inputs = reference.inputs(messages)
    with torch.inference_mode():
        logprobs = reference.model(**inputs).logits[0, :-1].log_softmax(-1)
    ids = inputs["input_ids"][0, 1:]
    with LLM(folder, device="cpu", dtype="float32", num_gpu_blocks_override=128) as llm:
        [result] = llm.chat(messages, SamplingParams(max_tokens=1, prompt_logprobs=0))
    pairs = zip(result.prompt_logprobs[1:], ids.tolist(), strict=True)
    expected = logprobs.gather(1, ids[:, None])[:, 0].tolist()
    assert [each[id_].logprob for each, id_ in pairs] == pytest.approx(expected, abs=1e-3)

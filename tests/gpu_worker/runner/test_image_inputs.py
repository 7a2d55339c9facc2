"""Images beside the rest of a runner: failures, timing, replay, drafters, adapters and formats."""

import re
import time
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.multimodal.tower import Tower
from gpu_worker.startup.builder import load_runner
from octavo_core.protocol.request import End
from octavo_core.settings.worker import WorkerSettings
from octavo_core.text.tokenizer import Tokenizer
from tests.support.attention_ranks import Ranks
from tests.support.backends import use_backends
from tests.support.checkpoints import write_checkpoint
from tests.support.draft_heads import write_eagle3, write_with_mtp
from tests.support.driving import Driver, assert_same_answers, load
from tests.support.fake_groups import Pipeline, Unconnected
from tests.support.image_journeys import GREEDY, JOURNEYS, TALL, WIDE, Chats, checked, run
from tests.support.replicas import WORKER
from tests.support.serving_adapters import hold
from tests.support.vision_checkpoints import write_vision_checkpoint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vision_checkpoint(tmp_path_factory.mktemp("vision"), "qwen3_vl")


@pytest.fixture(scope="module")
def chats(folder):
    return Chats(folder)


@pytest.fixture(scope="module")
def runner(folder):
    with closing(load(folder)) as runner:
        yield runner


def break_tower(monkeypatch, tokens):
    """For pieces of that length."""
    right = Tower.__call__

    def encode(tower, pieces):
        if any(len(right(tower, [piece])) == tokens for piece in pieces):
            raise RuntimeError("planted")
        return right(tower, pieces)

    monkeypatch.setattr(Tower, "__call__", encode)


@pytest.mark.parametrize("budget", [1, 512])
def test_a_broken_image_fails_its_readers_alone_and_leaves_nothing_cached(
    runner, chats, monkeypatch, budget
):
    driver = Driver(runner, window=3, max_num_batched_tokens=budget)
    wide, span = chats.of(WIDE), chats.two.images[1]
    with monkeypatch.context() as patch:
        break_tower(patch, span.num_embeddings)
        broken, sharing, *others = run(driver, chats.two, chats.again, wide, chats.text)
    assert broken.end == sharing.end == End.FAILED and not broken.token_ids + sharing.token_ids
    assert broken.error == sharing.error == "image 2 could not be encoded (RuntimeError)"
    for chat, answer in zip((wide, chats.text), others, strict=True):
        chat.check(answer)
    [retried] = checked(driver, chats.two)
    assert retried.cached_tokens <= span.start


def test_a_broken_image_spares_a_request_that_shares_the_text_before_it(folder, chats, monkeypatch):
    """PyTorch's attention lets a NaN reach the earlier tokens of its chunk."""
    bad, good = (chats.of("Say briefly what this picture shows:", each) for each in (TALL, WIDE))
    use_backends(monkeypatch, TorchOps())
    with closing(load(folder)) as runner:
        break_tower(monkeypatch, bad.images[0].num_embeddings)
        broken, sound = run(Driver(runner), bad, good)
    good.check(sound)
    assert broken.end == End.FAILED and sound.cached_tokens


def test_the_last_stage_reports_an_image_that_the_first_could_not_encode(
    folder, chats, monkeypatch
):
    settings = WorkerSettings(**WORKER, dtype="float32", kernel_check="off", enforce_eager=True)
    groups = [Unconnected(rank=rank, pp_size=2) for rank in range(2)]
    stages = [load_runner(str(folder), settings, group) for group in groups]
    engine = Pipeline(stages)
    engine.images = stages[0].images
    break_tower(monkeypatch, chats.two.images[0].num_embeddings)
    broken, whole = run(Driver(engine, max_num_batched_tokens=8), chats.two, chats.one)
    assert broken.error.startswith("image 1 has no finite embeddings")
    chats.one.check(whole)


def test_a_plan_that_cuts_a_two_way_piece_is_refused(runner, chats, monkeypatch):
    monkeypatch.setattr(runner.image_inputs, "_two_way", True)
    with pytest.raises(ValueError, match="cuts an image"):
        run(Driver(runner, max_num_batched_tokens=3), chats.one)


def test_encoding_counts_as_the_devices_work(runner, chats, monkeypatch):
    right, clock = Tower.__call__, [0.0]

    def encode(*arguments):
        clock[0] += 1000
        return right(*arguments)

    now = time.perf_counter
    monkeypatch.setattr(Tower, "__call__", encode)
    monkeypatch.setattr(
        "gpu_worker.platform.copies.time", Mock(perf_counter=lambda: now() + clock[0])
    )
    run(driver := Driver(runner), chats.one)
    first = driver.results[0]
    assert first.device_seconds >= 1000 > first.idle_seconds + first.draft_seconds


def test_only_steps_with_image_tokens_are_eager(runner, chats, monkeypatch):
    forward = Mock(wraps=runner.model_forward.model.forward)
    monkeypatch.setattr(runner.model_forward.model, "forward", forward)
    checked(Driver(runner, steps=4, max_num_batched_tokens=6), chats.two)
    batches = [call.args[0] for call in forward.call_args_list]
    assert sum(len(batch.images.indices) for batch in batches) == sum(
        span.num_embeddings for span in chats.two.images
    )


@pytest.mark.parametrize("grammar", ["", "start: /[a-f]{9}/"])
def test_a_prompt_may_end_in_an_image(runner, chats, grammar):
    """Its last token samples as a decoding one does, but must get a plan of one step."""
    chat, sampling = chats.one, replace(GREEDY, max_tokens=6, grammar=grammar)
    end = chat.images[0].end
    cut = replace(chat, inputs={"input_ids": chat.inputs["input_ids"][:, :end]})
    stepped = run(Driver(runner, steps=3, max_num_batched_tokens=1), cut, sampling=sampling)
    assert_same_answers(stepped, run(Driver(runner), cut, sampling=sampling))
    assert len(stepped[0].token_ids) == 6


def test_prompt_logprobs_are_transformers(runner, chats):
    driver, chat = Driver(runner, max_num_batched_tokens=11), chats.two
    [answer] = run(driver, chat, sampling=replace(GREEDY, prompt_logprobs=0))
    with torch.inference_mode():
        logprobs = chat.model(**chat.inputs).logits[0, :-1].log_softmax(-1)
    expected = logprobs.gather(1, torch.tensor(chat.prompt[1:])[:, None])[:, 0]
    np.testing.assert_allclose(answer.prompt_logprobs.chosen, expected, atol=3e-4)


def test_a_grammar_chooses_from_transformers_logits(runner, chats):
    stop_ids = frozenset(runner.spec.model.eos_ids)
    sampling = replace(GREEDY, grammar="start: /[a-f]{4}/", stop_ids=stop_ids)
    [answer] = run(Driver(runner), chats.two, sampling=sampling)
    text = Tokenizer(runner.tokenizer_bundle).decode(answer.token_ids[:-1])
    assert re.fullmatch("[a-f]{4}", text)
    expected = chats.two.logprobs[0, answer.token_ids[0]]
    np.testing.assert_allclose(answer.logprobs.chosen[0], expected, atol=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["itself", "a narrow vocabulary", "eagle3"])
def test_no_drafter_changes_the_output(folder, chats, tmp_path, drafter):
    settings = {"spec_model": str(folder), "spec_tokens": 3}
    if drafter == "a narrow vocabulary":  # which ends before the image's tokens
        settings["spec_model"] = str(write_checkpoint(tmp_path))
    if drafter == "eagle3":
        settings["spec_model"] = str(write_eagle3(tmp_path, {"vocab_size": 320}))
    with closing(load(folder, **settings)) as runner:
        driver = Driver(runner, drafts=[3, 0, 1], max_num_batched_tokens=9)
        answers = checked(driver, chats.two, chats.one, chats.text) + checked(driver, chats.again)
    assert all(answer.drafted for answer in answers)
    assert drafter != "itself" or answers[2].accepted == answers[2].drafted


@pytest.mark.slow
def test_a_multi_token_head_changes_no_output(tmp_path):
    chats = Chats(write_with_mtp(tmp_path, "qwen3_5", write_vision_checkpoint))
    with closing(load(tmp_path, spec_method="mtp", spec_tokens=3)) as runner:
        driver = Driver(runner, drafts=[3, 0, 1], max_num_batched_tokens=9)
        answers = checked(driver, chats.two, chats.one) + checked(driver, chats.again)
    assert all(answer.drafted for answer in answers)


@pytest.mark.slow
def test_an_adapter_gives_pefts_answer_beside_the_base(folder, chats, tmp_path):
    from peft import LoraConfig, get_peft_model

    adapted, modules = Chats(folder), r".*language_model.*\.(\w+_proj|embed_tokens)"
    config = LoraConfig(r=4, lora_alpha=2, target_modules=modules, init_lora_weights=False)
    with torch.inference_mode(False):
        get_peft_model(adapted.reference.model, config).save_pretrained(
            tmp_path, save_embedding_layers=False
        )
    with closing(load(folder, enable_lora=True)) as runner:
        driver = Driver(runner, max_num_batched_tokens=16)
        answer = chats.two.submit(driver, adapter=hold(runner, tmp_path))
        checked(driver, chats.two)
    adapted.two.check(answer, tolerance=1e-3)
    assert adapted.two.tokens != chats.two.tokens


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
@pytest.mark.parametrize(
    "settings",
    [{"quantization": "int8"}, {"kv_cache_dtype": "fp8"}, {"dtype": "bfloat16"}],
    ids=str,
)
def test_rounding_moves_the_logits_far_less_than_another_picture_does(tmp_path, kind, settings):
    chats = Chats(write_vision_checkpoint(tmp_path, kind))
    chat, other = chats.of(WIDE), chats.of(WIDE.rotate(180))
    with closing(load(tmp_path, **settings)) as runner:
        [answer] = run(Driver(runner), chat)
    ids, top = answer.logprobs.top_ids[0], answer.logprobs.top[0]
    near, far = (np.abs(each.logprobs[0, ids] - top).mean() for each in (chat, other))
    assert near < far / 2


@pytest.mark.slow
@pytest.mark.parametrize(("tensor", "graphs"), [(1, False), (2, True)])
def test_attention_ranks_exchange_alike_when_only_some_have_images(tmp_path, tensor, graphs):
    """With graphs, a rank whose step is eager must pad its exchanges as the others' replays do."""
    chats = Chats(write_vision_checkpoint(tmp_path, "qwen3_vl_moe"))
    with closing(Ranks()) as ranks, closing(load(tmp_path)) as single:
        engine = ranks.load(tmp_path, tensor, graphs=graphs)
        engine.images = single.images
        for journey in JOURNEYS:
            journey(engine, chats)


def test_without_its_vision_side_a_model_keeps_nothing_for_images(folder, chats):
    with closing(load(folder, language_model_only=True)) as runner:
        assert runner.image_inputs is None
        checked(Driver(runner), chats.text)

"""The ways in which a request with images may pass through an engine, against transformers.

Each takes an engine that drafts with n-grams, and the `Chats` of the same checkpoint.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
import transformers

from octavo_core.protocol.hashing import image_digest
from octavo_core.protocol.images import ImageFile, ImageSpan
from octavo_core.protocol.request import Sampling
from tests.support.driving import Driver
from tests.support.vision_checkpoints import Reference, picture, saved, user

GREEDY = Sampling(max_tokens=10, logprobs=20)
NO_DRAFTS = [0]
WIDE, TALL = picture(56, 24, seed=1), picture(16, 40, seed=2)


@dataclass
class Chat:
    """A prompt as transformers' processor makes it, and the answer of transformers' model."""

    model: object
    inputs: dict
    images: tuple = ()
    files: tuple = ()

    @property
    def prompt(self):
        return self.inputs["input_ids"][0].tolist()

    @property
    def _placeholders(self):
        """A random model would write them, and transformers would then embed them as padding."""
        names = ("image_token_id", "video_token_id", "audio_token_id")
        return [token for name in names if (token := getattr(self.model.config, name, None))]

    @cached_property
    @torch.inference_mode()
    def _greedy(self):
        self.model.generation_config = transformers.GenerationConfig(pad_token_id=0)
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        options |= {"max_new_tokens": GREEDY.max_tokens, "suppress_tokens": self._placeholders}
        # Only so does transformers keep this model's full layers causal, as it does Gemma 4's.
        if self.model.config.model_type == "gemma4_unified":
            options["cache_implementation"] = "static"
        return self.model.generate(**self.inputs, **options)

    @property
    def logprobs(self):
        """[tokens of the greedy answer, vocabulary]"""
        return torch.cat(self._greedy.logits).log_softmax(-1).numpy()

    @property
    def tokens(self):
        return self._greedy.sequences[0, len(self.prompt) :].tolist()

    def submit(self, driver, sampling=GREEDY, **options):
        sampling = replace(sampling, logit_bias=dict.fromkeys(self._placeholders, -100.0))
        options |= {"images": self.images, "image_files": self.files}
        return driver.submit(self.prompt, sampling, **options)

    def check(self, answer, resumed=0, tolerance=3e-4):
        assert answer.token_ids == self.tokens, answer.error
        expected = np.take_along_axis(self.logprobs[resumed:], answer.logprobs.top_ids, 1)
        np.testing.assert_allclose(answer.logprobs.top, expected, atol=tolerance)


class Chats:
    def __init__(self, folder):
        self.reference = Reference(folder)
        self.two = self.of("See", WIDE, "and also this one:", TALL, "Now, which is red?")
        self.again = self.of("See", WIDE, "and also this one:", TALL, "Now, say more.")
        self.one = self.of(TALL)
        self.text = self.of("No picture, just some words.")

    def of(self, *parts):
        inputs = self.reference.inputs([user(*parts)])
        runs, images, files = self._runs(inputs), [], {}
        for index, part in enumerate(each for each in parts if not isinstance(each, str)):
            digest = image_digest(data := saved(part))
            files[digest] = ImageFile(digest=digest, data=data)
            pieces = len(self._runs(self.reference.inputs([user(part)])))
            starts, lengths = zip(*(runs.pop(0) for _ in range(pieces)), strict=True)
            grids = inputs.get("image_grid_thw")
            grid = () if grids is None else tuple((grids[index, 1:] // 2).tolist())
            images.append(ImageSpan(digest=digest, starts=starts, lengths=lengths, grid=grid))
        return Chat(self.reference.model, inputs, tuple(images), tuple(files.values()))

    def _runs(self, inputs):
        token_id, ids = self.reference.model.config.image_token_id, inputs["input_ids"][0].tolist()
        runs = [
            list(run) for key, run in groupby(range(len(ids)), ids.__getitem__) if key == token_id
        ]
        return [(run[0], len(run)) for run in runs]


def run(driver, *chats, sampling=GREEDY):
    answers = [chat.submit(driver, sampling) for chat in chats]
    driver.finish()
    return answers


def checked(driver, *chats):
    answers = run(driver, *chats)
    for chat, answer in zip(chats, answers, strict=True):
        chat.check(answer)
    return answers


def smallest_budget(engine, chats, wanted):
    """A piece that attends both ways is never cut."""
    pieces = [length for span in chats.two.images for length in span.lengths]
    return max(pieces) if engine.spec.model.images.bidirectional else wanted


def alone(engine, chats):
    checked(Driver(engine, window=1, drafts=NO_DRAFTS), chats.two)


def beside_text_that_decodes(engine, chats):
    driver = Driver(engine, window=3, drafts=NO_DRAFTS)
    text = chats.text.submit(driver)
    driver.step()
    checked(driver, chats.two, chats.one)
    chats.text.check(text)


def in_tiny_chunks(engine, chats):
    """Some have one token, and so take the path of decoding."""
    budget = smallest_budget(engine, chats, 3)
    driver = Driver(engine, drafts=NO_DRAFTS, max_num_batched_tokens=budget)
    checked(driver, chats.text, chats.two, chats.one)


def after_a_prefix_hit(engine, chats):
    """The hit covers both images, or one, or ends in one if the blocks behind it are gone."""
    driver, block = Driver(engine, drafts=NO_DRAFTS), engine.spec.model.block_size
    checked(driver, chats.two)
    [again] = checked(driver, chats.again)
    other = chats.of("See", WIDE, "and also this one:", picture(16, 40, seed=3), "Which is red?")
    [changed] = checked(driver, other)
    second = chats.two.images[1]
    assert changed.cached_tokens <= second.start
    if not engine.spec.snapshot_blocks:  # else a hit ends where a snapshot was taken
        assert again.cached_tokens > second.end - block
        assert changed.cached_tokens > second.start - block


def after_a_hit_within_an_image(engine, chats):
    """A request that is cancelled amid an image leaves the blocks that it has computed."""
    budget, span = smallest_budget(engine, chats, 4), chats.two.images[0]
    driver = Driver(engine, window=1, drafts=NO_DRAFTS, max_num_batched_tokens=budget)
    chats.two.submit(driver)
    while len(chats.two.prompt) - driver.planner.load().prefill_tokens < span.start + 4:
        driver.step()
    driver.planner.abort(0)
    [answer] = checked(driver, chats.two)
    if not (engine.spec.model.images.bidirectional or engine.spec.snapshot_blocks):
        assert span.start < answer.cached_tokens < span.end


def after_a_preemption(engine, chats):
    """An urgent request takes the only row, and then the blocks that the other has left."""
    groups, size = len(engine.spec.kv_groups), engine.spec.model.block_size
    columns = -(-(len(chats.two.prompt) + GREEDY.max_tokens) // size)
    limits = {"max_num_seqs": 1, "num_blocks": groups * columns + 1}
    driver = Driver(engine, drafts=NO_DRAFTS, policy="priority", **limits)
    answers = [chats.two.submit(driver, priority=1) for _ in range(engine.spec.attention_ranks)]
    while len(answers[0].token_ids) < 3:
        driver.step()
    checked(driver, chats.of(TALL, "is urgent, unlike this one:", WIDE))
    assert any(answer.preemptions for answer in answers)
    for answer in answers:
        chats.two.check(answer)


def resumed_with_output(engine, chats):
    driver = Driver(engine, drafts=NO_DRAFTS, steps=3)
    answer = chats.two.submit(driver, output=chats.two.tokens[:4])
    driver.finish()
    chats.two.check(answer, resumed=4)


def with_drafts(engine, chats):
    """A text of two random tokens gives n-grams a match everywhere, and half their drafts fail."""
    coin = {"temperature": 100.0, "allowed_token_ids": frozenset({5, 77}), "max_tokens": 30}
    sampling = replace(GREEDY, seed=1, **coin)
    [drafted] = run(Driver(engine, drafts=[3, 1, 0, 2]), chats.two, sampling=sampling)
    [plain] = run(Driver(engine, drafts=NO_DRAFTS), chats.two, sampling=sampling)
    assert drafted.accepted and drafted.token_ids == plain.token_ids
    np.testing.assert_allclose(drafted.logprobs.top, plain.logprobs.top, atol=3e-4)


JOURNEYS = [
    alone,
    beside_text_that_decodes,
    in_tiny_chunks,
    after_a_prefix_hit,
    after_a_hit_within_an_image,
    after_a_preemption,
    resumed_with_output,
    with_drafts,
]

"""Steps with images at real shapes: they wait for nothing, and later steps are replayed."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.select import find_backends
from gpu_worker.runner.image_inputs import ImageInputs
from gpu_worker.selfcheck.kernels import check_kernel
from gpu_worker.selfcheck.shapes import shapes_of
from octavo_core.protocol.images import (
    EncoderSpec,
    Expansion,
    ImageFile,
    ImageReply,
    ImageSpan,
    ImageSpec,
)
from octavo_core.protocol.request import End
from tests.null_device.scenarios import GEMMA_MOE, GREEDY, HYBRID, Model, config_of
from tests.support.driving import Driver, random_prompts
from tests.support.published import gemma, qwen_vl

QWEN = qwen_vl.CONFIGS["Qwen/Qwen3-VL-8B-Instruct"]["text_config"] | {"num_hidden_layers": 4}
GEMMA3 = gemma.CONFIGS["google/gemma-3-27b-it"]["text_config"] | {"num_hidden_layers": 6}
GEMMA4 = GEMMA_MOE | {"use_bidirectional_attention": "vision"}
SMALL = {"max_num_seqs": 8, "max_model_len": 16384}
MODELS = {
    "qwen3-vl": Model(QWEN, settings=SMALL),
    "qwen3.5": Model(HYBRID, settings=SMALL),
    "gemma3": Model(GEMMA3, settings=SMALL),
    "gemma4 in float8": Model(GEMMA4, settings=SMALL | {"kv_cache_dtype": "fp8"}),
}
GRID, LENGTH = (14, 20), 280


class FakeEncoderCache:
    """Has every piece, so that the decoder's side runs alone."""

    def __init__(self, width):
        self._rows = torch.zeros(LENGTH, width, dtype=torch.bfloat16, device="cuda")

    def piece(self, digest, index):
        return self._rows

    def apply(self, changes):
        pass

    def clear(self):
        pass


@pytest.fixture(scope="module", params=MODELS)
def shapes(request):
    return MODELS[request.param]


def take_images(engine, config):
    runner, deepstack = engine.runner, 3 * (config.model_type == "qwen3_vl_text")
    cache = FakeEncoderCache(config.hidden_size * (1 + deepstack))
    runner.image_inputs = ImageInputs(
        runner.request_table, config, deepstack, torch.bfloat16, cache
    )
    images = ImageSpec(placeholder="", token_id=7, max_per_prompt=4, bidirectional=config.two_way)
    engine.spec = replace(
        engine.spec,
        model=replace(engine.spec.model, images=images),
        encoder=EncoderSpec(step_tokens=8192, cache_tokens=8192),
    )
    reply = ImageReply(expansion=Expansion(text="", lengths=(LENGTH,), grid=GRID))
    engine.images = SimpleNamespace(prepare=lambda file: reply)


def test_a_step_with_images_has_no_fault_and_decoding_is_replayed(engine, shapes, tmp_path):
    take_images(engine, config_of(shapes.shape, tmp_path))
    driver, answers = Driver(engine), []
    for number, starts in enumerate([(3, 301), (9001,), (0,)]):
        [prompt] = random_prompts([starts[-1] + LENGTH + 9], 100_000, seed=number)
        files = [ImageFile(digest=b"%16d" % start, data=b"") for start in starts]
        images = [
            ImageSpan(digest=file.digest, starts=(start,), lengths=(LENGTH,), grid=GRID)
            for file, start in zip(files, starts, strict=True)
        ]
        answers.append(driver.submit(prompt, GREEDY, images=images, image_files=files))
        driver.step()
    driver.finish()
    assert {answer.end for answer in answers} == {End.LENGTH}
    assert engine.take_operations()["decode"].launches <= 4


@torch.inference_mode()
def test_the_start_up_check_launches_two_way_attention(tmp_path):
    sizes = shapes_of(config_of(GEMMA3, tmp_path), Group.single(), torch.bfloat16, 16)
    cuda = torch.device("cuda")
    outcomes = list(check_kernel(Kernel.ATTENTION, find_backends(cuda).by_speed[0], sizes, cuda))
    assert {each.problem for each in outcomes} == {None}
    assert sum("two-way" in each.case for each in outcomes) == 2

"""Gemma 3's tower at its real shapes. The others read values back, which are all zero here."""

import gc

import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.multimodal.tower import Tower
from gpu_worker.startup.builder import load_runner
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings
from tests.null_device.checks import forbidding
from tests.null_device.device import Kind
from tests.support.checkpoints import edit_config
from tests.support.published import gemma
from tests.support.vision_checkpoints import embeddings_in, picture, write_vision_checkpoint

TEXT = gemma.CONFIGS["google/gemma-3-27b-it"]["text_config"] | {"num_hidden_layers": 6}
TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
TOWER |= {"num_attention_heads": 16, "image_size": 896, "patch_size": 14, "vision_use_head": False}
TOWER_BYTES, CACHE_BYTES = 2 * 417e6, 2 * 16384 * 5376


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # the null device has none
    folder = write_vision_checkpoint(
        tmp_path, "gemma3", pixels={"size": {"height": 896, "width": 896}}
    )
    edit_config(
        folder, text_config=TEXT, vision_config=TOWER, mm_tokens_per_image=256, dtype="bfloat16"
    )
    usual = {"device": "cuda", "load_format": "dummy", "kernel_check": "off"}
    usual |= {"max_num_seqs": 8, "enforce_eager": True}
    yield lambda **more: load_runner(str(folder), WorkerSettings(**usual | more), Group.single())
    gc.collect()
    torch.cuda.empty_cache()


def pool_bytes(runner):
    size = runner.spec.num_blocks * runner.model_forward.pool.layout.block_bytes
    runner.close()
    return size


def test_the_tower_and_its_cache_come_out_of_the_kv_pool(start):
    start(language_model_only=True).close()  # the first start of a process has costs of its own
    text_only, runner = pool_bytes(start(language_model_only=True)), start()
    with forbidding([Kind.VIOLATION, Kind.COMPILE], "encoding"):
        embeddings = embeddings_in(runner, [picture(640, 480), picture(90, 40)])
    assert (embeddings.shape, embeddings.device.type) == ((512, 5376), "cuda")
    assert TOWER_BYTES + CACHE_BYTES < text_only - pool_bytes(runner) < 4 * 2**30


def test_a_tower_whose_peak_does_not_fit_names_the_flags(start, monkeypatch):
    def hungry(self, pieces):
        torch.empty(2**40 if len(pieces) > 1 else 1, device="cuda")

    monkeypatch.setattr(Tower, "__call__", hungry)
    with pytest.raises(StartupError, match=r"image of 256 tokens.*--language-model-only"):
        start(hf_overrides={"vision_config": TOWER | {"num_hidden_layers": 1}})

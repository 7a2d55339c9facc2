"""Whether a replica takes images, and with what limits."""

import logging
import shutil
import subprocess
import sys
from unittest.mock import Mock

import gguf
import pytest
import torch
from safetensors.torch import load_file

from gpu_worker.checkpoint.hub import _is_small
from gpu_worker.distributed.group import Group
from gpu_worker.selfcheck import attention_cases
from gpu_worker.startup.builder import load_runner
from octavo.cli.check import check
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings
from tests.support import gguf_files
from tests.support.checkpoints import edit_config, edit_text_config, edit_weights, write_checkpoint
from tests.support.driving import load
from tests.support.vision_checkpoints import (
    embeddings_in,
    image_file,
    picture,
    write_vision_checkpoint,
)

PIXELS, WEIGHT = "preprocessor_config.json", "model.visual.merger.linear_fc1.weight"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_vision_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


@pytest.fixture
def folder(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "model")


def start(folder, **settings):
    return load(folder, enforce_eager=True, **settings)


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


def as_integers(folder):
    weight = load_file(folder / "model.safetensors")[WEIGHT]
    edit_weights(folder, add={WEIGHT: weight.to(torch.int8)})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda at: (at / PIXELS).unlink(), "it has no preprocessor_config.json"),
        (lambda at: (at / PIXELS).write_text("{"), "cannot be read as JSON"),
        (lambda at: edit_config(at, name=PIXELS, size="big"), "its image processor is unusable"),
        (lambda at: edit_config(at, name=PIXELS, patch_size=8), "patch_size is 8, and the tower's"),
        (lambda at: edit_config(at, image_token_id=9000), "image token 9000 is outside"),
        (lambda at: edit_config(at, image_token_id=319), "the tokenizer has no image token 319"),
        (
            lambda at: edit_config(at, vision_config={"num_heads": 0}),
            "cannot build its vision tower",
        ),
        (lambda at: edit_text_config(at, rope_parameters={"mrope_section": [8]}), "mrope_section"),
        (lambda at: edit_weights(at, drop=[WEIGHT]), "lacks visual.merger.linear_fc1.weight"),
        (as_integers, "linear_fc1.weight is stored as int8"),
        (lambda at: [each.unlink() for each in at.glob("tokenizer*")], "it has no tokenizer"),
    ],
)
def test_a_checkpoint_with_no_usable_vision_side_serves_text(folder, caplog, damage, cause):
    damage(folder)
    runner = start(folder)
    assert (runner.spec.model.images, runner.spec.encoder, runner.images) == (None, None, None)
    assert cause in runner.spec.model.no_images
    assert any(cause in line for line in warnings_in(caplog))


def test_a_model_whose_tower_is_of_another_family_serves_text(tmp_path):
    model = start(write_checkpoint(tmp_path, "mistral3")).spec.model
    assert model.no_images == "the vision tower of mistral3 is not supported"


@pytest.mark.parametrize("pad", [-1, 320])
def test_a_model_with_no_per_layer_embedding_for_an_image_serves_text(tmp_path, pad):
    edit_text_config(write_vision_checkpoint(tmp_path, "gemma4_e2b"), pad_token_id=pad)
    assert "pad_token_id" in start(tmp_path).spec.model.no_images


@pytest.mark.parametrize(("name", "sees"), [("QWEN3VLMOE", True), ("QWEN3MOE", False)])
def test_a_gguf_file_serves_text_and_names_a_missing_tower(
    tmp_path, caplog, monkeypatch, name, sees
):
    monkeypatch.setitem(gguf_files.ARCHITECTURES, "qwen3_moe", gguf.MODEL_ARCH[name])
    folder = write_checkpoint(tmp_path, "qwen3_moe", mlp_only_layers=[], decoder_sparse_step=1)
    path = gguf_files.convert(folder, tmp_path / "model.gguf")
    assert start(path).spec.model.no_images == ("a GGUF file holds no vision tower" if sees else "")
    assert any("no vision tower" in line for line in warnings_in(caplog)) == sees


def test_a_fine_tune_may_take_its_processor_from_the_tokenizers_folder(folder, whole):
    (folder / PIXELS).unlink()
    assert start(folder, tokenizer=str(whole)).spec.model.images


def test_the_processors_files_are_downloaded():
    assert all(map(_is_small, [PIXELS, "processor_config.json", "chat_template.json"]))


def test_the_identity_has_the_processors_settings_and_whether_images_are_on(folder, caplog):
    def model(**settings):
        return start(folder, **settings).spec.model

    plain, few = model(), model(limit_mm_per_prompt={"image": {"count": 2}, "video": 0})
    assert (plain.images.max_per_prompt, few.images.max_per_prompt) == (100, 2)
    assert plain.identity == few.identity
    off, none = model(language_model_only=True), model(limit_mm_per_prompt={"image": 0})
    assert "--language-model-only" in off.no_images
    assert "--limit-mm-per-prompt" in none.no_images
    assert (off.images, none.images, off.identity) == (None, None, none.identity)
    assert not warnings_in(caplog)

    smaller = model(mm_processor_kwargs={"max_pixels": 640})
    edit_config(folder, name=PIXELS, image_mean=[0.1] * 3)
    assert len({each.identity for each in (plain, off, smaller, model())}) == 4


def test_processor_kwargs_for_another_model_are_named_and_wrong_ones_refused(whole, caplog):
    assert start(whole, mm_processor_kwargs={"fps": 2}).spec.model.images
    assert "--mm-processor-kwargs has fps" in warnings_in(caplog)[0]
    with pytest.raises(StartupError, match="refuses --mm-processor-kwargs"):
        start(whole, mm_processor_kwargs={"max_pixels": "many"})


def test_an_image_too_large_for_the_context_names_the_flags(whole):
    reply = start(whole, max_model_len=30).images.prepare(image_file(picture(48, 48)))
    assert reply.error == (
        "takes 36 tokens, and the context is 30 (--max-model-len); scale it down, or have "
        "--mm-processor-kwargs do so"
    )


def test_the_encoder_cache_holds_the_largest_image_that_the_context_does(tmp_path):
    folder = write_vision_checkpoint(tmp_path, "qwen3_vl", max_position_embeddings=12_000)
    for most, held in (10_000, 10_000), (20_000, 12_000):
        settings = {
            "mm_processor_kwargs": {"max_pixels": most * 64},
            "num_gpu_blocks_override": 3000,
        }
        assert start(folder, **settings).spec.encoder.cache_tokens == held


def test_a_step_has_room_for_a_piece_that_attends_both_ways(tmp_path, whole):
    two_way = start(write_vision_checkpoint(tmp_path, "gemma3"), max_num_batched_tokens=5)
    assert two_way.spec.max_num_batched_tokens == 16
    assert start(whole, max_num_batched_tokens=5).spec.max_num_batched_tokens == 5


@pytest.mark.slow
@pytest.mark.parametrize("served", ["images", "--language-model-only", "a text model"])
def test_two_way_attention_is_checked_only_for_images(tmp_path, monkeypatch, served):
    """If it failed, text would lose its attention kernels too."""
    if served == "a text model":
        write_checkpoint(tmp_path, "gemma3_text", head_dim=16)
    else:
        write_vision_checkpoint(tmp_path, "gemma3")
    case = Mock(wraps=attention_cases._two_way_case)
    monkeypatch.setattr(attention_cases, "_two_way_case", case)
    start(tmp_path, kernel_check="strict", language_model_only=served == "--language-model-only")
    assert case.called == (served == "images")


def test_a_heavier_tower_encodes_less_in_a_step(tmp_path, whole):
    heavy = write_vision_checkpoint(tmp_path, "qwen3_vl", vision={"intermediate_size": 4096})
    assert 0 < start(heavy).spec.encoder.step_tokens < start(whole).spec.encoder.step_tokens / 4


def test_the_ranks_take_images_only_if_all_can(whole, caplog):
    class Outvoted(Group):
        def gather(self, value):
            return [value, "it has no preprocessor_config.json"] if value == "" else [value]

    settings = WorkerSettings(device="cpu", enforce_eager=True, kernel_check="off")
    model = load_runner(str(whole), settings, Outvoted()).spec.model
    assert (model.images, model.no_images) == (None, "it has no preprocessor_config.json")


@pytest.mark.slow
def test_a_text_model_imports_no_pillow():
    code = "import sys; sys.modules['PIL'] = None; import gpu_worker.startup.builder"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_check_says_whether_images_are_taken(whole, capsys):
    check(str(whole), WorkerSettings(device="cpu"))
    assert capsys.readouterr().out.endswith("It takes images, up to 100 in a prompt.\n")
    check(str(whole), WorkerSettings(device="cpu", language_model_only=True))
    assert "It takes no images: it was started with --language" in capsys.readouterr().out


@pytest.mark.gpu
def test_the_largest_image_is_encoded_beside_a_measured_pool(tmp_path):
    folder = write_vision_checkpoint(tmp_path, "qwen3_vl", max_position_embeddings=8192)
    largest = {"mm_processor_kwargs": {"max_pixels": 4096 * 64}}
    runner = start(folder, device="cuda", dtype="bfloat16", num_gpu_blocks_override=None, **largest)
    embeddings = embeddings_in(runner, [picture(512, 512)])
    assert len(embeddings) == 4096 and embeddings.isfinite().all()
    runner.close()

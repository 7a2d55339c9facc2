"""Expansions and embeddings against transformers, through a runner as it starts."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_worker.checkpoint.checkpoint import fetch_model
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings
from octavo_core.text.tokenizer import Tokenizer
from tests.support.checkpoints import edit_config, edit_weights
from tests.support.driving import Driver, load
from tests.support.image_journeys import Chats, run
from tests.support.marks import slow_except
from tests.support.vision_checkpoints import (
    KINDS,
    Reference,
    embeddings_in,
    image_file,
    picture,
    user,
    write_vision_checkpoint,
)

PICTURES = [picture(90, 40), picture(21, 33, seed=1)]
# The other kinds have the tower and the processor of one of these.
DISTINCT = ["idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4", "gemma4_unified"]
EVERY_KIND = slow_except(DISTINCT, KINDS)


def start(folder, **settings):
    return load(folder, enforce_eager=True, **settings)


def assert_as_transformers(runner, reference, pictures, tolerance=2e-4):
    chat = [user(*(part for each in pictures for part in (each, "and")))]
    inputs = reference.inputs(chat)
    text = reference.processor.tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True
    )
    expansions = [runner.images.prepare(image_file(each)).expansion for each in pictures]
    texts = (each.text for each in expansions)
    text = re.sub(re.escape(runner.spec.model.images.placeholder), lambda _: next(texts), text)
    ids = Tokenizer(runner.tokenizer_bundle).encode(text, add_special_tokens=False)
    assert ids == inputs["input_ids"][0].tolist()

    marks = "".join("x" if each == runner.spec.model.images.token_id else " " for each in ids)
    assert [len(run) for run in marks.split()] == [n for x in expansions for n in x.lengths]
    grids = inputs["image_grid_thw"][:, 1:] // 2 if "image_grid_thw" in inputs else []
    assert [list(each.grid) for each in expansions if each.grid] == [x.tolist() for x in grids]
    embeddings = embeddings_in(runner, pictures).float().cpu()
    torch.testing.assert_close(embeddings, reference.embeddings(inputs), atol=tolerance, rtol=2e-4)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_pictures_of_any_shape_give_transformers_tokens_and_embeddings(tmp_path, kind):
    folder = write_vision_checkpoint(tmp_path, kind, max_position_embeddings=2048)
    runner, reference = start(folder, num_gpu_blocks_override=512), Reference(folder)
    assert runner.spec.model.images.bidirectional == (
        kind.startswith("gemma") and "e2b" not in kind
    )
    # A side of 1 or 3 could be taken for the colours.
    assert_as_transformers(
        runner, reference, [*PICTURES, picture(1, 1), picture(3, 3), picture(3, 50)]
    )

    for shape in (1, 10_000), (10_000, 1):
        reply = runner.images.prepare(image_file(sliver := picture(*shape)))
        if kind.startswith("qwen"):
            assert re.match(r"is \d+ by \d+ pixels, .*aspect ratio .* 200", reply.error)
        else:
            assert len(embeddings_in(runner, [sliver])) == sum(reply.expansion.lengths)


def test_a_tower_for_audio_is_not_built(tmp_path):
    assert start(write_vision_checkpoint(tmp_path, "gemma4_e2b")).spec.model.no_images == ""


def test_a_tile_may_have_pixels_past_its_last_patch(tmp_path):
    """The SmolVLMs of 2.2B have tiles of 384 pixels and patches of 14."""
    pixels = {"size": {"longest_edge": 36}, "max_image_size": {"longest_edge": 18}}
    folder = write_vision_checkpoint(tmp_path, "idefics3", pixels=pixels, vision={"image_size": 18})
    assert_as_transformers(start(folder), Reference(folder), PICTURES)
    with pytest.raises(StartupError, match="5 patches"):
        start(folder, mm_processor_kwargs={"max_image_size": {"longest_edge": 20}})


CROPS = {"pan_and_scan_min_crop_size": 20, "pan_and_scan_max_num_crops": 4}
CROPS |= {"do_pan_and_scan": True, "pan_and_scan_min_ratio_to_activate": 1.2}


@pytest.mark.parametrize(
    ("kind", "given", "same", "lengths"),
    [
        ("idefics3", {"do_image_splitting": False}, None, (4,)),
        ("qwen2_5_vl", {"max_pixels": 640}, None, (8,)),
        (
            "qwen2_5_vl",
            {"images_kwargs": {"size": {"longest_edge": 640}}},
            {"max_pixels": 640},
            (8,),
        ),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}, CROPS, (16,) * 3),
    ],
)
def test_processor_kwargs_change_the_image(tmp_path, kind, given, same, lengths):
    published = {"max_pixels": 2560, "min_pixels": 128} if "qwen" in kind else {}
    folder = write_vision_checkpoint(tmp_path, kind, pixels=published)
    runner = start(folder, mm_processor_kwargs=given)
    assert runner.images.prepare(image_file(PICTURES[0])).expansion.lengths == lengths
    assert_as_transformers(runner, Reference(folder, **same or given), PICTURES)


@pytest.mark.parametrize(
    ("kind", "published", "current"),
    [
        ("qwen2_5_vl", "visual.blocks.0.", "model.visual.blocks.0."),
        ("gemma3", "vision_tower.vision_model.encoder.", "model.vision_tower.encoder."),
        ("gemma4_unified", "model.vision_embedder.patch_ln1", "model.embed_vision.patch_ln1"),
    ],
)
def test_a_tower_loads_under_its_published_names_and_its_current_ones(
    tmp_path, kind, published, current
):
    folder = write_vision_checkpoint(tmp_path, kind)
    reference, file = Reference(folder), folder / "model.safetensors"
    tensors = {name: each.clone() for name, each in reference.model.state_dict().items()}
    old = {name: each.clone() for name, each in load_file(file).items()}
    old = {
        re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", k): old[k]
        for k in old
    }
    for stored, start_of_name in (old, published), (tensors, current):
        assert any(name.startswith(start_of_name) for name in stored)
        file.unlink()
        save_file(stored, file, {"format": "pt"})
        assert_as_transformers(start(folder), reference, PICTURES[:1])


def test_the_image_processor_may_be_saved_inside_the_processor(tmp_path):
    folder = write_vision_checkpoint(tmp_path, "gemma4_e2b")
    reference, own = Reference(folder), folder / "preprocessor_config.json"
    edit_config(folder, name="processor_config.json", image_processor=json.loads(own.read_text()))
    own.write_text("{}")
    assert_as_transformers(start(folder), reference, PICTURES)


def test_the_tower_stays_in_floats_when_the_text_side_is_rounded(tmp_path):
    folder = write_vision_checkpoint(tmp_path, "idefics3", intermediate_size=64)
    assert_as_transformers(start(folder, quantization="int8"), Reference(folder), PICTURES)


@pytest.mark.slow
def test_a_quantised_checkpoint_takes_images_if_its_tower_is_in_floats(tmp_path):
    from tests.support.quantizers import compressed_tensors, scheme  # slow to import

    source = write_vision_checkpoint(tmp_path / "floats", "idefics3", intermediate_size=64)
    kept = ("lm_head", "re:.*embed.*", "re:.*vision_model.*", "re:.*connector.*")
    pair = compressed_tensors(
        source, tmp_path, scheme("FP8_DYNAMIC"), ignore=kept, dtype=torch.float32
    )
    assert_as_transformers(start(pair.quantised), Reference(source), PICTURES)


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma4_e2b"])
def test_random_weights_give_embeddings_that_depend_on_the_picture(tmp_path, kind):
    folder = write_vision_checkpoint(tmp_path, kind)
    (folder / "model.safetensors").unlink()
    runner = start(folder, load_format="dummy")
    first, second = embeddings_in(runner, [picture(32, 32), picture(32, 32, 1)]).chunk(2)
    assert not torch.allclose(first, second)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("kind", DISTINCT)
def test_a_tower_in_bfloat16_is_close(tmp_path, kind, device):
    folder = write_vision_checkpoint(tmp_path, kind)
    reference = Reference(folder)
    ours = embeddings_in(start(folder, dtype="bfloat16", device=device), PICTURES)
    assert (ours.dtype, ours.device.type) == (torch.bfloat16, device)
    theirs = reference.embeddings(reference.inputs([user(*PICTURES)]))
    assert torch.cosine_similarity(ours.float().cpu(), theirs).mean() > 0.98


HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# The settings that the published processors have, from quotations in public repositories. Each
# stands with what its tower must agree on, and the tokens of a photo of 640 by 480 pixels.
PUBLISHED = {
    "qwen2_5_vl": (
        {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14, "merge_size": 2},
        {"patch_size": 14, "window_size": 112},
        23 * 17,
    ),
    "qwen3_5": (
        {"size": {"longest_edge": 16777216, "shortest_edge": 65536}, "patch_size": 16} | HALVES,
        {"patch_size": 16},
        20 * 15,
    ),
    "gemma3": (
        {"size": {"height": 896, "width": 896}, "resample": 2, "image_seq_length": 256}
        | dict.fromkeys(["do_convert_rgb", "do_pan_and_scan", "pan_and_scan_max_num_crops"])
        | HALVES,
        {"patch_size": 14, "image_size": 896, "num_hidden_layers": 1},
        16,
    ),
    "gemma4": (
        {"patch_size": 16, "max_soft_tokens": 280, "image_seq_length": 280, "do_normalize": False},
        {"patch_size": 16, "num_hidden_layers": 1},
        19 * 14,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PUBLISHED)
def test_published_settings_and_weights_in_bfloat16(tmp_path, kind):
    pixels, vision, tokens = PUBLISHED[kind]
    folder = write_vision_checkpoint(tmp_path, kind, vision=vision)
    path, config = (
        folder / "preprocessor_config.json",
        json.loads((folder / "config.json").read_text()),
    )
    named = {
        key: value for key, value in json.loads(path.read_text()).items() if "processor" in key
    }
    path.write_text(json.dumps(named | pixels))
    sides = {key: config[key] | {"dtype": "bfloat16"} for key in ("text_config", "vision_config")}
    edit_config(folder, dtype="bfloat16", **sides)
    if kind == "qwen2_5_vl":  # it has one config for both
        edit_config(folder, drop=["text_config"], **sides["text_config"] | {"model_type": kind})
    weights = load_file(folder / "model.safetensors")
    edit_weights(folder, add={name: each.bfloat16() for name, each in weights.items()})
    runner, photo = start(folder), picture(640, 480)
    assert runner.images.prepare(image_file(photo)).expansion.lengths == (tokens,)
    assert_as_transformers(runner, Reference(folder), [photo])


@pytest.mark.slow
def test_smolvlm_as_published():
    folder = fetch_model(
        "HuggingFaceTB/SmolVLM-256M-Instruct", WorkerSettings(), lambda _: ["model.safetensors"]
    )
    two_tiles = {"size": {"longest_edge": 1024}}
    runner = start(folder, mm_processor_kwargs=two_tiles)
    assert runner.images.prepare(image_file(PICTURES[0])).expansion.lengths == (64,) * 3
    assert_as_transformers(runner, Reference(folder, **two_tiles), PICTURES[:1], tolerance=2e-3)


def test_a_tower_that_overflows_float16_fails_only_the_request_with_the_image(tmp_path):
    folder, name = (
        write_vision_checkpoint(tmp_path, "idefics3"),
        "model.connector.modality_projection.proj.weight",
    )
    edit_weights(
        folder, add={name: torch.full_like(load_file(folder / "model.safetensors")[name], 6e4)}
    )
    chats, driver = Chats(folder), Driver(start(folder, dtype="float16"))
    broken, text = run(driver, chats.one, chats.text)
    assert "image 1 has no finite embeddings; in float16 try --dtype bfloat16" in broken.error
    assert text.token_ids[:3] == chats.text.tokens[:3]

"""Every vision family gives transformers' logits and tokens, however a request passes through."""

from contextlib import closing
from dataclasses import replace
from functools import cache

import pytest
import torch

from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.runner import image_inputs
from tests.support.backends import use_backends
from tests.support.driving import load, load_with_graphs
from tests.support.image_journeys import JOURNEYS, Chats, alone, in_tiny_chunks
from tests.support.marks import slow_except
from tests.support.replicas import start
from tests.support.vision_checkpoints import KINDS, write_vision_checkpoint

SETTINGS = {"spec_method": "ngram", "spec_tokens": 3, "num_gpu_blocks_override": 2048}
QUICK = ("qwen3_vl", "gemma3")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a kind's folder and chats."""

    @cache
    def write(kind):
        folder = write_vision_checkpoint(tmp_path_factory.mktemp(kind), kind)
        return folder, Chats(folder)

    return write


def travel(engine, chats, journeys=JOURNEYS):
    with closing(engine):
        for journey in journeys:
            journey(engine, chats)


@pytest.mark.parametrize("kind", slow_except(QUICK, KINDS))
def test_on_one_rank(written, kind):
    folder, chats = written(kind)
    travel(load(folder, **SETTINGS), chats)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_beside_padded_graphs(written, kind):
    folder, chats = written(kind)
    travel(load_with_graphs(folder, "cpu", **SETTINGS), chats)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "gemma4"])
def test_on_pytorchs_kernels(written, kind, monkeypatch):
    use_backends(monkeypatch, TorchOps())
    folder, chats = written(kind)
    travel(load(folder, **SETTINGS), chats, [in_tiny_chunks])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tensor", "stages"),
    [("qwen3_vl", 1, 3), ("qwen3_5", 2, 2), ("gemma3", 2, 1), ("gemma4_e2b", 1, 2)],
)
def test_on_several_ranks(written, kind, tensor, stages):
    """A later stage needs the embeddings for deepstack, and for per-layer embeddings."""
    folder, chats = written(kind)
    travel(start(folder, tensor=tensor, stages=stages, **SETTINGS), chats)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_on_a_gpu(written, kind, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # in a tower's convolution
    folder, chats = written(kind)
    travel(load_with_graphs(folder, "cuda", **SETTINGS), chats)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "rope"),
    [
        ("qwen2_5_vl", {"mrope_section": [1, 4, 3]}),
        ("qwen3_vl", {"mrope_section": [10, 2, 4]}),
        ("qwen3_5", {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}),
    ],
)
def test_with_yarn_and_uneven_sections(tmp_path, kind, rope):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    write_vision_checkpoint(tmp_path, kind, rope_parameters=yarn | rope | {"rope_theta": 100.0})
    travel(load(tmp_path, **SETTINGS), Chats(tmp_path), [in_tiny_chunks])


# What to switch off in a step's images, by the kind that needs it.
BREAKS = [
    ("qwen3_vl", lambda tokens: tokens._replace(rope_offsets=tokens.rope_offsets[:, [0, 0, 0]])),
    ("qwen3_vl", lambda tokens: tokens._replace(embeddings=tokens.embeddings.chunk(3, dim=1)[0])),
    ("gemma3", lambda tokens: tokens._replace(pieces=())),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "spoil"), BREAKS, ids=["M-RoPE", "deepstack", "two-way"])
def test_the_comparison_fails_with_a_feature_switched_off(written, kind, spoil, monkeypatch):
    folder, chats = written(kind)
    right = image_inputs.ImageInputs.of_step

    def of_step(*arguments):
        images = right(*arguments)
        return images and replace(images, tokens=spoil(images.tokens))

    monkeypatch.setattr(image_inputs.ImageInputs, "of_step", of_step)
    with pytest.raises(AssertionError):
        travel(load(folder, **SETTINGS), chats, [alone])

"""Real gloo ranks, each with its slice of the weights, give transformers' logits."""

import socket
import subprocess
import sys
from functools import cache

import pytest
import torch

from gpu_worker.checkpoint.weights import StoredWeights
from gpu_worker.distributed.group import Group
from tests.support.checkpoints import FAMILIES, reference_model, write_checkpoint
from tests.support.logits import load, paged_logits, random_texts
from tests.support.programs import ROOT
from tests.support.services import wait_for
from tests.support.sharded_rank import LENGTHS, RANKS

SMALL = {"num_hidden_layers": 2}
CHECKPOINTS = {
    family: (family, {} if own.keys() & {"layer_types", "mlp_layer_types"} else SMALL)
    for family, own in FAMILIES.items()
} | {
    "biases": ("llama", SMALL | {"attention_bias": True, "mlp_bias": True}),
    "15 heads over 5": (
        "llama",
        SMALL
        | {"hidden_size": 120, "num_attention_heads": 15, "num_key_value_heads": 5}
        | {"vocab_size": 49155, "tie_word_embeddings": True},
    ),
}
QUICK = ["llama", "biases", "15 heads over 5", "gpt_oss"]
SLOW = [name for name in CHECKPOINTS if name not in QUICK]


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """From a checkpoint's name to its folder and `run_ranks`. The quick ones are run apart."""

    @cache
    def run(slow):
        folder = tmp_path_factory.mktemp("sharding")
        for name in SLOW if slow else QUICK:
            family, config = CHECKPOINTS[name]
            write_checkpoint(folder / name, family, **config)
        if not slow:
            write_checkpoint(folder / "dummy", **SMALL)
        return folder, run_ranks(folder)

    return lambda name: run(name in SLOW)


def run_ranks(folder):
    """By rank: (checkpoint, tensor size, expert parallel) -> (logits, KV shapes, lone logits)."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        command = [sys.executable, "-m", "tests.support.sharded_rank", folder]
        ranks = [
            subprocess.Popen([*command, str(rank), str(port), str(fd)], pass_fds=[fd], cwd=ROOT)
            for rank in range(RANKS)
        ]
    try:
        wait_for(lambda: any(r.poll() for r in ranks) or all(r.poll() == 0 for r in ranks))
        assert [rank.poll() for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"rank-{rank}.pt") for rank in range(RANKS)]


def assert_every_layout_gives(expected, name, by_rank):
    layouts = [key for key in by_rank[0] if key[0] == name]
    assert {size for _, size, _ in layouts} == {2, 3, 4}
    for key in layouts:
        logits, _, alone = by_rank[0][key]
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)
        assert torch.equal(alone[0], logits[1]), "a text's bits depend on the one beside it"
        # Every rank samples for itself, so a difference in the last bit could split them.
        for other in by_rank[1 : key[1]]:
            torch.testing.assert_close(other[key][0], logits, atol=0, rtol=0)


@pytest.mark.parametrize("name", QUICK + [pytest.param(n, marks=pytest.mark.slow) for n in SLOW])
@torch.inference_mode()
def test_two_three_and_four_ranks_match_transformers(sharded, name):
    folder, by_rank = sharded(name)
    reference = reference_model(folder / name)
    expected = [reference(torch.tensor([text])).logits[0] for text in random_texts(LENGTHS)]
    assert_every_layout_gives(expected, name, by_rank)


def test_dummy_weights_are_one_model_in_every_layout(sharded):
    folder, by_rank = sharded("dummy")
    whole = load(folder / "dummy", load_format="dummy")
    assert_every_layout_gives(paged_logits([whole], random_texts(LENGTHS)), "dummy", by_rank)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_rank_reads_only_its_share_of_the_weights(tmp_path, monkeypatch, name):
    write_checkpoint(tmp_path, name, **SMALL)
    view, sizes = StoredWeights._view, []

    def counting(*arguments):
        sizes.append((tensor := view(*arguments)).numel())
        return tensor

    def numbers_read(**layout):
        sizes.clear()
        load(tmp_path, Group(**layout))
        return sum(sizes)

    monkeypatch.setattr(StoredWeights, "_view", counting)
    whole = numbers_read()
    # Norms and routers are read whole, and odd sizes leave the first rank a little more.
    assert numbers_read(tp_size=2) < 0.52 * whole
    assert numbers_read(pp_size=2) < 0.52 * whole
    assert numbers_read(tp_size=2, pp_size=2) < 0.26 * whole


def test_a_rank_holds_only_its_share_of_the_kv(sharded):
    _, by_rank = sharded("llama")

    def kv_heads(name, size):
        return [results[name, size, False][1][0][0] for results in by_rank[:size]]

    assert kv_heads("15 heads over 5", 2) == [3, 2]
    assert kv_heads("15 heads over 5", 4) == [2, 1, 1, 1]
    assert kv_heads("llama", 4) == [1, 1, 1, 1]  # two copies of each of two

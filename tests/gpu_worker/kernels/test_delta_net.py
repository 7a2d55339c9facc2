"""The gated delta net on each backend, against transformers' module over whole texts."""

import random
from dataclasses import replace

import pytest
import torch

from gpu_worker.kernels.delta_net import DeltaNetShape
from gpu_worker.kernels.state_cache import StateCache
from gpu_worker.selfcheck.delta_net_cases import Run
from tests.support.backends import fastest_ops
from tests.support.delta_net import SHAPE, FakeChunkedRule, Session

PUBLISHED = DeltaNetShape(key_heads=2, value_heads=4, key_dim=128, value_dim=128, taps=4, lag=2)


def session_on(backend, **settings):
    return Session(backend.ops, backend.device, **settings)


def test_chunks_and_decoding_give_transformers_results(backend, dtype):
    session = session_on(backend, dtype=dtype)
    session.step(Run(3, 0, 1), Run(1, 0, 35))
    session.step(Run(3, 1, 1), Run(1, 35, 1))
    session.step(Run(1, 36, 1), Run(3, 2, 6))


@pytest.mark.parametrize(
    "shape",
    [
        replace(SHAPE, lag=0),
        replace(SHAPE, taps=1, lag=0),
        replace(SHAPE, key_heads=2, key_dim=20, value_dim=3, taps=2, lag=1),
        PUBLISHED,
    ],
    ids=["no drafts", "one tap", "narrow values", "published"],
)
def test_other_shapes_give_transformers_results(backend, shape):
    session = session_on(backend, shape=shape)
    session.step(Run(0, 0, 5))
    session.step(Run(0, 5 - shape.lag, 1))
    session.step(Run(0, 6 - shape.lag, 2))


def test_a_request_goes_on_from_any_of_its_last_tokens(backend):
    """Also from before its last step, as a draft model does, and from its very first token."""
    session, rng, end, furthest = session_on(backend), random.Random(0), 0, 0
    for _ in range(14 if backend.name == "interpreter" else 60):
        start = rng.randint(max(furthest - SHAPE.lag, 0), end)
        end = start + rng.choice([1, 1, 2, 4])
        furthest = max(furthest * bool(start), end)
        session.step(Run(2, start, end - start))
    assert end > 2 * SHAPE.ring


def test_a_slot_is_started_afresh_at_position_zero(backend):
    session = session_on(backend)
    session.step(Run(0, 0, 9))
    session.step(Run(0, 0, 2))
    session.step(Run(0, 2, 1))


def test_a_copy_of_a_slot_goes_on_from_among_the_drafts(backend):
    session = session_on(backend)
    session.step(Run(0, 0, 6))
    session.step(Run(0, 6, 4))
    session.cache.memory[1], session.texts[1] = session.cache.memory[0].clone(), session.texts[0]
    session.step(Run(0, 10, 1), Run(1, 8, 5))


def test_padding_gives_zeros_and_changes_no_slot(backend):
    """A padding request with a token, one with none, and tokens that are no request's."""
    session, live = session_on(backend), [Run(0, 5, 1), Run(1, 0, 6)]
    session.step(Run(0, 0, 5), Run(2, 0, 5))
    before, x = session.cache.memory[2:].clone(), session.tokens(11)
    runs = [live[0], Run(2, 0, 1), Run(3, 0, 0), live[1]]
    seq_lens = torch.tensor([6, 0, 0, 6], dtype=torch.int32, device=backend.device)
    out = session.run(x, runs, seq_lens=seq_lens, bounds_only=True)
    session.check(live[0], x[:1], out[:1])
    session.check(live[1], x[2:8], out[2:8])
    assert not out[1].any() and not out[8:].any()
    assert torch.equal(session.cache.memory[2:].view(torch.int32), before.view(torch.int32))


def test_a_slot_past_two_billion_words(backend):
    session, stride = session_on(backend), 2**30 + 16
    words = session.cache.memory.shape[1]
    memory = torch.empty(2 * stride + words, device=backend.device)  # untouched pages cost nothing
    session.cache = StateCache(memory.as_strided((3, words), (stride, 1)))
    session.step(Run(2, 0, 5))
    session.step(Run(2, 4, 1))
    assert session.cache.memory[2].any()


@pytest.mark.parametrize("lag", [0, 3])
@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_long_chunks_are_handed_over_and_taken_back(backend, lag):
    from gpu_worker.kernels.gpu.delta_net import chunked_choice

    session, rule = session_on(backend, shape=replace(SHAPE, lag=lag)), FakeChunkedRule()
    backend.ops.choices[chunked_choice(session.shape, torch.float32)] = rule
    session.step(Run(0, 0, 1), Run(1, 0, 9), Run(2, 0, 5), Run(3, 0, 8))
    session.step(Run(3, 8 - lag, 1), Run(1, 9 - lag // 2, 12), Run(2, 5, 5))
    session.step(Run(1, 21 - lag // 2 - lag, 2))
    assert rule.calls == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Triton is not supported")
@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_fla_gives_transformers_results_in_the_interpreter(backend, monkeypatch):
    pytest.importorskip("fla.ops", reason="it comes with the gpu extra")
    import triton.language as tl
    from triton.runtime.autotuner import Autotuner

    from gpu_worker.kernels.gpu.delta_net import chunked_choice
    from gpu_worker.kernels.gpu.fla import ChunkedRule

    def scalars(*bounds):
        return (tl.full((), index, tl.int32) for index in range(*bounds))

    # Timing its tiles needs a driver.
    monkeypatch.setattr(Autotuner, "_bench", lambda *args, **kwargs: [1.0] * 3)
    monkeypatch.setattr(Autotuner, "check_disk_cache", lambda self, key, tiles, time: time())
    # In the interpreter a loop counts in Python's integers, which have no `to`.
    monkeypatch.setattr("fla.ops.common.chunk_delta_h.range", scalars, raising=False)
    shape = replace(SHAPE, key_dim=64, value_dim=32)
    backend.ops.choices[chunked_choice(shape, torch.float16)] = ChunkedRule(shortest=20)
    session = session_on(backend, dtype=torch.float16, shape=shape)
    session.step(Run(0, 0, 9))
    session.step(Run(0, 8, 90))
    session.step(Run(0, 96, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16], ids=str)
def test_fla_gives_transformers_results(kind):
    pytest.importorskip("fla.ops", reason="it comes with the gpu extra")
    from gpu_worker.kernels.gpu.delta_net import chunked_choice

    ops, choice = fastest_ops(torch.device("cuda")), chunked_choice(PUBLISHED, kind)
    ops.choices[choice] = choice.candidates[1]
    session = Session(ops, "cuda", kind, PUBLISHED)
    session.step(Run(0, 0, 9))
    session.step(Run(0, 8, 700), Run(1, 0, 20))
    session.step(Run(0, 707, 3))

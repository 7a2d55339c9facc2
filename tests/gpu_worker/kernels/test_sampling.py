import math

import pytest
import torch
from scipy import stats
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from gpu_worker.kernels import noise, reference
from tests.support.paged import make_metadata

# temperature, top-k, top-p, min-p
SETTINGS = [
    (0.0, 0, 1.0, 0.0),
    (1.0, 0, 1.0, 0.0),
    (0.7, 5, 1.0, 0.0),
    (1.3, 0, 0.8, 0.0),
    (2.0, 0, 1.0, 0.2),
    (1.5, 12, 0.7, 0.0),
    (3.0, 20, 0.9, 0.3),
    (9.0, 4500, 1.0, 0.0),
    (9.0, 0, 0.97, 0.0),
    (5.0, 1, 1.0, 0.0),
    (5.0, 2**31 - 1, 1.0, 0.0),
    (5.0, 0, 1e-9, 0.0),
    (5.0, 0, 1.0, 1.0),
    (0.0, 3, 0.5, 0.5),
]
FIELDS = ("temperatures", "top_ks", "top_ps", "min_ps")


def draws_for(settings, device="cpu", **more):
    columns = dict(zip(FIELDS, zip(*settings, strict=True), strict=True))
    return make_metadata(len(settings), device, **columns, **more)


def warped(logits, temperature, top_k, top_p, min_p):
    """What transformers would sample from."""
    scores = TemperatureLogitsWarper(temperature)(None, logits[None].double())
    scores = TopKLogitsWarper(top_k or len(logits))(None, scores)
    return MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, scores))[0]


@pytest.mark.parametrize("vocabulary", [3, 50, 5003])
def test_rows_with_different_settings_match_the_reference(backend, vocabulary):
    logits = backend.random(len(SETTINGS), vocabulary, scale=3)
    logits[:, 1::7] = -torch.inf
    metadata, before = draws_for(SETTINGS, backend.device, positions=5), logits.clone()
    assert torch.equal(backend.ops.sample(logits, metadata), reference.sample(logits, metadata))
    assert torch.equal(logits, before)


def test_a_vocabulary_of_49155_reaches_its_last_token(backend):
    logits = backend.random(3, 49_160)[:, :49_155]
    logits[:, -1] = 40
    metadata = draws_for(
        [(0.0, 0, 1.0, 0.0), (1.0, 0, 1.0, 0.0), (1.0, 9, 0.9, 0.0)], backend.device
    )
    assert backend.ops.sample(logits, metadata).tolist() == [49_154] * 3


@pytest.mark.parametrize("rounded", [False, True], ids=["distinct", "ties"])
@pytest.mark.parametrize("vocabulary", [50, 5003])
def test_cutoffs_keep_exactly_the_references_tokens(backend, vocabulary, rounded):
    settings = [each for each in SETTINGS if each[0] > 0]
    logits = backend.random(len(settings), vocabulary, scale=3)
    logits = logits.mul(4).round().div(4) if rounded else logits
    metadata = draws_for(settings, backend.device)
    if backend.name == "torch":
        from gpu_worker.kernels.pytorch.sampling import cutoffs

        found = cutoffs(logits, metadata, torch.arange(len(settings)))
    elif backend.name == "native":
        found = backend.ops.cutoffs(logits, metadata)[:, None]
    else:
        from gpu_worker.kernels.gpu.truncation import cutoffs

        found = cutoffs(logits, metadata)[:, None]
    assert torch.equal(logits >= found, logits >= reference.cutoffs(logits, metadata)[:, None])


@pytest.mark.parametrize("setting", [each for each in SETTINGS if each[0] > 0], ids=str)
def test_the_reference_keeps_the_tokens_that_transformers_keeps(setting):
    logits = torch.randn(5003, generator=torch.Generator().manual_seed(0)) * 3
    kept = logits >= reference.cutoffs(logits[None], draws_for([setting]))
    assert torch.equal(kept, warped(logits, *setting).isfinite())


@pytest.mark.parametrize(
    "backend", ["native", "torch", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("varied", ["seeds", "choices", "positions"])
@pytest.mark.parametrize("setting", SETTINGS[1:7], ids=str)
def test_frequencies_fit_the_exact_distribution(backend, setting, varied):
    rows, logits = 40_000, torch.randn(24) * 1.5
    metadata = draws_for([setting] * rows, backend.device, **{"seeds": 7, varied: range(rows)})
    tokens = backend.ops.sample(logits.to(backend.device).repeat(rows, 1), metadata).cpu()
    counts, expected = tokens.bincount(minlength=24), warped(logits, *setting).softmax(-1) * rows
    assert counts[expected == 0].sum() == 0
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-4


@pytest.mark.parametrize(
    "backend", ["native", "torch", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_a_long_tail_of_unlikely_tokens_gets_its_share(backend):
    rows, vocabulary, share = 1500, 20_000, 0.2
    logits = torch.full((rows, vocabulary), math.log(share / (vocabulary - 1)))
    logits[:, 0] = math.log(1 - share)
    tokens = backend.ops.sample(
        logits.to(backend.device), make_metadata(rows, backend.device)
    ).cpu()
    assert stats.binomtest(int((tokens > 0).sum()), rows, share).pvalue > 1e-4
    assert stats.kstest(tokens[tokens > 0] / vocabulary, "uniform").pvalue > 1e-4


def test_a_row_draws_the_same_alone_as_in_a_crowd(backend):
    logits = backend.random(len(SETTINGS), 50, scale=2)
    together = backend.ops.sample(logits, draws_for(SETTINGS, backend.device, seeds=11))
    for row, setting in enumerate(SETTINGS):
        flags = {"any_random": setting[0] > 0, "any_truncated": setting[1:] != (0, 1.0, 0.0)}
        metadata = draws_for([setting], backend.device, seeds=11, **flags)
        assert backend.ops.sample(logits[row : row + 1], metadata) == together[row]


def test_greedy_takes_the_first_of_equal_logits(backend):
    logits = torch.zeros(2, 5000, device=backend.device)
    logits[1, [4100, 2500, 2501]] = 1
    metadata = make_metadata(2, backend.device, temperatures=0.0)
    assert backend.ops.sample(logits, metadata).tolist() == [0, 2500]


def test_extreme_temperatures_respect_the_best_token_and_the_mask(backend):
    logits = backend.random(4, 50)
    logits[:, :25] = -torch.inf
    settings = [(t, 0, top_p, 0.0) for t in (1e-12, 3e38) for top_p in (1.0, 0.9)]
    tokens = backend.ops.sample(logits, draws_for(settings, backend.device))
    assert tokens[:2].tolist() == logits[:2].argmax(-1).tolist()
    assert tokens.min() >= 25


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("spoiled", [slice(None), slice(17, 18)], ids=["all", "one"])
def test_a_broken_row_shows_in_its_tokens_logit_and_harms_no_other(backend, bad, spoiled):
    settings = SETTINGS[:7] * 2
    logits, metadata = backend.random(14, 50), draws_for(settings, backend.device)
    healthy = reference.sample(logits, metadata)
    logits[:7, spoiled] = bad
    tokens = backend.ops.sample(logits, metadata)
    assert tokens.min() >= 0 and tokens.max() < 50
    broken = bad != -torch.inf or spoiled == slice(None)
    assert logits.gather(1, tokens[:, None].long())[:7, 0].isfinite().tolist() == [not broken] * 7
    assert torch.equal(tokens[7:], healthy[7:])


def test_noise_is_the_documented_hash():
    """Plain integers, so that a change to the noise, which changes every seeded text, is seen."""

    def mix(x, bits, shifts, multipliers):
        for shift, multiplier in zip(shifts, (*multipliers, 1), strict=True):
            x %= 2**bits
            x = (x ^ x >> shift) * multiplier
        return x

    def mix_64(x):
        return mix(x, 64, (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB))

    def mix_32(x):
        return mix(x, 32, (16, 13, 16), (0x85EBCA6B, 0xC2B2AE35))

    golden, seeds = 0x9E3779B97F4A7C15, [0, -5, 2**63 - 1]
    metadata, token = make_metadata(3, seeds=seeds, choices=2, positions=77), 150_000
    keys = [mix_64(mix_64(seed + golden) + (2 << 32 | 77) * golden) for seed in seeds]
    expected = [mix_32(mix_32(token ^ key) + (key >> 32)) % 2**31 for key in keys]
    tokens = torch.tensor([token], dtype=torch.int32)
    bits = noise.random_bits(metadata.seeds, metadata.choices, metadata.positions, tokens)
    assert bits[:, 0].tolist() == expected


def test_noise_is_finite_and_accurate_at_both_ends():
    bits = torch.tensor([0, 1, 2, 1000, 2**30, 2**31 - 1], dtype=torch.int32)
    exact = -(-(-(bits.double() + 0.5) / 2**31).log1p()).log()
    assert noise.gumbel(bits).isfinite().all()
    torch.testing.assert_close(noise.gumbel(bits)[:-1], exact[:-1].float())

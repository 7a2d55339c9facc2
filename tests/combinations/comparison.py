"""How equal two answers must be. docs/limits.md says when they are the same bit for bit."""

from contextlib import contextmanager
from random import Random

import numpy as np
import torch

from octavo import SamplingParams
from tests.combinations import fakes
from tests.combinations.features import LAYOUTS, ROUNDING, F
from tests.support.adapters import peft_model
from tests.support.checkpoints import reference_model
from tests.support.vision_checkpoints import Reference, user

# PyTorch's kernels, whose sums go by the batch, run these. Each has a fake under which they do not.
_BY_BATCH = {F.IMAGES: fakes.images_one_by_one, F.BACKEND: fakes.float64_products}
_BY_LAYOUT = {F.TENSOR, F.EXPERT, F.ATTENTION_RANKS}  # split their sums over ranks
FLOAT_ERROR = 1e-3


class Comparison:
    """`differing` are the features for which answers need not have the bits of `expected`."""

    def __init__(self, expected, differing=frozenset()):
        self._expected = [each.outputs[0] for each in expected]
        self._differing = differing
        self._first = {}  # answer to each call

    def check(self, index, answer):
        """Against the plain run, and against the first answer of a replica of the same layout."""
        _compare(answer, self._expected[index], exact=not self._differing)
        first = self._first.setdefault(index, answer)
        _compare(answer, first, exact=self._differing.isdisjoint(_BY_BATCH))


@contextmanager
def comparison_for(case):
    """Rounding to 8 bits magnifies a sum's last bit until no bound tells it from a fault.

    So such a case must have the very bits of a plain run on its own ranks, and those ranks are
    compared with one rank apart.
    """
    differing = case.features & {*_BY_BATCH, *_BY_LAYOUT}
    if not (differing and case.rounds_values):
        yield Comparison(case.plain_run(), differing)
        return
    if case.features & LAYOUTS:
        _assert_ranks_match_one_rank(case.without({F.FP8_KV}))
        if F.FP8_KV in case:
            _assert_ranks_store_the_bytes_of_one_rank(case)
    with fakes.faked(*(fake for feature, fake in _BY_BATCH.items() if feature in case)):
        yield Comparison(case.run_alone(on_ranks=True))


def _assert_ranks_match_one_rank(case):
    """The native kernels scale activations by runs of 32, and a shard that cuts one rescales it."""
    with fakes.faked(fakes.unrounded_activations):
        runs = [case.run_alone(on_ranks=each, enforce_eager=True) for each in (True, False)]
    for ranks, one in zip(*runs, strict=True):
        _compare(ranks.outputs[0], one.outputs[0], exact=False)


def _assert_ranks_store_the_bytes_of_one_rank(case):
    """A last bit tips a key into the next FP8 value in few short texts. A fault shows in most."""
    prompts = [Random(seed).choices(range(1, 256), k=18) for seed in range(16)]
    params, runs = SamplingParams(max_tokens=2, temperature=0, logprobs=5, ignore_eos=True), []
    for on_ranks in (True, False):
        with (
            fakes.faked(fakes.unrounded_activations),
            case.plain_llm(on_ranks, enforce_eager=True) as llm,
        ):
            runs.append([each.outputs[0] for each in llm.generate(prompts, params, use_tqdm=False)])
    errors = [_errors(*pair).max() for pair in zip(*runs, strict=True)]
    assert np.quantile(errors, 0.75) < FLOAT_ERROR, errors


def _compare(answer, expected, exact):
    assert answer.token_ids == expected.token_ids
    if exact:
        assert answer.logprobs == expected.logprobs
    else:
        assert _errors(answer, expected).max() < FLOAT_ERROR


def _errors(answer, expected):
    """Of the likeliest tokens' log-probabilities, by place, up to where the texts part."""
    errors = []
    places = zip(answer.token_ids, expected.token_ids, strict=False)
    for (token, other), own, theirs in zip(
        places, answer.logprobs, expected.logprobs, strict=False
    ):
        shared = own.keys() & theirs.keys()
        errors.append(max((abs(own[t].logprob - theirs[t].logprob) for t in shared), default=9))
        if token != other:
            break
    return np.array(errors)


def assert_plain_run_is_right(case):
    """In floats it is transformers' and peft's. Each decisive feature changes it."""
    floats = case.without(ROUNDING)
    [result, *_] = floats.plain_run()
    answer = result.outputs[0]
    found = [
        place[token].logprob for place, token in zip(answer.logprobs, answer.token_ids, strict=True)
    ]
    np.testing.assert_allclose(found, _in_transformers(floats, result), atol=FLOAT_ERROR)

    own, *others = (each.outputs[0] for each in case.plain_run())
    unrounded = [case.without({f}).plain_run()[0].outputs[0] for f in case.features & ROUNDING]
    for other in [*unrounded, *others[len(case.featured) - 1 : -1]]:
        assert _errors(own, other).max() > FLOAT_ERROR


@torch.inference_mode()
def _in_transformers(case, result):
    """The log-probability of each token of the first call's answer."""
    tokens = torch.tensor([result.outputs[0].token_ids])
    inputs = {"input_ids": torch.tensor([result.prompt_token_ids])}
    if F.IMAGES in case:
        inputs = dict(Reference(case.floats).inputs([user(*case.featured[0].parts)]))
    prompt = inputs["input_ids"].shape
    ends = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    for name, value in inputs.items():
        if getattr(value, "shape", None) == prompt:
            inputs[name] = torch.cat([value, ends.get(name, 0 * tokens)], dim=1)
    model = reference_model(case.floats)
    model = peft_model(model, case.adapter) if F.ADAPTERS in case else model
    logprobs = model(**inputs, use_cache=False).logits[0, prompt[1] - 1 : -1].log_softmax(1)
    return logprobs.gather(1, tokens.T)[:, 0]

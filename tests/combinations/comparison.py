"""How equal two answers must be. docs/limits.md says when they are the same bit for bit."""

import numpy as np
import torch

from tests.combinations.case import TOKENS
from tests.combinations.features import ROUNDING, F
from tests.support.adapters import peft_model
from tests.support.checkpoints import reference_model
from tests.support.vision_checkpoints import Reference, user

# PyTorch's kernels, whose sums go by the batch, run these. The others split their sums over ranks.
_BY_BATCH = {F.IMAGES, F.BACKEND}
_BY_LAYOUT = {F.TENSOR, F.EXPERT, F.ATTENTION_RANKS}
FLOAT_ERROR = 1e-3
# In the median. Rounding alone gives up to 0.12, and another picture about 0.7.
ROUNDING_ERROR = 0.25


class Comparison:
    """Texts may part only where sums differ and a last bit can change how a value is rounded."""

    def __init__(self, case):
        self._case = case
        self._plain = [each.outputs[0] for each in case.plain_run()]
        self._first = {}  # answer to each call
        self._errors = []

    def check(self, index, answer):
        """Against the plain run, and against the first answer of a replica of the same layout."""
        by_batch, first = self._case.features & _BY_BATCH, self._first.setdefault(index, answer)
        self._compare(answer, self._plain[index], by_batch | self._case.features & _BY_LAYOUT)
        if answer is not first:
            self._compare(answer, first, by_batch)

    def settle(self):
        """Such answers are also judged together, since one may part at its first token."""
        errors, self._errors = self._errors, []
        assert not errors or np.median(errors) < ROUNDING_ERROR, np.round(errors, 2)

    def _compare(self, answer, expected, sums_differ):
        if not sums_differ:
            assert (answer.token_ids, answer.logprobs) == (expected.token_ids, expected.logprobs)
        elif self._case.rounds_values:
            self._errors += list(errors := _errors(answer, expected))
            assert len(errors) < TOKENS or np.median(errors) < ROUNDING_ERROR
        else:
            assert answer.token_ids == expected.token_ids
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

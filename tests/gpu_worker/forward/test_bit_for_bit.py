"""On the native backend, the logits after a given text have the same bits however it got there."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from octavo_core.protocol.request import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.driving import Driver, each_alone, load, poison, random_prompts
from tests.support.quantizers import SIZES, compressed_tensors, scheme

# Long enough to cross attention's chunks of 128 keys and a product's blocks of rows.
PROMPTS = random_prompts([1, 120, 23, 150, 9, 37])
SAMPLINGS = [Sampling(max_tokens=20, temperature=i % 2, seed=i) for i in range(len(PROMPTS))]
DTYPES = ["float32", "bfloat16"]
SLOW = [pytest.param(family, marks=pytest.mark.slow) for family in ("deepseek_v3", "qwen3_5")]


class Watched:
    """A runner whose logits are kept, under the text that they follow."""

    def __init__(self, folder, **settings):
        self.runner = load(folder, **settings)
        self.logits = []
        replay, table = self.runner.model_forward.replay, self.runner.request_table
        prepare = replay.prepare

        def watched(layout, incoming):
            run_step = prepare(layout, incoming)
            rows, offsets, *_ = layout.samples

            def watch():
                table.ops.apply_writes(table.memory, table.inputs.writes)
                tokens, ends = table.tokens.clone(), table.computed.clone()
                ends[layout.requests[0, :-1]] += torch.from_numpy(
                    np.diff(layout.requests[3]) - layout.requests[2, :-1]
                )
                output = run_step()
                for row, offset, logits in zip(rows, offsets, output.logits.numpy(), strict=False):
                    text = tuple(tokens[row, : ends[row] + offset].tolist())
                    self.logits += [(text, logits.tobytes())] if text else []
                return output

            return watch

        replay.prepare = watched

    def restart(self):
        poison(self.runner.model_forward)
        self.logits.clear()
        return self.runner


class Case:
    def __init__(self, folder, dtype):
        self.folder, self.dtype = folder, dtype
        self.watched = Watched(folder, dtype=dtype, spec_model=str(folder))
        self.answers = [
            Driver(self.watched.runner, window=1, drafts=[0]).generate([prompt], each)[0]
            for prompt, each in zip(PROMPTS, SAMPLINGS, strict=True)
        ]
        self.alone = dict(self.watched.logits)

    def assert_same_bits(self, watched, at_least=None):
        seen = [(text, bits) for text, bits in watched.logits if text in self.alone]
        assert len(dict(seen)) >= (at_least or len(self.alone))
        assert [len(text) for text, bits in seen if bits != self.alone[text]] == []


@pytest.fixture(
    scope="module",
    params=["llama", "mistral", "qwen3_moe", "int4", *SLOW],
)
def folder(request, tmp_path_factory):
    """Dense, with a sliding window, with experts and head norms, quantised, latent, recurrent."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param != "int4":
        return write_checkpoint(folder, request.param)
    floats = write_checkpoint(folder / "floats", "qwen3_moe", moe_intermediate_size=64, **SIZES)
    return compressed_tensors(floats, folder, scheme("W4A16", group_size=32)).quantised


@pytest.fixture(scope="module", params=DTYPES)
def case(request, folder):
    return Case(folder, request.param)


@pytest.mark.parametrize("budget", [512, 61, 5])
def test_in_a_crowd_and_in_any_chunking(case, budget):
    driver = Driver(case.watched.restart(), drafts=[0], max_num_batched_tokens=budget)
    driver.generate(PROMPTS, SAMPLINGS)
    case.assert_same_bits(case.watched)


def test_after_a_cache_hit(case):
    driver = Driver(case.watched.restart(), drafts=[0])
    driver.generate([[*prompt, 1, 2] for prompt in PROMPTS], Sampling(max_tokens=1))
    answers = driver.generate(PROMPTS, SAMPLINGS)
    assert answers[3].cached_tokens > 128
    case.assert_same_bits(case.watched)


def test_after_a_preemption(case):
    driver = Driver(case.watched.restart(), drafts=[0], num_blocks=46, window=3)
    assert any(answer.preemptions for answer in driver.generate(PROMPTS, SAMPLINGS))
    case.assert_same_bits(case.watched)


@pytest.mark.parametrize("drafts", [[3], [1, 0, 4]], ids=str)
def test_under_speculation(case, drafts):
    answers = Driver(case.watched.restart(), drafts=drafts).generate(PROMPTS, SAMPLINGS)
    assert all(answer.accepted for answer in answers)
    case.assert_same_bits(case.watched)


@pytest.mark.parametrize(("threads", "block_size"), [(1, 16), (5, 1)])
def test_resumed_on_another_runner(case, threads, block_size):
    """With no draft model, this one also gives back the blocks behind a window."""
    other = Watched(
        case.folder, dtype=case.dtype, block_size=block_size, num_gpu_blocks_override=600
    )
    other.runner.model_forward.model.ops.launcher.threads = threads
    driver = Driver(other.restart(), drafts=[0])
    for prompt, sampling, answer in zip(PROMPTS, SAMPLINGS, case.answers, strict=True):
        driver.submit(prompt, sampling, answer.token_ids[:9])
    driver.finish()
    case.assert_same_bits(other, at_least=11 * len(PROMPTS))


def test_eager_steps_and_logprobs(case):
    eager = load(case.folder, dtype=case.dtype, enforce_eager=True)
    assert eager.model_forward.replay is None
    asking = [replace(each, logprobs=0) for each in SAMPLINGS]
    crowd = Driver(case.watched.restart(), drafts=[2]).generate(PROMPTS, asking)
    for answer, lone in zip(crowd, each_alone(eager, PROMPTS[:2], asking[:2]), strict=False):
        assert answer.logprobs.chosen.tolist() == lone.logprobs.chosen.tolist()
    case.assert_same_bits(case.watched)
    for prompt, answer in zip(PROMPTS, crowd, strict=True):
        texts = [(*prompt, *answer.token_ids[:i]) for i in range(len(answer.token_ids))]
        logits = np.stack([np.frombuffer(case.alone[text], np.float32) for text in texts])
        expected = torch.tensor(logits).double().log_softmax(1)[range(len(texts)), answer.token_ids]
        np.testing.assert_allclose(answer.logprobs.chosen, expected, atol=2e-6)

"""A decoder pools with no wait, pageable copy or compile, and short texts come from graphs."""

import gc

import pytest
import torch

from octavo_core.protocol.request import End, Sampling
from tests.null_device.checks import CheckedEngine
from tests.null_device.device import Kind
from tests.null_device.scenarios import QWEN, Model
from tests.support.driving import Driver, random_prompts

SHAPE = QWEN | {"num_hidden_layers": 2, "num_labels": 1}
FLAGS = {
    "last token": {"convert": "embed"},
    "mean": {"convert": "embed", "pooler_config": {"pooling_type": "MEAN"}},
    "score": {"convert": "classify"},
}


@pytest.fixture(params=FLAGS)
def engine(request, tmp_path):
    model = Model(SHAPE, settings={"max_num_seqs": 16} | FLAGS[request.param])
    engine = CheckedEngine(lambda: model.load(tmp_path))
    yield engine
    engine.runner.close()
    gc.collect()
    torch.cuda.empty_cache()


def test_texts_of_any_length_are_pooled(engine):
    for seed, lengths in enumerate(([9, 1, 40], [20_000, 300] + [17] * 30)):
        prompts = random_prompts(lengths, 100_000, seed)
        answers = Driver(engine).generate(prompts, Sampling(max_tokens=1))
        assert {answer.end for answer in answers} == {End.STOP}
        assert {len(answer.pooled) for answer in answers} == {engine.spec.model.pooling.dimensions}
    _, calls = engine.steps[0]
    assert calls[Kind.GRAPH_NODE]
    assert not calls[Kind.GRAPH_NODE]["_commit_tokens"]  # which writes a sampled token

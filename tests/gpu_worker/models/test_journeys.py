"""Every family gives transformers' logits and tokens, however a request passes through it."""

from contextlib import closing

import pytest

from tests.support.checkpoints import FAMILIES, reference_model, write_checkpoint
from tests.support.driving import load, load_with_graphs
from tests.support.journeys import JOURNEYS
from tests.support.replicas import start

SETTINGS = {"spec_method": "ngram", "spec_tokens": 3, "num_gpu_blocks_override": 2048}


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def reference(folder):
    return reference_model(folder)


@pytest.fixture(scope="module")
def runner(folder):
    with closing(load(folder, **SETTINGS)) as runner:
        yield runner


@pytest.mark.parametrize("journey", JOURNEYS, ids=lambda journey: journey.__name__)
def test_on_one_rank(runner, reference, journey):
    journey(runner, reference)


@pytest.mark.slow
def test_in_padded_graphs(folder, reference):
    with closing(load_with_graphs(folder, "cpu", **SETTINGS)) as runner:
        for journey in JOURNEYS:
            journey(runner, reference)


@pytest.mark.slow
def test_at_tensor_2_by_pipeline_2(folder, reference):
    with closing(start(folder, tensor=2, stages=2, **SETTINGS)) as replica:
        for journey in JOURNEYS:
            journey(replica, reference)


@pytest.mark.gpu
def test_on_a_gpu(folder, reference):
    with closing(load_with_graphs(folder, "cuda", **SETTINGS)) as runner:
        for journey in JOURNEYS:
            journey(runner, reference)

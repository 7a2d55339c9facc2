"""Padding and fixed buffers, on a CPU with a fake capture and on a GPU with real graphs."""

import gc
from contextlib import contextmanager
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from gpu_worker.batch.layout import Layout, sample_lines
from gpu_worker.forward.cuda_graph import (
    MAX_DECODE_TOKENS,
    CudaGraphCapture,
    chunked_shapes,
    decode_shapes,
    launch_bound_tokens,
)
from gpu_worker.forward.step import StepOutput
from gpu_worker.models.model import ForwardOutput
from octavo_core.protocol.request import Sampling
from tests.support import driving
from tests.support.driving import (
    SCENARIOS,
    Driver,
    assert_same_answers,
    each_alone,
    forbid_eager_steps,
    load,
    load_with_graphs,
    mixed_requests,
    poison,
    random_prompts,
)
from tests.support.marks import each_device
from tests.support.tape import TapeCapture


@each_device
@pytest.mark.parametrize("drafter", [None, "ngram", "draft_model"])
def test_graphs_give_the_answers_of_eager_steps(tiny_folder, device, drafter):
    eager = each_alone(load(tiny_folder, device=device, enforce_eager=True), *mixed_requests())
    spec_model = str(tiny_folder) if drafter == "draft_model" else None
    runner = load_with_graphs(
        tiny_folder, device, spec_method=drafter or "auto", spec_model=spec_model, spec_tokens=5
    )
    forbid_eager_steps(runner)
    for scenario in ("window 1", "window 3", "tight pool", "tiny chunks"):
        poison(runner.model_forward)
        driver = Driver(runner, drafts=[2, 0, 5], **SCENARIOS[scenario])
        answers = driver.generate(*mixed_requests())
        assert_same_answers(answers, eager)
        roomy = scenario != "tiny chunks"
        assert not spec_model or sum(a.accepted for a in answers) > (50 if roomy else 0)


@each_device
def test_padding_touches_no_live_slot_or_row(tiny_folder, device):
    runner = load_with_graphs(tiny_folder, device, spec_method="ngram")
    request_table, cache = runner.request_table, runner.model_forward.pool.caches[0]
    cache.keys.zero_()
    driver = Driver(runner, window=1, drafts=[0])
    for prompt in random_prompts([2, 9, 5, 6, 4, 7, 7]):
        driver.submit(prompt, Sampling(max_tokens=9))
    for _ in range(2):  # the second leaves seven rows in the buffers of a graph for eight
        driver.step()
    before = [cache.keys.clone(), request_table.tokens.clone(), request_table.computed.clone()]

    rows = np.array([0, 1, 2, 3, 4], np.int32)
    for lens in ([1, 1, 1, 1, 1], [1, 2, 1, 1, 1]):
        lens = np.array(lens, np.int32)
        samples = sample_lines(lens.sum(), rows=request_table.spare)
        layout = Layout.of(request_table, rows, lens, 5, samples=samples)
        with torch.inference_mode():
            runner.model_forward.prepare(layout)()
            request_table.computed[:5] -= torch.from_numpy(lens).to(device)
    changed = (cache.keys != before[0]).any(dim=3).any(dim=1).nonzero().tolist()
    written = [(row, request_table.min_computed[row]) for row in rows] + [
        (1, request_table.min_computed[1] + 1)
    ]
    blocks = request_table.block_tables[0].tolist()
    assert changed == sorted([blocks[row][at // 4], at % 4] for row, at in written)
    assert torch.equal(request_table.tokens, before[1])
    assert torch.equal(request_table.computed, before[2])


@pytest.mark.parametrize("max_requests", [1, 11, 256, 300, 1024])
def test_every_plain_batch_has_a_graph_that_is_not_much_larger(max_requests):
    sizes = [shape.decodes for shape in decode_shapes(max_requests, 8) if shape.width == 1]
    assert max(sizes) == min(max_requests, MAX_DECODE_TOKENS)
    for requests in range(1, max(sizes) + 1):
        assert min(size for size in sizes if size >= requests) - requests < 16


def layout_of(request_table, decodes, chunks):
    lens = np.array([*decodes, *chunks], np.int32)
    return Layout.of(request_table, np.arange(len(lens)), lens, len(decodes))


@pytest.mark.parametrize(
    ("hidden_size", "limit", "graphs"), [(1024, 2048, 24), (2048, 1024, 18), (4096, 256, 9)]
)
def test_a_short_ladder_holds_mixed_steps_until_launches_stop_mattering(hidden_size, limit, graphs):
    request_table = driving.request_table(256, 4096, 16, ops=None)
    shapes = chunked_shapes(256, 8, launch_bound_tokens(hidden_size), mixed=True)
    assert (len(shapes), shapes[-1].tokens) == (graphs, limit)
    for decodes in ([], [1], [8, 1, 3, 1, 1], [1] * 33, [1] * 250):
        for chunk in range(2, limit - sum(decodes) + 1, 7):
            layout = layout_of(request_table, decodes, [chunk])
            shape = next(shape for shape in shapes if shape.holds(layout))
            assert shape.tokens - layout.num_tokens < min(max(layout.num_tokens, 64), 512)
            assert shape.decodes <= max(4, 8 * len(decodes))


@each_device
def test_a_step_that_no_graph_holds_runs_eagerly(tiny_folder, device):
    """It has more chunks than its tokens make room for."""
    requests = random_prompts([3] * 9), Sampling(max_tokens=2)
    runner = load_with_graphs(tiny_folder, device, max_num_batched_tokens=64)
    assert not runner.model_forward._graphs.shape_for(layout_of(runner.request_table, [], [3] * 9))
    eager = load(tiny_folder, device=device, enforce_eager=True)
    assert Driver(runner).tokens(*requests) == Driver(eager).tokens(*requests)


@each_device
def test_a_replay_sees_new_values_in_tensors_and_nowhere_else(device):
    """What makes the fake worth testing with: it behaves as a real graph does."""
    record = TapeCapture() if device == "cpu" else CudaGraphCapture()
    buffer = torch.ones(3, device=device)
    host = {"scale": 2, "length": 2, "tensor": buffer}
    states = ForwardOutput(buffer)
    replay = record(lambda: StepOutput(states, host["tensor"][: host["length"]] * host["scale"]))
    host.update(scale=7, length=3, tensor=torch.zeros_like(buffer))
    buffer.fill_(5)
    assert replay().logits.tolist() == [10, 10]


@pytest.mark.parametrize("read", [int, torch.nonzero])
def test_the_fake_capture_refuses_work_that_waits_for_the_device(read):
    with pytest.raises(AssertionError, match="waits for the device"):
        TapeCapture()(lambda: read(torch.ones(1)))


def test_each_recorder_captures_on_its_own_stream_with_no_garbage_collection(monkeypatch):
    streams, collecting = [], []

    @contextmanager
    def capture(graph, pool=None, stream=None, capture_error_mode="global"):
        streams.append(stream)
        yield

    def work():
        collecting.append(gc.isenabled())
        return StepOutput(ForwardOutput(torch.ones(1)), None)

    monkeypatch.setattr(torch, "cuda", Mock(graph=capture, Stream=object))
    one, other = CudaGraphCapture(), CudaGraphCapture()
    for record in (one, one, other):
        record(work)
    assert None not in streams and streams[0] is streams[1] is not streams[2]
    assert collecting == [True, False] * 3 and gc.isenabled()

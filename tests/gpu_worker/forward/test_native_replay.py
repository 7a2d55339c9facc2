from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from gpu_worker.kernels.host_call import on_host
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.kernels.native.recording import Buffers, NotReplayable, Recording, RowCount
from tests.support.driving import (
    SCENARIOS,
    Driver,
    assert_same_answers,
    each_alone,
    forbid_eager_steps,
    load,
    mixed_requests,
    poison,
)


@pytest.fixture(scope="module")
def requests():
    return mixed_requests()


@pytest.fixture(scope="module")
def eager_answers(tiny_folder, requests):
    return each_alone(load(tiny_folder, enforce_eager=True), *requests)


@pytest.fixture(scope="module")
def runner(tiny_folder):
    runner = load(tiny_folder, spec_model=str(tiny_folder))
    forbid_eager_steps(runner)
    return runner


@pytest.mark.parametrize("drafts", [[0], [3, 1]], ids=["plain", "drafts"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_samples_and_penalises_as_eager_steps_do(runner, requests, eager_answers, scenario, drafts):
    poison(runner.model_forward)
    answers = Driver(runner, drafts=drafts, **SCENARIOS[scenario]).generate(*requests)
    assert_same_answers(answers, eager_answers)


def test_a_step_is_one_native_call(runner, requests, monkeypatch):
    launcher = runner.model_forward.model.ops.launcher
    monkeypatch.setattr(launcher, "run", Mock(wraps=launcher.run))
    driver = Driver(runner, drafts=[0])
    launch, steps = runner.launch, []
    monkeypatch.setattr(runner, "launch", lambda plan: steps.append(plan.steps) or launch(plan))
    driver.generate(requests[0], [replace(each, prompt_logprobs=None) for each in requests[1]])
    assert launcher.run.call_count == sum(steps[: len(driver.results)])


def record(work, rows=8):
    ops, count, x = NativeOps.build(threads=2), RowCount(rows), torch.ones(rows, 4)
    recording = Recording(ops.launcher, Buffers())
    with recording.record(count):
        out = work(ops, x)
    return recording.program(), count, out


def test_a_host_call_sees_the_real_rows_between_two_runs_of_kernels():
    def work(ops, x):
        wider = on_host(lambda rows: rows.repeat(1, 2), ops.add(x, x)[:, 1:], columns=6)
        return ops.scale(on_host(lambda rows: rows.add_(len(rows)), wider), 10)

    replay, count, out = record(work)
    for rows in (5, 3):
        count.now.value = rows
        replay()
        assert out[:rows].tolist() == [[10 * (2 + rows)] * 6] * rows


def test_a_buffer_is_reused_once_its_last_view_is_gone():
    def work(ops, x):
        view, addresses = ops.add(x, x)[:, :2], set()
        for _ in range(20):
            x = ops.add(x, x)
            addresses.add(x.data_ptr())
        return view, addresses

    replay, count, (view, addresses) = record(work)
    count.now.value = 8
    replay()
    assert len(addresses) == 2
    assert view.tolist() == [[2, 2]] * 8


@pytest.mark.parametrize(
    "work",
    [
        lambda ops, x: x * 2,
        lambda ops, x: x.mul_(2),
        lambda ops, x: bool(x[0, 0]),
        lambda ops, x: ops.add(x[:, ::2], x[:, ::2]),
        lambda ops, x: ops.add(x[:3], x[:3]),
    ],
    ids=["arithmetic", "in place", "a branch", "a hidden copy", "some of the rows"],
)
def test_what_a_replay_would_leave_out_is_refused(work):
    with pytest.raises(NotReplayable):
        record(work)

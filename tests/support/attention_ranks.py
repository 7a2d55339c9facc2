"""Four gloo ranks that load one checkpoint after another, in any layout of one stage.

Ranks are slow to start, so many tests share these. They run the real runner on their parts of
each plan; only the executor's streams are left out. With `graphs` they pad their steps and their
exchanges as GPUs do, and replay them from tapes.
"""

import multiprocessing.connection
import socket
import traceback
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from datetime import timedelta
from functools import cache
from unittest import mock

import torch

from gpu_worker.batch.dp_metadata import DPMetadata
from gpu_worker.distributed import all_to_all
from gpu_worker.distributed.group import Group
from gpu_worker.distributed.plan_parts import ResultJoiner, part_of
from gpu_worker.forward.native_replay import NativeReplay
from gpu_worker.multiproc.rendezvous import form_group, join_group
from gpu_worker.selfcheck import step_down
from gpu_worker.startup.builder import load_runner
from gpu_worker.startup.warmup import run_dummy_steps
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.worker import WorkerSettings
from tests.support.fake_engine import TimedStep
from tests.support.tape import TapeCapture, capturable_ops, one_kernel

RANKS = 4
CPU = torch.device("cpu")
PATIENCE = 200  # seconds
SETTINGS = {"device": "cpu", "dtype": "float32", "kernel_check": "off", "block_size": 4}
SETTINGS |= {"num_gpu_blocks_override": 2048, "max_num_seqs": 16}
SETTINGS |= {"spec_method": "ngram", "spec_tokens": 3}


class Ranks:
    def __init__(self):
        self._pipes, self._processes = [], []

    def load(self, folder, tensor=1, experts=False, graphs=False, **settings):
        """An engine, which serves until the next is loaded."""
        if not self._processes:
            self._start()
        spec, *_ = self.ask("load", str(folder), tensor, experts, graphs, SETTINGS | settings)
        return _Engine(self, spec.with_attention_ranks(RANKS // tensor))

    def ask(self, *command):
        """Every rank's answer. If one fails they all end, since the others would wait for it."""
        answers = {}
        for pipe in self._pipes:
            pipe.send(command)
        while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
            ready = multiprocessing.connection.wait(waiting, PATIENCE)
            answers |= {pipe: pipe.recv() for pipe in ready}
            if (failures := [e for e in answers.values() if isinstance(e, str)]) or not ready:
                self.close()
                raise AssertionError(failures[0] if failures else "the ranks wait for each other")
        return [answers[pipe] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._pipes, self._processes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")  # which imports torch once for all
        context.set_forkserver_preload([__name__])
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(RANKS):
                ours, theirs = context.Pipe()
                arguments = rank, theirs, None if rank else listener, listener.getsockname()
                self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
                self._processes[-1].start()
                self._pipes.append(ours)
                theirs.close()


class _Engine:
    def __init__(self, ranks, spec):
        self.spec, self._ranks = spec, ranks
        self._joiner = ResultJoiner(spec.attention_ranks)
        self.busy = []  # for each plan, the attention ranks that had entries

    def launch(self, plan):
        result, count = self._joiner.expect(plan), self.spec.attention_ranks
        result.parts[:] = self._ranks.ask("run", plan)[:: RANKS // count]
        self.busy.append(set((plan.rows % count).tolist()))
        return TimedStep(result.joined(), 0.0)


class _TapedGroup(Group):
    """A tape repeats each collective on the same tensors, as a graph does NCCL's."""

    all_gather_rows = one_kernel(Group.all_gather_rows)
    all_to_all = one_kernel(Group.all_to_all)
    _sum = one_kernel(Group._sum)
    _gather = one_kernel(Group._gather)


class _Rank:
    def __init__(self, rank):
        self._rank, self._runner = rank, None

    def load(self, folder, tensor, experts, graphs, settings):
        if self._runner:
            self._runner.close()
        self._group = group = _group(self._rank, tensor, experts)
        if graphs:
            values = {each.name: getattr(group, each.name) for each in fields(group)}
            group = _TapedGroup(**values | {"pads_exchange": True})
        with capturable_ops() if graphs else nullcontext():
            self._runner = runner = load_runner(folder, WorkerSettings(**settings), group)
        if graphs:
            runner.speculator.trims = False
            run_dummy_steps(runner)
            runner.capture(TapeCapture())
        else:
            assert runner.model_forward.replay
        return runner.spec

    def break_replay(self, rank):
        """For as long as the process lives."""
        if rank == self._rank:
            NativeReplay.prepare = mock.Mock(side_effect=MemoryError("planted"))
            step_down.PATIENCE = timedelta(seconds=1)

    def run(self, plan):
        runner, group = self._runner, self._group
        part, dp = part_of(plan, group.dp_rank, group.dp_size), DPMetadata.of(plan, group.dp_size)
        return runner.collect(runner.forward(part, None, dp)).result()


@cache
def _group(rank, tensor, experts):
    layout = ParallelSettings(
        tensor_parallel_size=tensor,
        data_parallel_attention_size=RANKS // tensor,
        enable_expert_parallel=experts,
    )
    return form_group(rank, layout, CPU)


@contextmanager
def _small_limits():
    """So that small steps too take several rounds, and no graph."""
    with (
        mock.patch.object(all_to_all, "MAX_RECEIVED_TOKENS", 24 * RANKS),
        mock.patch("gpu_worker.forward.model_forward.launch_bound_tokens", return_value=16),
    ):
        yield


def _serve(number, pipe, listener, address):
    torch.set_num_threads(1)
    join_group(
        number, ParallelSettings(tensor_parallel_size=RANKS), CPU, address[0], address, listener
    )
    rank = _Rank(number)
    with _small_limits():
        while True:
            name, *arguments = pipe.recv()
            try:
                pipe.send(getattr(rank, name)(*arguments))
            except Exception:
                pipe.send(f"Rank {number}: {traceback.format_exc()}")

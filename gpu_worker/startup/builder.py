"""From a model's name to a runner that is ready for its first plan."""

import gc
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from gpu_worker.checkpoint.blame import blame_weights
from gpu_worker.checkpoint.checkpoint import Checkpoint, open_checkpoint
from gpu_worker.checkpoint.families.encoders import EncoderConfig
from gpu_worker.distributed.group import Group
from gpu_worker.engine import Engine
from gpu_worker.forward.cuda_graph import CudaGraphCapture
from gpu_worker.lora.store import HostStore
from gpu_worker.platform.device import (
    choose_device,
    is_cuda_fault,
    is_out_of_memory,
    limit_threads,
    make_current,
)
from gpu_worker.runner.model_runner import ModelRunner
from gpu_worker.selfcheck.faults import FaultNote, Level, WatchedEngine
from gpu_worker.selfcheck.kernels import describe
from gpu_worker.selfcheck.step_down import StepDown
from gpu_worker.selfcheck.steps import Probe, difference, probe
from gpu_worker.startup import kv_sizing
from gpu_worker.startup.encoder import load_encoder
from gpu_worker.startup.identity import log_task
from gpu_worker.startup.kv_connector import connect
from gpu_worker.startup.parts import RunnerParts
from gpu_worker.startup.warmup import run_dummy_steps
from octavo_core.errors import StartupError
from octavo_core.settings.peers import PeerSettings
from octavo_core.settings.worker import WorkerSettings

logger = logging.getLogger(__name__)


def load_engine(
    model: str, settings: WorkerSettings, group: Group, peers: PeerSettings | None = None
) -> Engine:
    """A replica of one rank. An encoder has an engine of its own."""
    device = choose_device(settings)
    checkpoint = open_checkpoint(model, settings)
    engine: Engine
    if isinstance(checkpoint.config, EncoderConfig):
        with _starting(model, settings, group) as (device, step_down):
            engine = load_encoder(model, checkpoint, settings, device, step_down)
        log_task(checkpoint, engine.spec.model)
    else:
        engine = load_runner(model, settings, group, peers, checkpoint)
    if device.type != "cuda":
        return engine
    return WatchedEngine(engine, partial(FaultNote(model, device).watching, settings))


@contextmanager
def _starting(
    model: str, settings: WorkerSettings, group: Group
) -> Iterator[tuple[torch.device, StepDown]]:
    device = choose_device(settings)
    make_current(device)
    if device.type == "cpu" and group.size == 1:  # a rank among several has its share already
        limit_threads(local_ranks=1)
    note, kind = FaultNote(model, device), "cuda" if device.type == "cuda" else "cpu"
    # A caller's autocast would round the references, and right kernels would fail against them.
    with note.watching(settings), torch.autocast(kind, enabled=False):
        yield device, StepDown(settings, group, device, note)


def load_runner(
    model: str,
    settings: WorkerSettings,
    group: Group,
    peers: PeerSettings | None = None,
    checkpoint: Checkpoint | None = None,
) -> ModelRunner:
    """Every rank of a replica calls this at once. They agree on the kernels and the pool's size.

    It has a KV connector if it has `peers` or a tier. `checkpoint` spares opening the model again.
    """
    with _starting(model, settings, group) as (device, step_down):
        checkpoint = checkpoint or open_checkpoint(model, settings)
        free_at_start = _free_memory(device) if device.type == "cuda" else 0
        load = partial(RunnerParts, model, settings, group, device, step_down, checkpoint)
        runner = _checked_runner(parts := load(), step_down, free_at_start)
        if runner is None:
            del parts
            gc.collect()  # the first copy of the weights must go before the second comes
            if reason := step_down.agree(blame_weights(checkpoint.weight_files)):
                raise StartupError(reason)  # no other kernels would help
            step_down.lower_to(Level.PYTORCH, "The model's logits are not finite")
            runner = _checked_runner(parts := load(), step_down, free_at_start)
    if runner is None:
        raise StartupError(
            "The model's logits are not finite even with PyTorch's kernels, though its stored "
            "weights are. In float16 try --dtype bfloat16; otherwise check its config.json."
        )
    if runner.lora:
        runner.adapters = HostStore(runner.lora, settings)
    try:
        if not (checkpoint.pooling and checkpoint.pooling.spec.reads_all_tokens):
            connect(runner, parts, peers)
    except BaseException:
        runner.close()
        raise
    log_task(checkpoint, runner.spec.model)
    return runner


def _free_memory(device: torch.device) -> int:
    """Weights that reused what an earlier model left in PyTorch's cache would seem to take none."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _checked_runner(
    parts: RunnerParts, step_down: StepDown, free_at_start: int
) -> ModelRunner | None:
    """It replays steps if they match eager ones. None if the logits are not finite."""
    runner = _assemble(parts, free_at_start)
    eager = probe(runner) if step_down.checks else None
    if eager and step_down.agree(None if eager.finite else "not finite"):
        runner.close()
        return None
    if step_down.replays and (problem := _start_replay(runner, parts, step_down, eager)):
        runner.close()
        gc.collect()  # a failed capture may have left tensors in cycles
        step_down.lower_to(Level.NO_REPLAY, f"Replayed steps failed their check ({problem})")
        return _assemble(parts, free_at_start)
    return runner


def _assemble(parts: RunnerParts, free_at_start: int) -> ModelRunner:
    """A runner with as large a pool as fits, whose kernels have all been compiled."""
    settings, on_gpu = parts.settings, parts.device.type == "cuda"
    wanted_seqs = parts.max_num_seqs
    override = kv_sizing.override_blocks(settings, parts.demand)
    blocks = parts.group.min(_size_cache(parts, free_at_start, override))
    context = kv_sizing.fit_context(settings, parts.context, blocks, parts.demand, on_gpu)
    try:
        runner = parts.assemble(blocks, context)
        if on_gpu:
            run_dummy_steps(runner)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        flag = "num-gpu-blocks-override" if override else "gpu-memory-utilization"
        raise StartupError(
            f"A KV pool of {blocks} blocks does not fit in the memory of {parts.device}, so lower "
            f"--{flag}."
        ) from error
    kv_sizing.log_pool(blocks, parts.demand, context, parts.context, parts.checkpoint.config)
    kv_sizing.log_block_size(settings, parts.demand)
    kv_sizing.log_slots(parts.max_num_seqs, wanted_seqs, parts.demand)
    return runner


def _size_cache(parts: RunnerParts, free_at_start: int, override: int) -> int:
    """This rank's blocks, once `max_num_seqs` is down to the slots that every rank can hold."""
    settings, demand, on_gpu = parts.settings, parts.demand, parts.device.type == "cuda"
    vision = parts.vision

    def leave_for_slots(room: int) -> int:
        context = None if override else settings.max_model_len
        seqs = kv_sizing.fit_seqs(parts.max_num_seqs, room, demand, context)
        parts.max_num_seqs = parts.group.min(seqs)
        return room - demand.state_bytes(parts.max_num_seqs)

    if not on_gpu:
        room = leave_for_slots(kv_sizing.cpu_room(parts.group.local_size) - demand.exchange_bytes)
        return override or kv_sizing.cpu_blocks(parts.max_num_seqs, parts.context, demand, room)

    def profile_run() -> None:
        trial = parts.assemble(1, parts.context)
        run_dummy_steps(trial)
        if vision:
            vision.profile_run(demand.step_tokens, parts.context)
        trial.close()

    # Measuring a step takes slots, so they are counted twice: before that, and from what it leaves.
    utilization = settings.gpu_memory_utilization
    leave_for_slots(kv_sizing.gpu_unused(parts.device, utilization, free_at_start))
    if override:
        return override
    state_bytes = demand.state_bytes(parts.max_num_seqs)
    room = kv_sizing.gpu_room(
        parts.device, profile_run, utilization, parts.graph_share, free_at_start, state_bytes
    )
    room -= vision.cache_bytes(demand.step_tokens, parts.context) if vision else 0
    blocks = leave_for_slots(room - parts.graph_logits_bytes) // demand.block_bytes
    return blocks - kv_sizing.staging_blocks(settings, demand, blocks)


def _start_replay(
    runner: ModelRunner, parts: RunnerParts, step_down: StepDown, eager: Probe | None
) -> str | None:
    """Record the steps that will be replayed. Says what is wrong with them, if they are checked."""

    def record() -> None:
        if launcher := parts.ops.launcher:
            runner.record(launcher)
        elif parts.device.type == "cuda":
            _capture_graphs(runner)

    if eager is None:
        record()
        return None
    # A probe has collectives, so no rank may start one until all have their recordings.
    return step_down.agree(_problem_of(record)) or step_down.agree(
        _problem_of(lambda: difference(probe(runner), eager))
    )


def _problem_of(attempt: Callable[[], str | None]) -> str | None:
    try:
        return attempt()
    except Exception as error:  # a capture can fail in any way, for lack of memory too
        if is_cuda_fault(error):
            raise
        return describe(error)


def _capture_graphs(runner: ModelRunner) -> None:
    started = time.monotonic()
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    runner.capture(CudaGraphCapture())
    taken = (free - torch.cuda.mem_get_info()[0]) / kv_sizing.GIB
    logger.info(
        "Captured the CUDA graphs in %.1f s. They take %.2f GiB.", time.monotonic() - started, taken
    )

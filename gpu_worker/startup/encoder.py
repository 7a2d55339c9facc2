"""From an encoder's checkpoint to a runner that is ready for its first plan."""

import logging
import socket
from collections.abc import Sequence
from dataclasses import replace

import torch

from gpu_worker.checkpoint.blame import blame_weights
from gpu_worker.checkpoint.checkpoint import Checkpoint
from gpu_worker.checkpoint.families.encoders import EncoderConfig, encoder_name
from gpu_worker.distributed.group import Group
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.select import find_backends
from gpu_worker.models.encoder import Encoder, EncoderBuilder, load_classifier
from gpu_worker.models.loader import explaining_lack_of_memory, open_weights
from gpu_worker.platform.device import choose_dtype, is_out_of_memory
from gpu_worker.platform.heap import return_freed_memory
from gpu_worker.pooling.encoder_runner import EncoderRunner
from gpu_worker.pooling.pooler import Pooler
from gpu_worker.quantization.choose import choose_format, method_of
from gpu_worker.runner.dummy_plan import dummy_plan
from gpu_worker.selfcheck.faults import Level
from gpu_worker.selfcheck.quantized_cases import GPU_TOKENS
from gpu_worker.selfcheck.shapes import shapes_of, with_format
from gpu_worker.selfcheck.step_down import StepDown
from gpu_worker.startup.identity import describe_model, tokenizer_bundle
from gpu_worker.startup.kv_sizing import wanted_context
from gpu_worker.startup.parts import DEFAULT_BUDGETS
from octavo_core.errors import StartupError
from octavo_core.protocol.plan import StepResult
from octavo_core.protocol.replica import ModelSpec, ReplicaSpec
from octavo_core.protocol.request import Sampling
from octavo_core.settings.flags import flag_name
from octavo_core.settings.worker import WorkerSettings

logger = logging.getLogger(__name__)


def load_encoder(
    name: str,
    checkpoint: Checkpoint,
    settings: WorkerSettings,
    device: torch.device,
    step_down: StepDown,
) -> EncoderRunner:
    config, pooling = checkpoint.config, checkpoint.pooling
    assert isinstance(config, EncoderConfig) and pooling
    _refuse_kv_flags(name, settings)
    dtype = choose_dtype(settings, device, config.auto_dtype)
    format = choose_format(checkpoint, settings.quantization)
    bundle = tokenizer_bundle(checkpoint, settings)
    described = describe_model(
        name=settings.served_model_name or name,
        checkpoint=checkpoint,
        bundle=bundle,
        tokenizer=None,  # which it would ask only for the tokens that end an output
        dtype=dtype,
        format=format,
        settings=settings,
        max_model_len=wanted_context(settings, config.max_context),
    )
    budget = _budget(settings, described.max_model_len, device)
    shapes = with_format(shapes_of(config, Group.single(), dtype, settings.block_size), format)
    ops = step_down.choose_ops(find_backends(device, settings.cpu_isa), [shapes])
    with explaining_lack_of_memory(device):
        weights = open_weights(checkpoint.weight_files, device, dtype, encoder_name)
        build = EncoderBuilder(config=config, weights=weights, method=method_of(format), ops=ops)
        head = load_classifier(build) if pooling.classifier else None
        parts = Encoder(build), Pooler(pooling, device, head)
    return_freed_memory()
    runner = EncoderRunner(_spec(described, settings, budget), bundle, *parts)
    _warm_up(runner, checkpoint, device)
    if step_down.replays and ops.launcher:
        _start_replay(runner, ops.launcher, step_down)
    runner.spec = replace(runner.spec, step_downs=dict(step_down.taken))
    logger.info("A text may have %d tokens, and a step %d.", described.max_model_len, budget)
    return runner


def _refuse_kv_flags(name: str, settings: WorkerSettings) -> None:
    for flag in ("kv_cache_dtype", "num_gpu_blocks_override"):
        if getattr(settings, flag) not in (None, "auto"):
            raise StartupError(
                f"{name} is an encoder, which keeps no KV, so leave out {flag_name(flag)}."
            )


def _budget(settings: WorkerSettings, context: int, device: torch.device) -> int:
    budget = settings.max_num_batched_tokens or max(context, DEFAULT_BUDGETS[device.type])
    if budget < context:
        raise StartupError(
            f"An encoder reads a text in one step, so --max-num-batched-tokens {budget} must be at "
            f"least --max-model-len, which is {context}."
        )
    return budget


def _spec(model: ModelSpec, settings: WorkerSettings, budget: int) -> ReplicaSpec:
    return ReplicaSpec(
        id=socket.gethostname(),
        model=model,
        num_blocks=0,
        kv_groups=(),
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=budget,
    )


def _warm_up(runner: EncoderRunner, checkpoint: Checkpoint, device: torch.device) -> None:
    """A GPU compiles its kernels for each size of product, and takes a full step's memory."""
    spec, longest = runner.spec, runner.spec.model.max_model_len
    whole, rest = divmod(spec.max_num_batched_tokens, longest)
    fullest = [*[longest] * whole, *[rest] * bool(rest)][: spec.max_num_seqs]
    sizes = [[min(tokens, longest)] for tokens in GPU_TOKENS]
    for lengths in [*sizes, fullest] if device.type == "cuda" else [_probe_lengths(spec)]:
        if _run(runner, lengths).errors:
            raise StartupError(
                blame_weights(checkpoint.weight_files)
                or "The model's output is not finite, though its stored weights are. In float16 "
                "try --dtype bfloat16; otherwise check its config.json."
            )


def _start_replay(runner: EncoderRunner, launcher: Launcher, step_down: StepDown) -> None:
    """The kernels are the same ones, so a replay must give the same bits."""

    def probe() -> list[list[float]]:
        pooled = _run(runner, _probe_lengths(runner.spec)).pooled
        return [vector.tolist() for vector in pooled.values()]

    eager = probe() if step_down.checks else None
    runner.replay_with(launcher)
    if eager and probe() != eager:
        step_down.lower_to(Level.NO_REPLAY, "Replayed steps differ from eager ones")
        runner.replay_with(None)


def _probe_lengths(spec: ReplicaSpec) -> list[int]:
    return [min(11, spec.model.max_model_len - 1), 1][: spec.max_num_seqs]


def _run(runner: EncoderRunner, lengths: Sequence[int]) -> StepResult:
    plan = dummy_plan(runner.spec, Sampling(max_tokens=1), [0] * len(lengths), lengths)
    try:
        return runner.launch(plan).result()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise StartupError(
            f"A step of {sum(lengths)} tokens does not fit in the device's memory, so lower "
            f"--max-num-batched-tokens."
        ) from error

"""From a model's name to a runner that is ready for its first plan."""

import logging
import socket
import time
from dataclasses import dataclass
from functools import partial

import torch

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.checkpoint.checkpoint import open_checkpoint
from gpu_worker.distributed.group import Group
from gpu_worker.forward.cuda_graph import MAX_DECODE_TOKENS, CudaGraphCapture, launch_bound_tokens
from gpu_worker.forward.model_forward import ModelForward
from gpu_worker.kernels.select import select_ops
from gpu_worker.models.loader import load_model
from gpu_worker.models.model import Model
from gpu_worker.platform.device import choose_device, choose_dtype, limit_threads, make_current
from gpu_worker.runner.model_runner import ModelRunner
from gpu_worker.sampling.grammar_bitmask import GrammarCompiler
from gpu_worker.sampling.sampler import Sampler
from gpu_worker.speculation.draft_model import ModelDrafter, VocabPadded
from gpu_worker.speculation.drafter import Drafter
from gpu_worker.speculation.ngram import NgramDrafter
from gpu_worker.speculation.pairing import open_draft
from gpu_worker.speculation.speculator import Speculator
from gpu_worker.startup import kv_sizing
from gpu_worker.startup.identity import describe_model, log_sampling_defaults
from gpu_worker.startup.warmup import run_dummy_steps
from octavo_core.errors import StartupError
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.settings.worker import WorkerSettings
from octavo_core.text.tokenizer import Tokenizer, bundle_tokenizer

log = logging.getLogger(__name__)

DEFAULT_BUDGETS = {"cuda": 8192, "cpu": 512}


def load_runner(model: str, settings: WorkerSettings, group: Group) -> ModelRunner:
    """Every rank of a replica calls this at once, and they agree on the size of the pool."""
    device = choose_device(settings)
    on_gpu = device.type == "cuda"
    make_current(device)
    if not on_gpu and group.size == 1:  # a rank among several has taken its share already
        limit_threads(local_ranks=1)

    parts = _Parts(model, settings, group, device)
    blocks = group.min(settings.num_gpu_blocks_override or _measure_blocks(parts))
    context = kv_sizing.fit_context(settings, parts.context, blocks, on_gpu)
    try:
        runner = parts.assemble(blocks, context)
        if on_gpu:
            _warm_up(runner, settings)
    except RuntimeError as error:
        # The CPU's allocator has no exception of its own.
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        flag = "num-gpu-blocks-override" if settings.num_gpu_blocks_override else None
        raise StartupError(
            f"A KV pool of {blocks} blocks does not fit in the memory of {device}, so lower "
            f"--{flag or 'gpu-memory-utilization'}."
        ) from error

    native = parts.checkpoint.config.max_context
    kv_sizing.log_pool(blocks, settings.block_size, parts.block_bytes, context, native)
    log_sampling_defaults(runner.spec.model)
    return runner


def _measure_blocks(parts: "_Parts") -> int:
    settings = parts.settings
    if parts.device.type == "cpu":
        return kv_sizing.cpu_blocks(
            settings, parts.context, parts.block_bytes, parts.group.local_size
        )

    def profile_run() -> None:
        trial = parts.assemble(1, parts.context)
        run_dummy_steps(trial)
        trial.close()

    utilization = settings.gpu_memory_utilization
    room = kv_sizing.gpu_room(parts.device, profile_run, utilization, parts.graph_share)
    return room // parts.block_bytes


def _graph_share(models: list[Model], budget: int) -> float:
    """The largest graph as a share of the largest step. All graphs use the same scratch memory."""
    limits = [launch_bound_tokens(model.hidden_size) for model in models if model.capturable]
    return min(max(MAX_DECODE_TOKENS, *limits) / budget, 1.0) if limits else 0.0


def _warm_up(runner: ModelRunner, settings: WorkerSettings) -> None:
    started = time.monotonic()
    run_dummy_steps(runner)
    if not settings.enforce_eager:
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
        runner.capture(CudaGraphCapture())
        taken = free - torch.cuda.mem_get_info()[0]
        log.info("The CUDA graphs take %.2f GiB.", taken / kv_sizing.GIB)
    log.info("Warmed up in %.1f s.", time.monotonic() - started)


@dataclass(frozen=True, slots=True)
class _DraftModel:
    model: Model
    context: int


class _Parts:
    """All that can be loaded before the size of the KV pool is known."""

    def __init__(
        self, name: str, settings: WorkerSettings, group: Group, device: torch.device
    ) -> None:
        self.settings = settings
        self.group = group
        self.device = device
        self.checkpoint = open_checkpoint(name, settings)
        config = self.checkpoint.config
        self.context = kv_sizing.wanted_context(settings, config.max_context)
        self._name = settings.served_model_name or name
        self._bundle = bundle_tokenizer(self.checkpoint.folder, settings.chat_template)
        self._tokenizer = Tokenizer(self._bundle) if self._bundle else None
        self._dtype = choose_dtype(settings, device, config.dtype)
        self._ops = select_ops(device)

        # The draft model goes first, so that a mismatch is refused before the long wait.
        self._drafts = group.rank == 0 and settings.max_drafts > 0
        self._draft = self._load_draft() if self._drafts else None
        self._model = load_model(
            self.checkpoint, self._ops, device, self._dtype, group, self.context
        )
        models = [self._model, self._draft.model] if self._draft else [self._model]
        self.block_bytes = kv_sizing.block_bytes(models, settings.block_size, self._dtype)
        self._budget = settings.max_num_batched_tokens or DEFAULT_BUDGETS[device.type]
        self.graph_share = 0.0 if settings.enforce_eager else _graph_share(models, self._budget)

    def _load_draft(self) -> _DraftModel | None:
        if not self.settings.spec_model:
            return None
        draft = open_draft(self.settings.spec_model, self.settings, self._tokenizer)
        context = min(self.context, draft.config.max_context)
        model = load_model(draft, self._ops, self.device, self._dtype, Group.single(), context)
        sizes = (draft.config.vocab_size, self.checkpoint.config.vocab_size)
        return _DraftModel(model if sizes[0] == sizes[1] else VocabPadded(model, *sizes), context)

    def assemble(self, blocks: int, context: int) -> ModelRunner:
        spec = self._spec(blocks, context)
        card = spec.model
        request_table = RequestTable(spec.max_num_seqs, context, card.block_size, self.device)
        sampler = Sampler(request_table, self._ops, card.vocab_size)
        model_forward = partial(
            ModelForward,
            request_table=request_table,
            ops=self._ops,
            num_blocks=blocks,
            dtype=self._dtype,
        )
        drafter: Drafter | None = None
        if draft := self._draft:
            drafter = ModelDrafter(
                model_forward(draft.model), request_table, sampler, spec, draft.context
            )
        elif self._drafts:
            drafter = NgramDrafter(request_table)
        masking = self._tokenizer if self._model.last_stage else None
        return ModelRunner(
            spec=spec,
            tokenizer_bundle=self._bundle,
            request_table=request_table,
            model_forward=model_forward(self._model),
            sampler=sampler,
            speculator=Speculator(request_table, drafter, self.group),
            grammars=GrammarCompiler(masking, card.vocab_size, card.eos_ids),
        )

    def _spec(self, blocks: int, context: int) -> ReplicaSpec:
        settings = self.settings
        card = describe_model(
            name=self._name,
            checkpoint=self.checkpoint,
            bundle=self._bundle,
            tokenizer=self._tokenizer,
            dtype=self._dtype,
            block_size=settings.block_size,
            max_model_len=context,
        )
        return ReplicaSpec(
            id=socket.gethostname(),
            model=card,
            num_blocks=blocks,
            max_num_seqs=settings.max_num_seqs,
            max_num_batched_tokens=self._budget,
            pp_size=self.group.pp_size,
            spec_tokens=settings.max_drafts,
        )

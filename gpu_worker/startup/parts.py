"""The parts of a model runner that can be loaded before the size of the KV pool is known."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.checkpoint.checkpoint import Checkpoint, open_checkpoint
from gpu_worker.checkpoint.config import DecoderConfig
from gpu_worker.distributed.all_to_all import round_tokens, routed_bytes
from gpu_worker.distributed.group import Group
from gpu_worker.distributed.sharding import check_layout
from gpu_worker.engine import ImageStore
from gpu_worker.forward.cuda_graph import MAX_DECODE_TOKENS, launch_bound_tokens
from gpu_worker.forward.model_forward import ModelForward
from gpu_worker.forward.step import Step
from gpu_worker.kernels.ops import Ops
from gpu_worker.kernels.select import find_backends
from gpu_worker.kv_cache.float8 import kv_dtype_of, log_storage
from gpu_worker.kv_cache.grouping import block_span
from gpu_worker.kv_cache.layout import BlockLayout, ReplicaLayout, agree_on_layout
from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.kv_cache.tables import SplitTables
from gpu_worker.lora.slots import LoRASlots
from gpu_worker.models.decoder import Decoder
from gpu_worker.models.draft_head import DraftHead
from gpu_worker.models.head_loader import load_head
from gpu_worker.models.loader import load_model
from gpu_worker.models.model import Model
from gpu_worker.platform.device import choose_dtype
from gpu_worker.pooling.pooler import Pooler
from gpu_worker.quantization.choose import choose_format
from gpu_worker.runner.image_inputs import ImageInputs
from gpu_worker.runner.model_runner import ModelRunner
from gpu_worker.runner.pooling_runner import PoolingRunner
from gpu_worker.sampling.grammar_bitmask import GrammarMasks, builds_masks
from gpu_worker.sampling.matchers import GrammarCompiler
from gpu_worker.selfcheck.head_shapes import with_head
from gpu_worker.selfcheck.shapes import KernelShapes, shapes_of, with_format, without_images
from gpu_worker.selfcheck.step_down import StepDown
from gpu_worker.speculation.draft_model import ModelDrafter, VocabPadded
from gpu_worker.speculation.drafter import Drafter
from gpu_worker.speculation.head import HeadDrafter, RemoteHead
from gpu_worker.speculation.ngram import NgramDrafter
from gpu_worker.speculation.pairing import open_draft, open_head
from gpu_worker.speculation.speculator import Speculator
from gpu_worker.startup import kv_sizing
from gpu_worker.startup.adapters import allocate_slots, lora_rank
from gpu_worker.startup.identity import describe_model, tokenizer_bundle
from gpu_worker.startup.pooling import with_score_token_ids
from gpu_worker.startup.vision import load_vision, may_take_images, step_budget
from octavo_core.protocol.kv_transfer import Role
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.settings.worker import WorkerSettings
from octavo_core.text.tokenizer import Tokenizer

DEFAULT_BUDGETS = {"cuda": 8192, "cpu": 512}


@dataclass(frozen=True, slots=True)
class _Loaded:
    model: Model
    layout: BlockLayout
    context: int


class RunnerParts:
    def __init__(
        self,
        name: str,
        settings: WorkerSettings,
        group: Group,
        device: torch.device,
        step_down: StepDown,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.settings = settings
        self.group = group
        self.device = device
        self.checkpoint = checkpoint or open_checkpoint(name, settings)
        config = self.checkpoint.config
        self._format = choose_format(self.checkpoint, settings.quantization)
        self._lora_rank = lora_rank(settings, self.checkpoint)
        self._lora: LoRASlots | None = None
        self.context = kv_sizing.wanted_context(settings, config.max_context)
        self._name = settings.served_model_name or name
        self._bundle = tokenizer_bundle(self.checkpoint, settings)
        self._tokenizer = Tokenizer(self._bundle) if self._bundle else None
        self.checkpoint = with_score_token_ids(self.checkpoint, self._tokenizer)
        self._pooling = self.checkpoint.pooling
        self._dtype = choose_dtype(settings, device, config.auto_dtype)
        self._kv_dtype = kv_dtype_of(settings)
        self._step_down = step_down
        self.span = block_span(config)
        self.max_num_seqs = settings.max_num_seqs  # lowered if their recurrent state does not fit
        self._count_memory(self._load(name))

    def _load(self, name: str) -> ReplicaLayout:
        settings, group, device = self.settings, self.group, self.device
        config = self.checkpoint.config
        # Whatever drafts goes first, so that a mismatch is refused before the long wait.
        self.head_checkpoint = head = open_head(name, self.checkpoint, settings, group)
        self._head: DraftHead | None = None  # on the last stage
        draft = None
        if group.leads and settings.max_drafts and settings.spec_model and not head:
            draft = open_draft(settings.spec_model, settings, self._tokenizer)
        check_layout(config, group.tp_size, group.pp_size, group.expert_parallel, group.dp_size)
        if head:
            check_layout(head.config.decoder, group.tp_size, 1, expert_parallel=False)
        self.shapes = self._shapes(draft)
        self.ops = self._step_down.choose_ops(find_backends(device, settings.cpu_isa), self.shapes)
        self.backends = self._step_down.backends
        self._side = load_vision(
            self.checkpoint, settings, self._tokenizer, group, device, self._dtype
        )
        self.vision = self._side.vision
        wanted = settings.max_num_batched_tokens or DEFAULT_BUDGETS[device.type]
        self._budget = step_budget(wanted, self.vision)
        self._draft = self._load_draft(draft) if draft else None
        self._target, layout = self._load_target()
        return layout

    def _count_memory(self, layout: ReplicaLayout) -> None:
        settings, group = self.settings, self.group
        loaded = [self._target, self._draft] if self._draft else [self._target]
        self.demand = kv_sizing.KVDemand(
            layout.groups,
            settings.block_size * self.span,
            sum(each.layout.block_bytes for each in loaded),
            self._budget,
            sum(each.layout.slot_bytes for each in loaded),
            layout.snapshot_blocks,
            routed_bytes(group.dp_size, self._budget, self._target.model.hidden_size),
            pools=self._pooling is not None,
        )
        models = [each.model for each in loaded]
        # An exchange of tokens takes no more memory in a large step than in one of its rounds.
        fullest = round_tokens(group.dp_size) if group.dp_size > 1 else self._budget
        fullest = min(fullest, self._budget)
        self.graph_share = _graph_share(models, fullest) if self._step_down.replays else 0.0
        # A small graph can sample as many rows as a large step, and needs four times their logits.
        samples = min(settings.max_num_seqs * (1 + settings.max_drafts), MAX_DECODE_TOKENS)
        samples = samples if self.graph_share and not self._pooling else 0
        self.graph_logits_bytes = 4 * samples * self.checkpoint.config.vocab_size * 4

    def _shapes(self, draft: Checkpoint | None) -> list[KernelShapes]:
        sizes = self._dtype, self.settings.block_size, self.settings.max_drafts, self._kv_dtype
        target = shapes_of(self.checkpoint.config, self.group, *sizes)
        target = replace(with_format(target, self._format), lora_rank=self._lora_rank)
        if not may_take_images(self.checkpoint, self.settings):
            target = without_images(target)
        if head := self.head_checkpoint:
            return with_head(target, head.config)
        if not draft:
            return [target]
        drafting = without_images(shapes_of(draft.config, Group.single(), *sizes))
        return [target, with_format(drafting, choose_format(draft))]

    def _load_target(self) -> tuple[_Loaded, ReplicaLayout]:
        settings, context = self.settings, self.context
        place = self.device, self._dtype, self.group, context
        if rank := self._lora_rank:
            self._lora = LoRASlots(self.ops, self.device, self._dtype, settings.max_loras, rank)
        model = load_model(
            self.checkpoint,
            self.ops,
            *place,
            settings.quantization,
            settings.max_drafts,
            self._kv_dtype,
            lora=self._lora,
        )
        if self._lora:
            allocate_slots(self._lora, settings, self.checkpoint, self.group, self._budget)
        # A draft model finds its KV by the same block tables, and may read all of the context.
        keep_all = bool(settings.spec_model and settings.max_drafts and not self.head_checkpoint)
        specs = list(model.cache_specs)
        if (head := self.head_checkpoint) and model.last_stage:
            self._head = load_head(
                head, self.checkpoint, model, self._drafting_ops(), *place, self._kv_dtype
            )
            specs += self._head.cache_specs  # as if they were the model's next layers
        log_storage(specs)
        indices = range(model.layer_indices.start, model.layer_indices.start + len(specs))
        layout = agree_on_layout(
            specs, indices, self.group, settings.block_size, context, keep_all, self.span
        )
        return _Loaded(model, layout.own, context), layout

    def _drafting_ops(self) -> Ops:
        """Rounded weights are fewer bytes to read, and every draft is verified."""
        rounds = self.settings.spec_quantization == "auto"
        return self.ops.rounding_weights() if rounds else self.ops

    def _load_draft(self, draft: Checkpoint) -> _Loaded:
        context, ops = min(self.context, draft.config.max_context), self._drafting_ops()
        place = self.device, self._dtype, Group.single(), context
        model = load_model(
            draft, ops, *place, max_drafts=self.settings.max_drafts, kv_dtype=self._kv_dtype
        )
        specs = model.cache_specs
        layout = BlockLayout(specs, [0] * len(specs), self.settings.block_size, 0, [self.span])
        sizes = (draft.config.vocab_size, self.checkpoint.config.vocab_size)
        padded = model if sizes[0] == sizes[1] else VocabPadded(model, *sizes)
        return _Loaded(padded, layout, context)

    def assemble(self, blocks: int, context: int) -> ModelRunner:
        """A runner with a pool of its own, over the weights that are loaded."""
        spec = self._spec(blocks, context)
        model = spec.model
        split = SplitTables(self._target.layout.pieces) if self.span > 1 else None
        table = RequestTable(spec, self.ops, self.device, split)

        pool = KVPool(self._target.layout, blocks, self.ops, self.device, slots=table.spare + 1)
        drafter = self._drafter(spec, table, pool)
        role = {"aux_layers": drafter.aux_layers, "ngrams": drafter.in_step} if drafter else {}
        masking = self._tokenizer if builds_masks(self.group) and not self._pooling else None
        grammars = GrammarCompiler(masking, model.vocab_size, model.eos_ids)
        images, image_inputs = self._image_parts(spec, table)
        runner = self._runner_class()(
            spec=spec,
            tokenizer_bundle=self._bundle,
            request_table=table,
            model_forward=self._forward_of(
                self._target.model, table, pool, lora=self._lora, **role
            ),
            speculator=Speculator(table, drafter, self.group),
            masks=GrammarMasks(table, grammars, spec.spec_tokens, self.group),
            image_inputs=image_inputs,
        )
        runner.images = images
        return runner

    def _image_parts(
        self, spec: ReplicaSpec, table: RequestTable
    ) -> tuple[ImageStore | None, ImageInputs | None]:
        vision, config = self.vision, self.checkpoint.config
        if not (vision and spec.encoder and isinstance(config, DecoderConfig)):
            return None, None
        store = vision.store(spec.encoder, spec.model.max_model_len)
        cache = vision.encoder_cache(store)
        return store, ImageInputs(table, config, vision.deepstack, self._dtype, cache)

    def _runner_class(self) -> Callable[..., ModelRunner]:
        if not self._pooling:
            return ModelRunner
        head = cast(Decoder, self._target.model).score_head
        return partial(PoolingRunner, Pooler(self._pooling, self.device, head))

    def _drafter(self, spec: ReplicaSpec, table: RequestTable, pool: KVPool) -> Drafter | None:
        if head := self.head_checkpoint:
            if not self._head:
                return RemoteHead(head.config.aux_layers)
            parts = table, pool, self.ops, self._dtype, self._budget
            return HeadDrafter(self._head, head.config.aux_layers, *parts)
        if draft := self._draft:
            own = KVPool(draft.layout, spec.num_blocks, self.ops, self.device, table.spare + 1)
            model_forward = self._forward_of(draft.model, table, own, drafting=True)
            return ModelDrafter(model_forward, table, spec, draft.context)
        return NgramDrafter(table) if spec.spec_tokens and not self.settings.spec_model else None

    def _forward_of(
        self, model: Model, table: RequestTable, pool: KVPool, **role: Any
    ) -> ModelForward:
        caches = pool.caches[: len(model.cache_specs)]  # the rest are a head's
        step = Step(model=model, caches=caches, table=table, ops=self.ops, **role)
        return ModelForward(step, pool, self._dtype)

    def _spec(self, blocks: int, context: int) -> ReplicaSpec:
        settings = self.settings
        model = describe_model(
            name=self._name,
            checkpoint=self.checkpoint,
            bundle=self._bundle,
            tokenizer=self._tokenizer,
            dtype=self._dtype,
            format=self._format,
            settings=replace(settings, block_size=self.demand.block_size),
            max_model_len=context,
            side=self._side,
        )
        return ReplicaSpec(
            id=socket.gethostname(),
            model=model,
            num_blocks=blocks,
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self._budget,
            pp_size=self.group.pp_size,
            spec_tokens=settings.max_drafts,
            draft_head=self.head_checkpoint is not None,
            kv_groups=self.demand.groups,
            snapshot_blocks=self.demand.snapshot_blocks,
            max_loras=self._lora.count if self._lora else 0,
            step_downs=dict(self._step_down.taken),
            role=Role(settings.role),
            encoder=self.vision.limits(self._budget, context) if self.vision else None,
        )


def _graph_share(models: list[Model], budget: int) -> float:
    """The largest graph as a share of the largest step. All graphs use the same scratch memory."""
    limits = [launch_bound_tokens(model.hidden_size) for model in models if model.capturable]
    return min(max(MAX_DECODE_TOKENS, *limits) / budget, 1.0) if limits else 0.0

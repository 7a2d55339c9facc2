"""Runs transformers' own model code, with Octavo's paged attention plugged into it.

transformers sees the flat batch as one long sequence with explicit positions and no cache. That
is right as long as attention is the only thing that mixes tokens. No config says whether it is,
so each model is tried at start-up: a short text is computed both ways, and the logits must agree.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.utils.logging import set_tqdm_hook

from gpu_worker.checkpoint import hub
from gpu_worker.checkpoint.blame import blame_weights
from gpu_worker.checkpoint.checkpoint import Checkpoint
from gpu_worker.checkpoint.tensor_names import text_name
from gpu_worker.checkpoint.transformers_config import (
    BUILDING,
    auto_class,
    first_line,
    parse,
    unsupported,
)
from gpu_worker.checkpoint.weights import Weights, is_harmless, refuse_quantized, unexpected_tensor
from gpu_worker.distributed.all_to_all import AllToAllExperts
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import AttentionSpec, KVCache, Ops
from gpu_worker.kv_cache.float8 import CacheStorage
from gpu_worker.kv_cache.layout import BlockLayout
from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.kv_cache.spec import CacheSpec, KVCacheSpec
from gpu_worker.models.model import ForwardOutput
from octavo_core.errors import StartupError
from octavo_core.text.saved_files import in_plain_utf8

logger = logging.getLogger(__name__)

TRIAL_TOKENS = 12
TRIAL_BLOCK = 16
# What these arguments of transformers' attention interface ask for; ours does none of it.
EXTRAS = {"s_aux": "sinks", "position_bias": "a position bias", "alibi": "ALiBi"}
# Left to a config or to its own defaults, transformers may fetch kernels from the hub and run them.
LOCAL_CODE = {
    "trust_remote_code": False,
    "attn_implementation": "eager",
    "experts_implementation": "eager",
}


class TransformersBackend:
    """A `Model` for a decoder that has no description in `checkpoint/families`."""

    def __init__(self, model: Any, ops: Ops) -> None:
        self.first_stage = self.last_stage = True
        self.exchanges: Sequence[AllToAllExperts] = ()
        self.capturable = False  # model code is free to wait for the device
        # These are learnt in the trial.
        self.hidden_size = 0
        self.layer_indices = range(0)
        self.cache_specs: Sequence[CacheSpec] = []
        self._layers: list[tuple[Any, KVCacheSpec]] = []  # each with its attention module
        self._masked_window: int | None = None
        self._model, self._ops = model, ops
        self._name, self._config = model.config.model_type, model.config.get_text_config()
        self._body = model.get_decoder()

    def forward(
        self,
        batch: ForwardBatch,
        caches: Sequence[Any],
        hidden: Tensor | None = None,
        aux_layers: Sequence[int] = (),
    ) -> ForwardOutput:
        remaining = iter(caches)
        return self._run_body(batch, lambda *_: next(remaining), hidden, aux_layers)

    def logits(self, hidden: Tensor) -> Tensor:
        """Models scale or cap logits in their own ways, so run the model with its body skipped."""
        self._body.forward = lambda *_, **__: self._output_type(last_hidden_state=hidden[None])
        try:
            unused = torch.zeros((1, len(hidden)), dtype=torch.int64, device=hidden.device)
            logits: Tensor = self._model(input_ids=unused, use_cache=False).logits[0]
        finally:
            del self._body.forward
        return logits.float()

    @torch.inference_mode()
    def switch_to_paged_attention(self, weight_files: Sequence[Path]) -> None:
        """Switch, and refuse the model unless it then computes what it did before."""
        device, dtype = self._model.device, self._model.dtype
        length = min(TRIAL_TOKENS, getattr(self._config, "max_position_embeddings", TRIAL_TOKENS))
        tokens = (torch.arange(length, device=device) * 37 + 11) % self._config.vocab_size
        expected = self._model(input_ids=tokens[None], use_cache=False).logits[0].float()
        if not expected.isfinite().all():
            raise StartupError(
                blame_weights(weight_files)
                or "The model's logits are not finite in transformers' own code, though its stored "
                "weights are. In float16 try --dtype bfloat16; otherwise check its config.json."
            )
        self._masked_window = self._window_of_masks(tokens, expected)
        AttentionInterface.register("octavo", _attention)
        self._model.set_attn_implementation("octavo")
        caches: list[KVCache] = []

        def allocate(module: Any, spec: KVCacheSpec) -> KVCache:
            self._layers.append((module, spec))
            caches.extend(
                KVPool(BlockLayout([spec], [0], TRIAL_BLOCK), 1, self._ops, device).caches
            )
            return caches[-1]

        # The second chunk knows of the first only through the cache.
        first = self._run_body(_chunk(tokens, 0, length // 2), allocate).hidden
        second = self.forward(_chunk(tokens, length // 2, length), caches).hidden
        error = (self.logits(torch.cat([first, second])) - expected).norm()
        spread = (expected - expected.mean(-1, keepdim=True)).norm()
        if not caches or not error <= spread * (1e-3 if dtype == torch.float32 else 0.2):
            raise unsupported(self._name, f"paged attention changes its logits in {dtype}")
        self.hidden_size = first.shape[1]
        self.cache_specs = [spec for _, spec in self._layers]
        self.layer_indices = range(len(self._layers))

    def store_as(self, storage: CacheStorage, weights: Weights) -> None:
        """After the trial, which a rounded cache would fail."""
        names = {module: text_name(name) for name, module in self._model.named_modules()}
        self.cache_specs = [
            storage.of_heads(spec, weights, names[module], spec.kv_heads, range(spec.kv_heads))
            for module, spec in self._layers
        ]

    def _window_of_masks(self, tokens: Tensor, expected: Tensor) -> int | None:
        """The config's window, if the model's code heeds it. The trial is too short to tell."""
        if not (window := getattr(self._config, "sliding_window", None)):
            return None
        self._config.sliding_window = 1 if window > 1 else 2
        try:
            narrowed = self._model(input_ids=tokens[None], use_cache=False).logits[0].float()
        finally:
            self._config.sliding_window = window
        return None if torch.equal(narrowed, expected) else int(window)

    def _run_body(
        self,
        batch: ForwardBatch,
        next_cache: Callable[[Any, KVCacheSpec], KVCache],
        embeddings: Tensor | None = None,
        aux_layers: Sequence[int] = (),
    ) -> ForwardOutput:
        calls = count()

        def attend(module: Any, queries: Tensor, keys: Tensor, values: Tensor, **given: Any) -> Any:
            if feature := _unusual(module, keys, values, given):
                raise unsupported(self._name, f"its attention uses {feature}")
            window = self._window(getattr(module, "layer_idx", next(calls)), given)
            scale = given.get("scaling") or queries.shape[-1] ** -0.5
            cache = next_cache(
                module, KVCacheSpec(keys.shape[1], keys.shape[2], keys.dtype, window)
            )
            own = batch.for_group(cache.group)
            self._ops.store(keys, values, cache, own)
            spec = AttentionSpec(scale, window, given.get("softcap"))
            return self._ops.attention(queries, cache, own, spec)

        output = self._body(
            input_ids=batch.token_ids[None].long() if embeddings is None else None,
            inputs_embeds=None if embeddings is None else embeddings[None],
            position_ids=batch.positions[None].long(),
            use_cache=False,
            output_hidden_states=bool(aux_layers),
            paged_attention=attend,
        )
        self._output_type = type(output)
        aux = tuple(output.hidden_states[layer][0] for layer in aux_layers)
        return ForwardOutput(output.last_hidden_state[0], aux)

    def _window(self, layer: int | None, given: dict[str, Any]) -> int | None:
        """Some models state their window only in a mask, and no mask is built for our attention."""
        kinds = getattr(self._config, "layer_types", None)
        if kinds and layer is not None and kinds[layer] != "sliding_attention":
            return None
        return given.get("sliding_window") or self._masked_window


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    paged_attention: Callable[..., Tensor],
    **given: Any,
) -> tuple[Tensor, None]:
    """transformers' interface: [1, heads, tokens, dim] in, and [1, tokens, heads, dim] out."""
    flat = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return paged_attention(module, *flat, mask=attention_mask, **given)[None], None


def _unusual(module: Any, keys: Tensor, values: Tensor, given: dict[str, Any]) -> str | None:
    if not getattr(module, "is_causal", True) or given.get("is_causal") is False:
        return "later tokens too"
    if keys.shape != values.shape:
        return "keys and values of different sizes"
    if given["mask"] is not None:
        return "a mask of its own"
    return next((what for key, what in EXTRAS.items() if given.get(key) is not None), None)


def _chunk(tokens: Tensor, start: int, stop: int) -> ForwardBatch:
    """Part of one request that lives in block 0."""

    def ints(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=tokens.device)

    positions = ints(*range(start, stop))
    return ForwardBatch(
        token_ids=tokens[start:stop].int(),
        positions=positions,
        slot_mapping=positions.long(),
        query_start_loc=ints(0, stop - start),
        seq_lens=ints(stop),
        block_tables=ints(0)[None],
        num_decodes=0,
        decode_tokens=0,
        max_decode_len=1,
        prefill_lens=(stop - start,),
        max_context=stop,
    )


@hub.offline()
def load_transformers_backend(
    checkpoint: Checkpoint, ops: Ops, device: torch.device, dtype: torch.dtype
) -> TransformersBackend:
    name = checkpoint.config.model_type
    logger.info(
        "%s It runs through transformers' model code with Octavo's paged attention, on one rank "
        "and without CUDA graphs.",
        checkpoint.config.not_native or f"{name} has no native description.",
    )
    try:
        with BUILDING:
            model = (_stored if checkpoint.weight_files else _dummy)(checkpoint, dtype)
        backend = TransformersBackend(model.to(device).eval().requires_grad_(False), ops)
        backend.switch_to_paged_attention(checkpoint.weight_files)
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # hundreds of architectures can fail in as many ways
        raise StartupError(
            f"transformers cannot run this {name} model with paged attention ({first_line(error)})."
        ) from error
    return backend


@contextmanager
def _bars_only_on_a_terminal() -> Iterator[None]:
    """transformers draws them into a log too. To tqdm, `disable=None` means "unless a terminal"."""
    before = set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": None}))
    try:
        yield
    finally:
        set_tqdm_hook(before)


@_bars_only_on_a_terminal()
def _stored(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    refuse_quantized(checkpoint.weight_files)  # transformers would cast them, without their scales
    config = parse(checkpoint.raw_config)
    with in_plain_utf8(checkpoint.folder) as folder:
        model, report = auto_class(config).from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            output_loading_info=True,
            **LOCAL_CODE,
        )
    if missing := report["missing_keys"]:  # which transformers has filled with random numbers
        raise StartupError(f"The checkpoint lacks {min(missing)}, which its config.json calls for.")
    # A scale or a bias beside a weight changes what the weight means. Another head does not.
    layers = {name.rpartition(".")[0] for name, _ in model.named_parameters()}
    for name in sorted(report["unexpected_keys"]):
        if name.rpartition(".")[0] in layers and not is_harmless(name):
            raise unexpected_tensor(name, config.model_type)
    return model


def _dummy(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    config = parse(checkpoint.raw_config)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return auto_class(config).from_config(config, dtype=dtype, **LOCAL_CODE)

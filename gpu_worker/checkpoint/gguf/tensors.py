"""Gives a GGUF file's tensors the names and layouts that they have in transformers' format.

llama.cpp's converter renames them, reorders some rows, splits or joins some matrices and folds
constants into a few vectors. A `View` undoes that as rows are read, so no weight is rounded again.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.checkpoint.config import (
    STACKED_EXPERTS,
    AttentionConfig,
    DecoderConfig,
    DeltaNetConfig,
)
from gpu_worker.checkpoint.gguf.architectures import architecture_of
from gpu_worker.checkpoint.gguf.file import GGUFFile, StoredTensor
from octavo_core.errors import StartupError

Index = NDArray[np.int64]
MAX_ROWS = 2**24  # of a matrix whose rows are reordered
_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")
_READ_AS_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
# A name that ends in weight, bias or scale is a tensor's. Any other is a module's.
_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_ATTENTION = {
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_qkv": "qkv_proj",
    "attn_output": "o_proj",
    "attn_q_norm": "q_norm",
    "attn_k_norm": "k_norm",
    "attn_sinks.weight": "sinks",
}
_DELTA_NET = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_conv1d": "conv1d",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
    "ssm_a": "A_log",
    "ssm_dt.bias": "dt_bias",
}


@dataclass(frozen=True, eq=False)
class View:
    """One of our tensors. Its rows lie along its first dimension, or in a stack its second."""

    parts: tuple[StoredTensor, ...]  # of one type; their rows are counted end to end
    shape: tuple[int, ...]
    stacked: bool = False
    places: Index | None = None  # of its rows, if they are not in order
    columns: Index | None = None  # the same
    restore: Callable[[Tensor], Tensor] | None = None  # for its values

    @property
    def type(self) -> GGMLQuantizationType:
        return self.parts[0].type

    @property
    def rows(self) -> int:
        return self.shape[self.stacked]

    def take(self, rows: Index) -> "View":
        shape = (*self.shape[: self.stacked], len(rows), *self.shape[self.stacked + 1 :])
        return replace(self, shape=shape, places=rows if self.places is None else self.places[rows])

    def read(self, file: GGUFFile, rows: range, expert: int = 0) -> NDArray[np.uint8]:
        """[rows, bytes], as they are stored."""
        wanted = np.arange(rows.start, rows.stop, rows.step)
        places = wanted if self.places is None else self.places[wanted]
        first = self.parts[0]
        count = first.shape[self.stacked]  # in each part
        width = first.bytes // (count * (first.shape[0] if self.stacked else 1))
        out = np.empty((len(places), width), np.uint8)
        for number, part in enumerate(self.parts):
            if not len(own := places[places // count == number] % count):
                continue
            low, span = int(own.min()), int(np.ptp(own)) + 1
            data = file.read(part.start + (expert * count + low) * width, span * width)
            if np.array_equal(own, np.arange(low, low + len(places))):
                return data.reshape(span, width)
            out[places // count == number] = data.reshape(span, width)[own - low]
        return out


@dataclass(frozen=True, eq=False)
class GGUFTensors:
    file: GGUFFile
    views: Mapping[str, View]  # by our names


def name_tensors(file: GGUFFile, config: DecoderConfig) -> GGUFTensors:
    outside: dict[str, View] = {}
    layers: dict[int, dict[str, View]] = {}
    for name, tensor in file.tensors.items():
        stacked = "_exps." in name and not name.endswith(".scale") and len(tensor.shape) > 1
        if match := _IN_LAYER.fullmatch(name):
            layers.setdefault(int(match[1]), {})[match[2]] = View((tensor,), tensor.shape, stacked)
        elif name not in _READ_AS_CONFIG:
            outside[name] = View((tensor,), tensor.shape)
    views = _renamed(outside, _MODULES, "", config)
    architecture = file.get("general.architecture")
    # Multi-token heads are stored as further layers.
    heads = file.get(f"{architecture}.nextn_predict_layers", 0)
    for index, layer in layers.items():
        if index >= config.layers + heads:
            raise _unplaced(next(iter(layer.values())), config)
        if index < config.layers:
            _rearrange(layer, config, index, architecture_of(file).pairs_neighbours)
            views |= _renamed(layer, _layer_names(config, index), f"model.layers.{index}.", config)
    return GGUFTensors(file, views)


def _layer_names(config: DecoderConfig, index: int) -> dict[str, str]:
    layer = config.layer(index)
    mixer = _DELTA_NET if isinstance(layer.mixer, DeltaNetConfig) else _ATTENTION
    names = _LAYER | {name: f"{layer.mixer.module}.{ours}" for name, ours in mixer.items()}
    if config.post_norms:
        names["ffn_norm"] = "pre_feedforward_layernorm"
    if config.fused_projections:
        names["ffn_up"] = "mlp.gate_up_proj"
    if not (moe := config.experts) or index not in moe.layers:
        return names
    own = {
        "ffn_gate_inp": moe.router.module,
        "ffn_gate_inp.scale": moe.router.norm,
        "ffn_down_exps.scale": moe.router.expert_scales,
    }
    for name, ours in zip(("ffn_gate_up_exps", "ffn_down_exps"), STACKED_EXPERTS, strict=True):
        own |= {f"{name}.weight": ours, f"{name}.bias": f"{ours}_bias"}
    if shared := moe.shared:
        own |= {f"ffn_{m}_shexp": f"{shared.module}.{m}_proj" for m in ("gate", "up", "down")}
        own["ffn_gate_inp_shexp"] = shared.gate
    within = "" if config.experts_beside_mlp else f"{moe.module}."
    return names | {name: within + ours for name, ours in own.items() if ours}


def _renamed(
    views: dict[str, View], names: Mapping[str, str], prefix: str, config: DecoderConfig
) -> dict[str, View]:
    renamed = {}
    for name, view in views.items():
        module, _, kind = name.rpartition(".")
        if name in names:
            ours = names[name]
        elif module in names and kind in ("weight", "bias"):
            ours = f"{names[module]}.{kind}"
        else:
            raise _unplaced(view, config)
        if config.norm_offset and ours.endswith("norm.weight") and module != "ssm_norm":
            view = replace(view, restore=lambda weight: weight.float() - 1)
        renamed[prefix + ours] = view
    return renamed


def _rearrange(layer: dict[str, View], config: DecoderConfig, index: int, paired: bool) -> None:
    mixer = config.mixers[index]
    if isinstance(mixer, DeltaNetConfig):
        _rearrange_delta_net(layer, mixer)
    elif isinstance(mixer, AttentionConfig) and not config.fused_projections:
        queries, keys = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
        sizes = {"attn_q": queries * (1 + mixer.output_gate), "attn_k": keys, "attn_v": keys}
        _split(layer, "attn_qkv", sizes)
        if paired:
            _reorder(layer, "attn_q", _swapped(mixer.heads, mixer.head_dim // 2, 2, 1))
            _reorder(layer, "attn_k", _swapped(mixer.kv_heads, mixer.head_dim // 2, 2, 1))
    for kind in ("weight", "bias"):
        if {gate := f"ffn_gate_exps.{kind}", up := f"ffn_up_exps.{kind}"} <= layer.keys():
            both = _joined(layer.pop(gate), layer.pop(up))
            if config.experts and config.experts.interleaved:
                both = both.take(_swapped(1, 2, both.rows // 2, 1))
            layer[f"ffn_gate_up_exps.{kind}"] = both
    if (row := layer.get(name := "ffn_gate_inp_shexp.weight")) and len(row.shape) == 1:
        matrix = row.parts[0]._replace(shape=(1, *row.shape))
        layer[name] = View((matrix,), matrix.shape)


def _rearrange_delta_net(layer: dict[str, View], net: DeltaNetConfig) -> None:
    """The file lists the first value head of each key head, then the second, and so on."""
    keys, values = 2 * net.key_heads * net.key_dim, net.value_heads * net.value_dim
    _split(layer, "attn_qkv_gate", {"attn_qkv": keys + values, "attn_gate": values})
    _split(layer, "ssm_beta_alpha", {"ssm_beta": net.value_heads, "ssm_alpha": net.value_heads})
    if filters := layer.get("ssm_conv1d.weight"):
        layer["ssm_conv1d.weight"] = replace(filters, shape=(filters.rows, 1, filters.shape[-1]))
    if rates := layer.get("ssm_a"):
        layer["ssm_a"] = replace(rates, restore=lambda rate: (-rate.float()).log())
    if (readers := net.value_heads // net.key_heads) == 1:
        return
    by_value = _swapped(1, readers, net.key_heads, net.value_dim)
    for name in ("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
        _reorder(layer, name, _swapped(1, readers, net.key_heads, 1))
    for name in ("attn_qkv", "ssm_conv1d"):
        _reorder(layer, name, np.concatenate([np.arange(keys), keys + by_value]))
    _reorder(layer, "attn_gate", by_value)
    if out := layer.get("ssm_out.weight"):
        layer["ssm_out.weight"] = replace(out, columns=by_value)


def _swapped(*sizes: int) -> Index:
    """The places that read rows stored in these four dimensions with the middle two swapped."""
    if (rows := math.prod(sizes)) > MAX_ROWS:
        raise StartupError(f"The GGUF file's keys call for a layer of {rows:,} rows.")
    return np.arange(rows).reshape(sizes).swapaxes(1, 2).flatten()


def _reorder(layer: dict[str, View], module: str, places: Index) -> None:
    for name in layer.keys() & {module, f"{module}.weight", f"{module}.bias"}:
        _expect_rows(layer[name], len(places))
        layer[name] = layer[name].take(places)


def _split(layer: dict[str, View], module: str, sizes: dict[str, int]) -> None:
    for kind in ("weight", "bias"):
        if fused := layer.pop(f"{module}.{kind}", None):
            _expect_rows(fused, sum(sizes.values()))
            runs = np.split(np.arange(fused.rows), np.cumsum(list(sizes.values())))
            for name, rows in zip(sizes, runs, strict=False):
                layer[f"{name}.{kind}"] = fused.take(rows)


def _joined(gate: View, up: View) -> View:
    if (gate.type, gate.shape) != (up.type, up.shape) or not gate.stacked:
        raise StartupError(
            f"{gate.parts[0].name} and {up.parts[0].name} must be stacks of one type and shape, "
            f"and are {gate.type.name} {list(gate.shape)} and {up.type.name} {list(up.shape)}."
        )
    return View(gate.parts + up.parts, (gate.shape[0], 2 * gate.rows, *gate.shape[2:]), True)


def _expect_rows(view: View, rows: int) -> None:
    if view.rows != rows:
        raise StartupError(
            f"{view.parts[0].name} has {view.rows} rows, but the GGUF file's keys call for {rows}."
        )


def _unplaced(view: View, config: DecoderConfig) -> StartupError:
    return StartupError(
        f"The GGUF file holds {view.parts[0].name}, which has no place in the {config.model_type} "
        f"model that its keys describe."
    )

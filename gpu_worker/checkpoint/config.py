"""A model's config.json, parsed into what the worker needs to know."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from octavo_core.api.limits import INT32_MAX
from octavo_core.errors import StartupError

Json = Mapping[str, Any]
Activation = Literal["silu", "gelu_tanh"]

_MOST = {"num_hidden_layers": 4096, "head_dim": 65536}  # lists of these lengths are made
# What reading a file raises where a value is missing, or has the wrong type or an absurd size.
MALFORMED = (TypeError, AttributeError, LookupError, ValueError, ArithmeticError)


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What is known of every model, including one that runs through transformers' code."""

    model_type: str
    vocab_size: int
    max_context: int
    longer_context: int = 0  # which it serves only if asked, with LongRoPE's other frequencies
    dtype: str  # that the weights were published in: float32, bfloat16 or float16
    heads: int
    kv_heads: int
    head_dim: int
    other_heads: tuple[HeadShape, ...] = ()  # of layers that differ from the first, as in Gemma 4
    overflows_float16: bool = False  # its activations outgrow that type
    not_native: str = ""  # why transformers' code runs it, though its family is native

    @property
    def auto_dtype(self) -> str:
        """What `--dtype auto` goes by. Some fine-tunes are saved in a type that they overflow."""
        return "bfloat16" if self.overflows_float16 else self.dtype


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotary position settings. `rope.py` says what each kind does with them."""

    kind: Literal["default", "linear", "llama3", "yarn", "longrope"]
    theta: float
    dim: int  # the leading elements of a head that it turns; the rest pass through
    still: int = 0  # this many frequencies, the lowest, are zero; `dim` is then the whole head
    factor: float = 1.0
    trained_context: int = 0  # before it was stretched by `factor`
    # A frequency that turns fewer times than the first over the trained context is slowed by
    # the whole factor. One that turns more often than the second is left alone.
    turns: tuple[float, float] = (0.0, 0.0)
    truncate: bool = True  # YaRN rounds those two bounds to whole dimensions
    attention_factor: float = 1.0
    factors: tuple[float, ...] = ()  # LongRoPE has one for each frequency
    # M-RoPE: for each frequency, whether it follows an image token's time (0), row or column.
    axes: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    """How experts are scored, as `kernels/moe.py` tells. Names are within the mixture's module."""

    module: str = "gate"
    bias: bool = False  # of the logits
    float32: bool = False  # neither its weights nor its logits are rounded to the model's type
    sigmoid: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    # The names of tensors that only some routers have.
    choice_bias: str | None = None
    expert_scales: str | None = None
    norm: str | None = None  # it reads its own norm of the stream, divided by sqrt(hidden_size)


@dataclass(frozen=True, kw_only=True)
class SharedExpertConfig:
    """A SiLU MLP that every token goes through, beside the experts that it chose."""

    module: str
    intermediate_size: int
    gate: str | None = None  # a projection to one number, whose sigmoid weighs its output


STACKED_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")  # as transformers holds them


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """A mixture of experts in place of the MLP, and its names in the checkpoint."""

    count: int
    top_k: int  # experts for each token
    intermediate_size: int
    layers: frozenset[int]
    renormalize: bool = True  # the chosen experts' weights sum to 1
    router: RouterConfig = RouterConfig()
    shared: SharedExpertConfig | None = None
    activation: Activation = "silu"
    clamp: tuple[float, float] | None = None  # alpha and limit of gpt-oss's SwiGLU, in its place
    module: str = "mlp"
    # Either the modules gate, up and down of each expert, or the tensors gate-and-up and down of
    # all experts stacked. A checkpoint that holds `STACKED_EXPERTS` is read so in any case.
    names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    # Only stacked experts have these two.
    bias: bool = False
    interleaved: bool = False  # each gate lies beside its up

    @property
    def router_outputs(self) -> int:
        """A shared expert's gate joins the router's product, whose rows are then kept aligned."""
        return self.count + 8 if self.shared and self.shared.gate else self.count


@dataclass(frozen=True, kw_only=True)
class MixerConfig:
    """How one layer mixes tokens. `layers/mixer.py` has a `Mixer` for each subclass."""

    module: str  # its name in the checkpoint
    window: int | None = None  # how many tokens it reads; None is the whole context


class QueryScale(NamedTuple):
    """A query is multiplied by `1 + beta * log(1 + position // period)`."""

    beta: float
    period: int


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(MixerConfig):
    module: str = "self_attn"
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float  # of the scores
    qkv_bias: bool = False
    output_bias: bool = False
    # RMS norms of queries and keys before rope: over each head, or over all the heads at once.
    qk_norm: Literal["head", "projection"] | None = None
    value_norm: bool = False  # an RMS norm without weights over each value head
    keys_as_values: bool = False  # there is no v_proj: k_proj's output serves for both
    kv_source: int | None = None  # it keeps no KV, and reads that of this earlier layer
    query_scale: QueryScale | None = None
    softcap: float | None = None  # scores are squashed to within this of zero
    sinks: bool = False  # each head has a learned score, which takes a share of the softmax
    output_gate: bool = False  # q_proj holds, after each head's query, a sigmoid gate on its output
    two_way: bool = False  # the tokens of a piece of an image also see its later ones


@dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig(MixerConfig):
    module: str = "self_attn"
    heads: int
    query_rank: int | None  # queries are made through a normed vector of this length, or directly
    latent_dim: int
    nope_dim: int  # the part of a query and a key that rope leaves alone; `rope.dim` follows it
    value_dim: int
    rope: Rope
    interleaved: bool  # rope turns neighbouring elements together
    scale: float
    bias: bool = False  # on the projections from and to the hidden size, except a direct q_proj
    norm_eps: float = 1e-6  # of its two norms, whatever the model's others have


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig(MixerConfig):
    """A gated delta net, which keeps recurrent state in place of keys and values."""

    module: str = "linear_attn"
    key_heads: int  # of queries and of keys
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the width of its convolution
    interleaved: bool = False  # its projections are stored fused, one key head after another


@dataclass(frozen=True, kw_only=True)
class MLPConfig:
    module: str = "mlp"
    intermediate_size: int
    activation: Activation = "silu"
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """What may differ from one decoder layer to the next."""

    mixer: MixerConfig
    mlp: MLPConfig | MoEConfig
    experts_beside: MoEConfig | None = None  # they read the stream too, and add to the MLP's output


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(ModelConfig):
    """A model that Octavo's own layers can run."""

    hidden_size: int
    mixers: tuple[MixerConfig, ...]  # one for each layer
    mlps: tuple[MLPConfig, ...]  # the same, though `experts` take the place of some
    experts: MoEConfig | None = None
    experts_beside_mlp: bool = False  # a layer with experts keeps its MLP
    norm_eps: float
    norm_offset: bool = False  # norms scale by 1 + weight
    post_norms: bool = False  # the outputs of the mixer and the MLP are normed too
    fused_projections: bool = False  # qkv_proj and gate_up_proj are stored whole
    tied_embeddings: bool
    embedding_scale: float = 1.0
    rounded_embedding_scale: bool = False  # to the model's dtype, as it was in training
    per_layer_embedding_size: int = 0  # see `layers/per_layer_embedding.py`
    pad_token_id: int = 0  # whose per-layer embeddings an image's tokens have
    no_images: str = ""  # what is wrong with a setting that only images need
    residual_scale: float = 1.0
    layer_scalars: bool = False  # each layer ends by multiplying the stream by a stored number
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    mtp_layers: int = 0  # multi-token heads, stored as further layers, which only a drafter reads

    @property
    def layers(self) -> int:
        return len(self.mixers)

    @property
    def mrope(self) -> bool:
        return any(isinstance(each, AttentionConfig) and each.rope.axes for each in self.mixers)

    @property
    def two_way(self) -> bool:
        return any(isinstance(each, AttentionConfig) and each.two_way for each in self.mixers)

    def layer(self, index: int) -> LayerConfig:
        experts = self.experts if self.experts and index in self.experts.layers else None
        mixer, mlp = self.mixers[index], self.mlps[index]
        if self.experts_beside_mlp:
            return LayerConfig(mixer=mixer, mlp=mlp, experts_beside=experts)
        return LayerConfig(mixer=mixer, mlp=experts or mlp)


def load_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"{path} cannot be read as JSON ({error}).") from error


def read_json(path: Path) -> Json:
    if not isinstance(content := load_json(path), dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def size(raw: Json, key: str, default: int | None = None) -> int:
    """A positive whole number from the config, where null means the default."""
    value = default if raw.get(key) is None else raw[key]
    if type(value) is not int or value < 1:
        raise StartupError(f"config.json needs a positive whole {key}, not {value!r}.")
    if value > (most := _MOST.get(key, INT32_MAX)):
        raise StartupError(f"config.json's {key} is {value}, and the limit is {most:,}.")
    return value


def count(raw: Json, key: str) -> int:
    """A whole number from the config that may be zero, as null is."""
    return size(raw, key) if raw.get(key) else 0


def number(raw: Json, key: str, default: float | None = None) -> float:
    """A positive number from the config, where null means the default."""
    value = default if raw.get(key) is None else raw[key]
    if not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise StartupError(f"config.json needs a positive number for {key}, not {value!r}.")
    return float(value)


def published_dtype(raw: Json) -> str:
    name = raw.get("dtype") or raw.get("torch_dtype")
    return name if name in ("bfloat16", "float16") else "float32"

"""How a pooling model turns its tokens' hidden states into one vector."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gpu_worker.checkpoint.config import Json
from octavo_core.protocol.pooling import PoolingSpec

# Under sentence-transformers' names, in the order in which its older files join them.
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True, kw_only=True)
class DenseConfig:
    file: Path | None  # none under --load-format dummy
    in_features: int
    out_features: int
    bias: bool
    activation: str  # a class of `torch.nn`
    residual: bool


@dataclass(frozen=True)
class NormalizeConfig:
    """Scaling to length 1, where it is not the last thing done. The edge does that one."""


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    spec: PoolingSpec
    modes: tuple[Mode, ...]  # their vectors are joined end to end
    layers: tuple[DenseConfig | NormalizeConfig, ...] = ()  # which that goes through
    classifier: bool = False  # the score comes from a head among the model's own weights
    # Or it is the logit of the first of these, less that of the second if there is one.
    score_tokens: tuple[int | str, ...] = ()
    max_length: int | None = None  # the tokens that it reads unless --max-model-len says otherwise
    template: str | None = None  # the name of its chat template, if not the default
    template_kwargs: Json = field(default_factory=dict)

    def __str__(self) -> str:
        spec, modes = self.spec, " and ".join(self.modes)
        if spec.task == "score":
            return f"It scores pairs of texts, {'with' if spec.sigmoid else 'without'} a sigmoid."
        scaled = "normalised" if spec.normalize else "not normalised"
        return f"It embeds texts in {spec.dimensions} dimensions, by {modes} pooling, {scaled}."

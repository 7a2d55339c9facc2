"""Where layers get their weights: slices of safetensors files, or random numbers.

A layer asks for each tensor by name and full shape, and keeps only its rank's slice. There is no
empty model waiting to be filled in, so no parameter can be left unloaded.
"""

import math
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gpu_worker.checkpoint.tensor_names import text_name
from gpu_worker.checkpoint.unwritten import refuse_unwritten
from octavo_core.errors import StartupError

Shape = tuple[int, ...]
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
MATRICES = ("weight", "qweight", "weight_packed")  # what the formats call that of a module
# Pages of a mapped file count as the rank's memory until it is closed, and a slice of columns
# touches nearly all of a tensor's pages. But opening it parses a header that may list thousands of
# experts. So a file stays open until it has given tensors of this many numbers.
NUMBERS_PER_OPENING = 2**25
# What a model computes for itself, and scales that only a KV cache of 8 bits reads.
_HARMLESS = re.compile(
    r"(.*\.)?((original_)?inv_freq|(cos|sin)_cached|position_ids|masked_bias|_extra_state"
    r"|(attn|attention)\.bias|(k|v|kv|q|prob)_(scale|zero_point)|k_proj\.k_bias|v_proj\.v_bias)"
)


def is_harmless(name: str) -> bool:
    """Whether a stored tensor that no layer asks for leaves the output as it is."""
    return bool(_HARMLESS.fullmatch(name))


def unexpected_tensor(name: str, model_type: str) -> StartupError:
    return StartupError(
        f"The checkpoint holds {name}, which has no place in the {model_type} model that its "
        f"config.json describes."
    )


def tensor_names(file: Path) -> list[str]:
    try:
        with safe_open(file, "pt") as stored:
            return list(stored.keys())
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{file} is damaged ({error}); download it again.") from error


def refuse_quantized(files: Sequence[Path]) -> None:
    for file in files:
        with safe_open(file, "pt") as stored:
            for name in filter(lambda name: name.endswith("weight"), stored.keys()):
                kind = stored.get_slice(name).get_dtype()
                if kind not in ("F64", "F32", "F16", "BF16"):
                    raise _quantized(name, kind)


def _quantized(name: str, kind: str) -> StartupError:
    return StartupError(
        f"{name} is stored as {kind}, but the checkpoint's config names no quantisation that "
        f"Octavo can apply to it."
    )


class Weights(ABC):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.used: set[str] = set()

    @property
    @abstractmethod
    def names(self) -> Collection[str]:
        """The tensors that are stored."""

    @abstractmethod
    def _view(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor: ...

    def shape(self, name: str) -> Shape:
        """Of one of `names`."""
        raise KeyError(name)

    def stored_dtype(self, name: str) -> torch.dtype:
        """Of one of `names`, which does not count as reading it."""
        raise KeyError(name)

    def has_matrix(self, module: str) -> bool:
        return any(f"{module}.{leaf}" in self.names for leaf in MATRICES)

    def skip(self, modules: Iterable[str]) -> None:
        """Count these modules as read, in whatever format they are stored."""
        prefixes = tuple(f"{module}." for module in modules)
        self.used.update(name for name in self.names if name.startswith(prefixes))

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype)

    def read(self, name: str, shape: Shape, *parts: range) -> Tensor:
        """A tensor that must have this shape, cut to `parts` along its leading dimensions."""
        out = self.empty(*map(len, parts), *shape[len(parts) :])
        self.read_into(out, name, shape, *parts)
        return out

    def read_into(self, out: Tensor, name: str, shape: Shape, *parts: range) -> None:
        """The same, straight into its place in a fused tensor."""
        out.copy_(self.read_floats(name, shape, *parts))

    def read_floats(self, name: str, shape: Shape, *parts: range) -> Tensor:
        """`read_raw` of a tensor that must not be quantised."""
        stored = self.read_raw(name, shape, *parts)
        if stored.dtype not in FLOATS:
            raise _quantized(name, str(stored.dtype).removeprefix("torch."))
        return stored

    def read_raw(self, name: str, shape: Shape, *parts: range) -> Tensor:
        """The same as it is stored: in its own type, and perhaps still in the mapped file."""
        self.used.add(name)
        return self._view(
            name, shape, tuple(slice(part.start, part.stop, part.step) for part in parts)
        )


class StoredWeights(Weights):
    def __init__(
        self,
        files: Sequence[Path],
        device: torch.device,
        dtype: torch.dtype,
        rename: Callable[[str], str] = text_name,
    ) -> None:
        super().__init__(device, dtype)
        self._places: dict[str, tuple[Path, str]] = {}  # with the name that it has in that file
        self._open: dict[Path, Any] = {}  # one at most
        self._numbers = 0  # in the tensors that it has given
        for file in files:
            names = tensor_names(file)
            refuse_unwritten(file)
            for name in names:
                _, other = self._places.get(rename(name), (file, name))
                if other != name:
                    raise StartupError(f"The checkpoint holds one tensor as {other} and {name}.")
                self._places[rename(name)] = file, name

    @property
    def names(self) -> Collection[str]:
        return self._places.keys()

    def shape(self, name: str) -> Shape:
        return tuple(self._stored(name).get_shape())

    def stored_dtype(self, name: str) -> torch.dtype:
        dtype: torch.dtype = self._stored(name)[()].dtype
        return dtype

    def _view(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        if name not in self._places:
            raise StartupError(f"The checkpoint lacks {name}, which its config.json calls for.")
        stored = self._stored(name)
        if tuple(stored.get_shape()) != shape:
            raise StartupError(
                f"{self._places[name][1]} has shape {stored.get_shape()}, but config.json calls "
                f"for {list(shape)}."
            )
        self._numbers += math.prod(shape)
        if self._numbers >= NUMBERS_PER_OPENING:
            self._open = {}
        view: Tensor = stored[index]
        return view

    def _stored(self, name: str) -> Any:
        """A handle on the tensor, which keeps its file mapped."""
        path, name = self._places[name]
        if path not in self._open:
            self._open, self._numbers = {path: safe_open(path, "pt")}, 0
        return self._open[path].get_slice(name)


class DummyWeights(Weights):
    """Seeded by each tensor's name, so every start and every layout gets the same model."""

    # A matrix may be read in many pieces, as a gated q_proj is: two for each head.
    _last: tuple[tuple[str, Shape], Tensor] | None = None

    @property
    def names(self) -> Collection[str]:
        return ()

    def _view(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        if len(shape) < 2:
            return self.empty(*shape).fill_(not name.endswith("bias"))[index]
        if self._last and self._last[0] == (name, shape):
            return self._last[1][index]
        self._last = None
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        bound = shape[-1] ** -0.5  # a product then shrinks its input, so float16 cannot overflow
        whole = self.empty(*shape).uniform_(-bound, bound, generator=generator)
        if whole.numel() <= 2**27:  # a larger one would add to the peak of memory
            self._last = ((name, shape), whole)
        return whole[index]

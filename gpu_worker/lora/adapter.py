"""An adapter in host memory, and the digest that names it in plans and in block hashes."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.kernels.lora import Pair


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Adapter:
    """One rank's shard. It no longer depends on any file."""

    digest: str  # of the whole adapter, so every rank has the same
    rank: int  # the highest of any module
    image: Tensor  # uint8: what to copy into a slot

    @property
    def nbytes(self) -> int:
        return len(self.image)

    def __reduce__(self) -> tuple[Callable[..., "Adapter"], tuple[object, ...]]:
        """An array goes to a file as it lies. A tensor would be copied first, under the GIL."""
        return _from_array, (self.digest, self.rank, self.image.numpy())


def _from_array(digest: str, rank: int, image: NDArray[np.uint8]) -> Adapter:
    return Adapter(digest=digest, rank=rank, image=torch.from_numpy(image))


def digest_of(pairs: Mapping[str, Pair]) -> str:
    """Of just what is computed with. Settings count through the scale, which B includes."""
    digest = hashlib.sha256()
    for name, (a, b) in sorted(pairs.items()):
        digest.update(f"{name} {list(a.shape)} {list(b.shape)}\n".encode())
        digest.update(a.numpy().data)
        digest.update(b.numpy().data)
    return digest.hexdigest()

"""Reads a GGUF file: a header of keys and values, a list of tensors, and then their bytes.

The bytes are read and never mapped, since mapped pages would count as the worker's memory.
"""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import NDArray

from gpu_worker.checkpoint.unwritten import StoredSpan, refuse_gaps
from octavo_core.errors import StartupError

FLOAT_TYPES = ("F32", "F16", "BF16")
QUANTIZED_TYPES = ("Q8_0", "Q6_K", "Q5_K", "Q5_0", "Q5_1", "Q4_K", "Q4_0", "Q4_1", "MXFP4")
MAX_HEADER_BYTES = 256 << 20  # Gemma 4's vocabulary takes 15 MiB
_LENGTH = struct.Struct("<Q")  # before each string
_ARRAY = struct.Struct("<IQ")  # before each array: its items' type, and their count
_ITEMS = GGUFReader.gguf_scalar_to_np


class StoredTensor(NamedTuple):
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in PyTorch's order, which is the reverse of the file's
    start: int  # in the file

    @property
    def bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // weights * size


class _Array(NamedTuple):
    """One that is still in the file, as a vocabulary is until it is wanted."""

    item: GGUFValueType
    length: int
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class GGUFFile:
    path: Path
    tensors: Mapping[str, StoredTensor]
    header_bytes: int
    _values: Mapping[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        """A number, a string, a bool or a list of those."""
        value = self._values.get(key, default)
        if not isinstance(value, _Array):
            return value
        data = self.read(value.start, value.end - value.start)
        if value.item != GGUFValueType.STRING:
            return data.view(_ITEMS[value.item]).tolist()
        text, end, strings = data.tobytes(), 0, []
        for _ in range(value.length):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(text, end)[0]
            strings.append(text[start:end].decode(errors="replace"))
        return strings

    def read(self, start: int, count: int) -> NDArray[np.uint8]:
        data = np.fromfile(self.path, np.uint8, count, offset=start)
        if len(data) < count:
            raise StartupError(f"{self.path} was cut short while it was being read.")
        return data


def open_gguf(path: Path) -> GGUFFile:
    """Refuses one that is damaged, or holds a type of tensor that Octavo cannot multiply."""
    try:
        with path.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                raise StartupError(f"{path} is not a GGUF file: it does not begin with GGUF.")
            if stream.read(4) in (b"\0\0\0\2", b"\0\0\0\3"):  # its version
                raise StartupError(f"{path} is a big-endian GGUF file, which is not supported.")
        header = _Header(path)
        values = {key: header.value(field) for key, field in header.fields.items()}
        tensors = [_tensor(path, field, int(header.data_offset)) for field in header.listed]
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}).") from error
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise StartupError(
            f"The header of {path} is damaged or cut off ({error}); download it again."
        ) from error
    if values.get("split.count", 0) not in (0, 1):
        raise split_error(path)
    if (needed := max((t.start + t.bytes for t in tensors), default=0)) > len(header.data):
        raise StartupError(
            f"{path} is cut off: it has {len(header.data):,} of {needed:,} bytes; download it "
            f"again."
        )
    matrices = (t for t in tensors if len(t.shape) > 1 and t.name.endswith("weight"))
    refuse_gaps(path, [StoredSpan(t.start, t.start + t.bytes, t.name) for t in matrices])
    header_bytes = min(int(header.data_offset), len(header.data))
    return GGUFFile(path, {tensor.name: tensor for tensor in tensors}, header_bytes, values)


def split_error(name: Path | str) -> StartupError:
    return StartupError(
        f"{name} is one part of a split GGUF model, and only whole files are read; join the parts "
        f"with `llama-gguf-split --merge`."
    )


def _tensor(path: Path, field: ReaderField, data_start: int) -> StoredTensor:
    *_, sizes, [number], [offset] = field.parts
    kind = next((each for each in GGMLQuantizationType if each == number), None)
    if kind is None or kind.name not in FLOAT_TYPES + QUANTIZED_TYPES:
        raise StartupError(
            f"{path} stores {field.name} as {f'type {number}' if kind is None else kind.name}, "
            f"which is not supported; {', '.join(FLOAT_TYPES + QUANTIZED_TYPES)} are, as in files "
            f"named Q4_K_M or Q8_0."
        )
    shape = tuple(reversed(sizes.tolist()))
    if not shape or not all(shape) or shape[-1] % GGML_QUANT_SIZES[kind][0]:
        raise StartupError(
            f"{path} is damaged: {field.name} cannot be {kind.name} of shape {list(shape)}."
        )
    return StoredTensor(field.name, kind, shape, data_start + int(offset))


class _Header(GGUFReader):
    """The package's reader makes arrays for each token, which takes up to half a minute for a
    large vocabulary. This one steps over arrays, and leaves the tensors alone."""

    listed: list[ReaderField]

    def value(self, field: ReaderField) -> Any:
        if field.types[0] == GGUFValueType.ARRAY:
            item, length, start, end = field.parts[-1].tolist()
            return _Array(GGUFValueType(item), length, start, end)
        if field.types[0] == GGUFValueType.STRING:
            return field.parts[-1].tobytes().decode(errors="replace")
        if field.types[0] == GGUFValueType.FLOAT32:
            return float(str(field.parts[-1][0]))  # 1e-05, and not 9.999999747e-06
        return field.contents()

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        item, length = _ARRAY.unpack_from(data, orig_offs)
        start = end = orig_offs + _ARRAY.size
        if item == GGUFValueType.STRING:
            self._reach(start + length * _LENGTH.size)
            for _ in range(length):
                end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
        else:
            end += length * np.dtype(_ITEMS[GGUFValueType(item)]).itemsize
        self._reach(end)
        return end - orig_offs, [np.array([item, length, start, end])], [0], [GGUFValueType.ARRAY]

    def _get_str(self, offset: int) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
        self._reach(offset + _LENGTH.size + _LENGTH.unpack_from(self.data.data, offset)[0])
        return super()._get_str(offset)

    def _reach(self, end: int) -> None:
        """A damaged length must not have the weights read as text."""
        if end > len(self.data):
            raise ValueError("a value runs past the end of the file")
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"it would take over {MAX_HEADER_BYTES >> 20} MiB")

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.listed = fields

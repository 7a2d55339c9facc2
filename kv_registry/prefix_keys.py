"""The prefixes of a prompt that the registry indexes."""

from collections.abc import Sequence
from typing import NamedTuple

from octavo_core.protocol.indexed_depths import SIGNIFICANT_BITS, indexed_depth, is_indexed_depth

__all__ = ["PrefixKey", "indexed_depth", "indexed_prefixes", "is_indexed_depth"]


class PrefixKey(NamedTuple):
    depth: int  # in blocks; 1 is the first
    hash: bytes


def indexed_prefixes(block_hashes: Sequence[bytes]) -> list[PrefixKey]:
    """The indexed prefixes of a prompt, deepest first."""
    prefix_keys, depth = [], 1
    while depth <= len(block_hashes):
        prefix_keys.append(PrefixKey(depth, block_hashes[depth - 1]))
        depth += 1 << (depth >> SIGNIFICANT_BITS).bit_length()
    return prefix_keys[::-1]

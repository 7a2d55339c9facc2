"""The prefix lengths that the registry indexes.

Indexing every block would make a long prompt thousands of keys. A router needs to know only
roughly how much of a prompt a replica holds, so the index keeps four depths in each doubling:
1 to 8, then 10, 12, 14, 16, 20, 24, 28, 32, 40 and so on. A match is understated by less than a
fifth, and a prompt of 8,192 blocks has 48 indexed prefixes.
"""

SIGNIFICANT_BITS = 3


def is_indexed_depth(depth: int) -> bool:
    lowest_bit = depth & -depth
    return depth < lowest_bit << SIGNIFICANT_BITS


def indexed_depth(depth: int) -> int:
    """The greatest indexed depth up to this one, or 0."""
    dropped = (depth >> SIGNIFICANT_BITS).bit_length()
    return depth >> dropped << dropped

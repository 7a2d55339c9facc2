"""The KV blocks of one running request. Only the `KVCacheManager` changes them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(slots=True, eq=False)
class BlockTable:
    """The blocks that a request holds in one cache group, in the order of its tokens."""

    ids: list[int]
    first: int = 0  # the column of ids[0]; those before it lie behind the group's window


class NewBlocks(NamedTuple):
    """Blocks that the replica must put in one group's table, from a column on."""

    group: int
    column: int
    ids: list[int]


@dataclass(slots=True, eq=False)
class RequestBlocks:
    tables: list[BlockTable]  # by group; all end at the same column
    num_slots: int  # the tokens up to that end
    prefill_end: int  # the tokens that were known at admission
    hashes: list[bytes]  # of its full blocks of known tokens; none without prefix caching
    num_full: int  # leading blocks that are planned to their end, with known tokens
    inner_depths: Mapping[int, int] = field(default_factory=dict)  # see `RequestState`
    reserved: int = 0  # free blocks that are kept for the rest of its prefill
    resume_points: set[int] = field(default_factory=set)  # see `PrefixCache`
    stops: list[int] = field(default_factory=list)  # rising depths; see `Snapshots`

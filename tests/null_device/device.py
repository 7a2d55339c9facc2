"""What the null device has been asked to do."""

import ctypes
from collections import Counter
from enum import StrEnum
from functools import cache


class Kind(StrEnum):
    LAUNCH = "launch"  # a kernel, copy or graph replay that the host queued
    GRAPH_NODE = "graph node"  # a kernel or copy that a replay ran
    CAPTURE = "capture"
    COMPILE = "compile"
    SYNC = "sync"
    EVENT_WAIT = "event wait"
    PAGEABLE_COPY = "pageable copy"
    VIOLATION = "violation"


Calls = dict[Kind, Counter[str]]  # how many of each name


def take_calls() -> Calls:
    """Those since the last time that this was asked."""
    calls = {kind: Counter() for kind in Kind}
    for line in _take_counts()().decode().splitlines():
        kind, name, times = line.split("\t")
        calls[Kind(kind)][name] = int(times)
    return calls


def is_loaded():
    return hasattr(ctypes.CDLL(None), "null_take_counts")


@cache
def _take_counts():
    function = ctypes.CDLL(None).null_take_counts
    function.restype = ctypes.c_char_p
    return function

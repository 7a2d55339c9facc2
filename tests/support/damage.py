"""Damaged input for the properties of parsers, and the bounds within which it must be answered."""

import json
import resource
import signal
from contextlib import contextmanager, suppress
from copy import deepcopy

import psutil
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

MAX_BYTES = 1 << 30
MAX_CPU_SECONDS = 30  # a case takes milliseconds, so only a loop without end gets there


def cases(share):
    """A share of 1 is half of the profile's cases. They all use the same fixtures."""
    unchecked = [*settings().suppress_health_check, HealthCheck.function_scoped_fixture]
    most = int(settings().max_examples * share / 2)
    return settings(max_examples=most, suppress_health_check=unchecked)


@contextmanager
def refused_only_with(*errors):
    """The block ends, or raises one of these, in bounded memory and time."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    most = psutil.Process().memory_info().data + MAX_BYTES
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("The parser does not end."))
    resource.setrlimit(resource.RLIMIT_DATA, (most, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        with suppress(*errors):
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        signal.signal(signal.SIGPROF, handler)


_EVENLY = st.randoms(use_true_random=True)  # seeded by hypothesis, whose own picks favour the ends
_EDITS = st.sampled_from([1, 1, 1, 2, 3])
_EXTREMES = [0, -1, 1, 2, 3, 2**31 - 1, 2**40, 2**64, 10**400, 0.0, 0.5, 1e-320, 1e308]
_ODD_TEXTS = ["", "\0", "\ud800", "(", "..", "x" * 300, "re:(", "a{99999999999}", "1", "nan"]
SCALARS = st.one_of(
    st.sampled_from([None, True, False, float("nan"), float("inf"), *_EXTREMES, *_ODD_TEXTS]),
    st.integers(-2, 300),
    st.text(max_size=6),
)


def json_values(words=("a",)):
    """Any JSON. `words` are likely among its keys and strings."""
    word = st.sampled_from(words)
    return st.recursive(
        SCALARS | word,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(word, inner, max_size=3),
        max_leaves=4,
    )


def _places(value):
    """Each container within it, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 3)):
            yield value, key
            yield from _places(value[key])


def words_in(*documents):
    places = _places(dict(enumerate(documents)))
    found = (each for holder, key in places for each in (key, holder[key]))
    return sorted({each for each in found if isinstance(each, str)})


def edited(*documents, words=()):
    """One of the documents with a few values dropped, replaced or added, at any depth."""
    known = sorted({*words_in(*documents), *words}) or ["a"]
    values, keys = SCALARS | json_values(known), st.sampled_from(known)

    @st.composite
    def edit(draw):
        chance = draw(_EVENLY)
        root = [deepcopy(chance.choice(documents))]
        for _ in range(draw(_EDITS)):
            places = list(_places(root))
            holder, key = chance.choice(places[:1] + places[1:] * 5)  # seldom the whole
            how = draw(st.sampled_from(["replace", "replace", "drop", "add"]))
            if how == "drop" and holder is not root:
                del holder[key]
            else:
                added = how == "add" and isinstance(holder, dict)
                holder[draw(keys) if added else key] = deepcopy(draw(values))
        return root[0]

    return edit()


def json_files(*documents, words=()):
    """The bytes of an edited document, of a spliced one, or of one that is nested without end."""
    files = edited(*documents, words=words).map(lambda each: json.dumps(each).encode())
    broken = st.just(b"[" * 5000) | spliced(json.dumps(documents[0]).encode())
    return _EVENLY.flatmap(lambda chance: broken if chance.random() < 0.1 else files)


@st.composite
def spliced(draw, data, pieces=(), within=None):
    """A few runs among its first `within` bytes are overwritten, cut out, repeated or inserted."""
    data, chance = bytearray(data), draw(_EVENLY)
    lengths = [b"\0" * 8, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\1", b"\0"]
    noise = st.sampled_from([*pieces, *lengths]) | st.binary(min_size=1, max_size=4)
    for _ in range(draw(_EDITS)):
        at, run = chance.randint(0, min(len(data), within or len(data))), draw(noise)
        match chance.choice([*["overwrite"] * 4, "insert", "insert", "cut", "repeat", "end"]):
            case "overwrite":
                data[at : at + len(run)] = run
            case "insert":
                data[at:at] = run
            case "cut":
                del data[at : at + len(run)]
            case "repeat":
                data[at:at] = data[at : at + 64]
            case "end":
                del data[at:]
    return bytes(data)


def texts_with(signs):
    letters = st.sampled_from(signs) | st.characters(categories=["L", "N"])
    return st.lists(letters, min_size=1, max_size=12).map("".join)

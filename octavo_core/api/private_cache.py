"""Caches of work on what clients send, kept apart by API key and cache salt.

A quick answer would otherwise tell one client what another has sent. Such work happens deep in the
preparing of an input, so its owner is set once, around all of that.
"""

import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Lock
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Owner(NamedTuple):
    tenant: str = ""
    salt: str = ""


_NOBODY = Owner()
_owner = ContextVar("owner", default=_NOBODY)


@contextmanager
def owned_by(owner: Owner) -> Iterator[None]:
    token = _owner.set(owner)
    try:
        yield
    finally:
        _owner.reset(token)


def current_owner() -> Owner:
    return _owner.get()


def has_owner() -> bool:
    """Whether the work under way is for an API key or under a salt."""
    return _owner.get() != _NOBODY


class PrivateCache(Generic[T]):
    """Each API key has its `size` latest results, so none can push out another's."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = Lock()
        self._results: defaultdict[str, OrderedDict[Hashable, Future[T]]] = defaultdict(OrderedDict)

    def get(self, text: str, work: Callable[[], T], context: Hashable = None) -> T:
        """The result of `work` on this text. Threads that ask at once wait for the first."""
        tenant, salt = _owner.get()
        key = _digest(salt), _digest(text), context
        with self._lock:
            results = self._results[tenant]
            if known := results.get(key):
                results.move_to_end(key)
            else:
                results[key] = future = Future[T]()
                if len(results) > self._size:
                    results.popitem(last=False)
        if known:
            return known.result()
        try:
            future.set_result(work())
        except BaseException as error:  # not kept, since it may pass
            with self._lock:
                results.pop(key, None)
            future.set_exception(error)
        return future.result()


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()

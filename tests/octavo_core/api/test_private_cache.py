from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import Event

import pytest

from octavo_core.api.private_cache import Owner, PrivateCache, owned_by


def test_a_result_is_its_owners_alone_and_no_other_key_pushes_it_out():
    cache, work = PrivateCache(2), count().__next__

    def get(text, *owner):
        with owned_by(Owner(*owner)):
            return cache.get(text, work)

    assert [get("x", "a"), get("x", "a", "salt"), get("x", "b")] == [0, 1, 2]
    assert [get(text, "b") for text in "yzx"] == [3, 4, 5]
    assert [get("x", "a"), get("x", "a", "salt")] == [0, 1]


def test_threads_that_ask_at_once_share_the_work_and_a_failure_is_not_kept():
    cache, begun, finish = PrivateCache(2), Event(), Event()
    with pytest.raises(ZeroDivisionError):
        cache.get("x", lambda: 1 / 0)
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(cache.get, "x", lambda: begun.set() or finish.wait(60))
        assert begun.wait(60)
        second = threads.submit(cache.get, "x", lambda: "again")
        finish.set()
    assert first.result() is second.result() is True

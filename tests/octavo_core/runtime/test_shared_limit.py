from hypothesis import given
from hypothesis import strategies as st

from octavo_core.runtime.shared_limit import SharedLimit
from router.keys import Key


def key(name, weight=1.0):
    return Key(name=name, tenant=name, weight=weight)


def fill(limit, key):
    count = 0
    while limit.has_room(key, 1):
        limit.add(key, 1)
        count += 1
    return count


def test_one_key_may_fill_it_and_each_of_the_next_still_finds_room():
    limit = SharedLimit(1024)
    assert [fill(limit, key(name)) for name in "abcdef"] == [1024, 512, 256, 128, 64, 32]


def test_keys_that_both_want_more_come_to_hold_it_by_weight():
    limit, light, heavy = SharedLimit(100), key("light"), key("heavy", 3.0)
    held = {light: fill(limit, light), heavy: 0}
    for _ in range(200):  # the light key always asks first
        for each in held:
            if held[each]:
                limit.add(each, -1)
                held[each] -= 1
            held[each] += fill(limit, each)
    assert held == {light: 25, heavy: 75}


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 12))))
def test_total_never_passes_twice_the_limit(asks):
    limit = SharedLimit(10)
    for name, amount in asks:
        if limit.has_room(asker := key(str(name), 1.0 + name), amount):
            limit.add(asker, amount)
    assert limit.total <= 20

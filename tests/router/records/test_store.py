import tracemalloc

import pytest

from router.records.store import RecordStore


def kept(store, tenant, count):
    return [number for number in range(count) if list(store.find(f"{tenant}-{number}", tenant))]


def test_a_flood_evicts_its_own_oldest_and_nothing_of_a_smaller_key():
    store = RecordStore(most_records=1000, most_bytes=1 << 20)
    for number in range(100):
        store.add("quiet", [f"quiet-{number}"], b"record")
    for number in range(20_000):
        store.add("flood", [f"flood-{number}"], b"record")
    assert kept(store, "quiet", 100) == list(range(100))
    flood = kept(store, "flood", 20_000)
    assert 890 <= len(flood) <= 900
    assert flood == list(range(20_000 - len(flood), 20_000))


def test_a_newcomer_takes_its_half_from_a_key_that_had_it_all():
    store = RecordStore(most_records=1000, most_bytes=1 << 20)
    for tenant in ("early", "late"):
        for number in range(2000):
            store.add(tenant, [f"{tenant}-{number}"], b"record")
    assert all(490 <= len(kept(store, tenant, 2000)) <= 505 for tenant in ("early", "late"))


@pytest.mark.parametrize(("id_chars", "data_bytes"), [(8, 10), (1000, 10), (8, 20_000)])
def test_its_real_memory_stays_under_the_limit(id_chars, data_bytes):
    tracemalloc.start()
    store = RecordStore(most_records=1_000_000, most_bytes=1 << 20)
    for number in range(4000):
        label = str(number).rjust(id_chars, "😀")
        store.add(str(number % 7), [label, f"cmpl-{label}"], bytes(data_bytes))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1 << 19 < held <= 1.02 * (1 << 20)


def test_records_that_share_an_id_come_newest_first_and_only_to_their_tenant():
    store = RecordStore(most_records=1000, most_bytes=1 << 20)
    for number in range(3000):
        store.add("ours", ["same", f"own-{number}"], b"%d" % number)
    found = list(map(int, store.find("same", "ours")))
    assert found == list(range(2999, 2999 - len(found), -1)) and 990 <= len(found) <= 1000
    assert not list(store.find("same", "theirs"))

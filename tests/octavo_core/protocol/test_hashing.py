from hashlib import blake2b

from octavo_core.protocol.hashing import cache_root, hash_blocks


def test_the_hash_is_fixed_since_services_of_different_versions_share_it():
    root = cache_root("model", salt="s", tenant="t")
    fields = b"I\5\0\0\0\0\0\0\0model" + b"S\1\0\0\0\0\0\0\0s" + b"T\1\0\0\0\0\0\0\0t"
    assert root == blake2b(fields, digest_size=16, person=b"octavo.root").digest()
    fields = b"P" + root + b"K" + b"\1\0\0\0" + b"\0\1\0\0"
    expected = blake2b(fields, digest_size=16, person=b"octavo.block").digest()
    assert hash_blocks(root, [1, 256, 3], 2) == [expected]


def test_a_hash_stands_for_the_whole_prefix():
    root = cache_root("model")
    first, second = hash_blocks(root, [1, 2, 3, 4], 2)
    assert hash_blocks(first, [3, 4], 2) == [second]
    assert hash_blocks(root, [9, 2, 3, 4], 2)[1] != second


def test_no_field_of_the_root_can_pose_as_another():
    roots = {
        cache_root("m"),
        cache_root("m", salt="x"),
        cache_root("m", tenant="x"),
        cache_root("mx"),
        cache_root("m", salt="xT", tenant=""),
        cache_root("m", salt="x", tenant="T"),
    }
    assert len(roots) == 6

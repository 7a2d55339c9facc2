"""Block hashes: a name for a prefix that is the same in every process.

A block's hash covers its tokens and its parent's hash, so it stands for the whole prefix. A
collision would hand one user another's KV, hence a cryptographic hash.
"""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np

from octavo_core.protocol.images import ImageSpan
from octavo_core.protocol.request import Ints

HASH_BYTES = 16
# To copy this takes less time than to set up another.
_BLOCK_START = blake2b(b"P", digest_size=HASH_BYTES, person=b"octavo.block")


def cache_root(identity: str, *, salt: str = "", tenant: str = "", adapter: str = "") -> bytes:
    """The parent of a prompt's first block. Prompts under different roots share nothing."""
    digest = blake2b(digest_size=HASH_BYTES, person=b"octavo.root")
    fields = [(b"I", identity), (b"S", salt), (b"T", tenant)]
    if adapter:  # its digest, never its name
        fields.append((b"A", adapter))
    for tag, value in fields:
        data = value.encode()
        digest.update(tag + len(data).to_bytes(8, "little") + data)
    return digest.digest()


def image_digest(data: bytes, *, salt: str = "", tenant: str = "") -> bytes:
    """The name of an image file. Callers who share no prefix do not share what is made of it."""
    owner = cache_root("", salt=salt, tenant=tenant)
    return blake2b(data, digest_size=HASH_BYTES, key=owner, person=b"octavo.image").digest()


def hash_blocks(
    parent: bytes,
    token_ids: Sequence[int] | Ints,
    block_size: int,
    images: Sequence[ImageSpan] = (),
    offset: int = 0,
) -> list[bytes]:
    """Hash each full block of the tokens that follow `parent`, which begin at position `offset`.

    An image's tokens are the same for any image of its size. So the block in which it starts
    covers its digest too, and every later block does through its parent.
    """
    data = np.asarray(token_ids, dtype="<i4").tobytes()
    step = 4 * block_size
    marks: dict[int, bytes] = {}  # by where their block begins in `data`
    for image in images:
        start = (image.start - offset) // block_size * step
        mark = b"M" + image.start.to_bytes(4, "little") + image.digest
        marks[start] = marks.get(start, b"") + mark
    hashes = []
    for start in range(0, len(data) - step + 1, step):
        digest = _BLOCK_START.copy()
        digest.update(parent + b"K" + data[start : start + step])
        if start in marks:
            digest.update(marks[start])
        hashes.append(parent := digest.digest())
    return hashes

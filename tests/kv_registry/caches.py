"""What the tests of the index publish."""

from octavo_core.protocol.hashing import hash_blocks


def chain(tokens):
    return hash_blocks(b"root", list(tokens), 1)


class Cache:
    """A fake of a replica's block pool."""

    def __init__(self, publisher, name):
        self.publisher, self.name, self.blocks = publisher, name, {}
        publisher.attach(name, self.blocks.items)

    def store(self, hashes):
        depths = {block_hash: depth for depth, block_hash in enumerate(hashes, 1)}
        self.blocks.update(depths)
        self.publisher.record(self.name, [(*entry, True) for entry in depths.items()])

    def evict(self, hashes):
        self.publisher.record(self.name, [(each, self.blocks.pop(each), False) for each in hashes])

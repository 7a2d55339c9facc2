"""Pools of made-up replicas, and prompts to route among them."""

import random
from dataclasses import replace

from kv_registry.prefix_keys import indexed_prefixes
from octavo_core.protocol.hashing import hash_blocks
from octavo_core.protocol.replica import Load, ModelSpec, ReplicaSpec
from router.routing.policy import RouteInput
from router.routing.pool import Pool, Replica

MODEL = ModelSpec(name="m", identity="i", vocab_size=1000, max_model_len=8192, block_size=16)
POLICIES = ["prefix", "hash-only", "least-loaded", "round-robin"]


def replica(name, max_num_seqs=256, max_model_len=8192):
    model = replace(MODEL, max_model_len=max_model_len)
    spec = ReplicaSpec(
        id=name, model=model, num_blocks=4096, max_num_seqs=max_num_seqs, max_num_batched_tokens=512
    )
    return Replica(spec, "scheduler")


def pool_of(replicas):
    pool = Pool(MODEL)
    pool.set_replicas(
        [replica(f"r{i}") for i in range(replicas)] if isinstance(replicas, int) else replicas
    )
    return pool


def text(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


def route_input(tokens):
    prefix_keys = indexed_prefixes(hash_blocks(b"root", tokens, 16))
    return RouteInput(
        prefill_tokens=len(tokens), context_tokens=len(tokens) + 10, prefix_keys=prefix_keys
    )


def load(running=0, prefill_tokens=0, free_blocks=4096):
    return Load(
        replica_id="",
        running=running,
        waiting=0,
        prefill_tokens=prefill_tokens,
        free_blocks=free_blocks,
    )

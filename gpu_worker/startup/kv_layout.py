"""The digest of all that gives a block's bytes their meaning. Only like digests share KV."""

import hashlib
import json

from gpu_worker.checkpoint.fingerprint import fingerprint, hash_file
from gpu_worker.distributed.group import Group
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.ops import KVCache
from gpu_worker.kv_connector.entries import Shape
from gpu_worker.runner.model_runner import ModelRunner
from gpu_worker.startup.parts import RunnerParts

# Raise it when a release changes what a block's bytes mean in a way that no trait below shows,
# such as a fix to a model's keys. Older peers and files on disk are then of another layout.
KV_FORMAT = 1


def shard_of(group: Group) -> int:
    return group.pp_rank * group.tp_size + group.tp_rank


def agree_on_shape(runner: ModelRunner, parts: RunnerParts) -> tuple[str, Shape]:
    """The replica's layout, and this rank's part of it. Attention ranks are as one."""
    spec, group, pool = runner.spec, parts.group, runner.model_forward.pool
    own = _digest(
        {
            "shard": shard_of(group),
            "layers": runner.model_forward.model.layer_indices.start,
            "spans": repr(pool.layout.layers),  # with each layer's dtype, scales and window
            "sizes": (pool.layout.block_bytes, pool.layout.slot_bytes, list(pool.layout.pieces)),
            # The order of a paged layer's bytes shows in its views. That of state is the backend's
            # secret, and on a CPU goes by the width of its vectors.
            "order": [_order(each) for each in pool.caches if isinstance(each, KVCache)],
            "state": parts.backends[Kernel.DELTA_NET] if pool.layout.slot_bytes else None,
        }
    )
    layout = _digest(
        {
            "format": KV_FORMAT,
            "model": spec.model.identity,
            "parallel": (group.tp_size, group.pp_size),
            "groups": ([each.window for each in spec.kv_groups], spec.snapshot_blocks),
            "head": _head_traits(parts),
            "shards": sorted(set(group.gather(own))),
        }
    )
    sizes = len(spec.kv_groups), pool.layout.block_bytes, spec.snapshot_blocks
    return layout, Shape(_digest([layout, own]), *sizes)


def _order(cache: KVCache) -> list[object]:
    values_start = cache.values.storage_offset() - cache.keys.storage_offset()
    return [cache.keys.stride(), cache.values.stride(), values_start]


def _head_traits(parts: RunnerParts) -> list[str] | None:
    """A head's KV lies in the model's blocks. A draft model's has a pool that stays behind."""
    if not (head := parts.head_checkpoint):
        return None
    if head.source:
        identity = head.source.fingerprint
    else:
        identity = fingerprint(
            {"config": hash_file(head.folder / "config.json")}, head.weight_files
        )
    return [identity, str(list(head.config.aux_layers)), parts.settings.spec_quantization]


def _digest(traits: object) -> str:
    return hashlib.sha256(json.dumps(traits, sort_keys=True).encode()).hexdigest()[:32]

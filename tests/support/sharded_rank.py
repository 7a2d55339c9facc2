"""One of four gloo ranks that run many checkpoints in several layouts, and save the logits."""

import socket
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from gpu_worker.kv_cache.spec import KVCacheSpec
from gpu_worker.multiproc.rendezvous import join_group
from octavo_core.settings.parallel import ParallelSettings
from tests.support.logits import CPU, load, paged_logits, random_texts
from tests.support.opening import opened

RANKS = 4
LENGTHS = (19, 3)


def main(folder, rank, port, listener_fd):
    listener = socket.socket(fileno=listener_fd) if rank == 0 else None
    layout = ParallelSettings(tensor_parallel_size=RANKS)
    four = join_group(rank, layout, CPU, "127.0.0.1", ("127.0.0.1", port), listener)
    groups = {4: four}
    for size in (2, 3):
        members = dist.new_group(list(range(size)))
        if rank < size:
            groups[size] = replace(four, tp_size=size, tp_group=members)
    results = {}
    for checkpoint in sorted(path for path in folder.iterdir() if path.is_dir()):
        load_format = "dummy" if checkpoint.name == "dummy" else "auto"
        sparse = opened(checkpoint).config.experts
        for size, group in groups.items():
            for experts in (False, True) if sparse else (False,):
                model = load(
                    checkpoint, replace(group, expert_parallel=experts), load_format=load_format
                )
                logits = paged_logits([model], random_texts(LENGTHS))
                specs = [spec for spec in model.cache_specs if isinstance(spec, KVCacheSpec)]
                shapes = [(spec.kv_heads, spec.head_dim) for spec in specs]
                alone = paged_logits([model], random_texts(LENGTHS)[1:])
                results[checkpoint.name, size, experts] = (logits, shapes, alone)
    torch.save(results, folder / f"rank-{rank}.pt")
    dist.barrier()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))

"""Each rank's memory on the CPU, at its peak while loading and once loaded. Linux only.

    python -m benchmarks.engine.rank_memory [--model MODEL] [--layouts 1x1 2x1 2x1e 1x2 2x2]

A layout is tensor size x pipeline size, with an e for expert parallelism.
"""

from contextlib import closing

import psutil

from benchmarks.harness import MIB, argument_parser, in_new_process, memory_bytes
from gpu_worker.multiproc.launch import start_engine
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.worker import WorkerSettings


def measure(model: str, layout: str) -> str:
    tensor, stages = map(int, layout.removesuffix("e").split("x"))
    parallel = ParallelSettings(
        tensor_parallel_size=tensor,
        pipeline_parallel_size=stages,
        enable_expert_parallel=layout.endswith("e"),
        rank_timeout=60,
    )
    worker = WorkerSettings(device="cpu", num_gpu_blocks_override=16)  # leaves the KV pool out
    with closing(start_engine(model, worker, parallel)):
        ranks = psutil.Process().children() or [psutil.Process()]
        fields = "VmHWM", "VmRSS"
        peak, loaded = ([memory_bytes(key, rank.pid) // MIB for rank in ranks] for key in fields)
    return f"{layout:6} peak {peak} MiB, loaded {loaded} MiB"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--layouts", nargs="+", default=["1x1", "2x1", "2x1e", "1x2", "2x2"])
    options = parser.parse_args()
    for layout in options.layouts:
        print(in_new_process(measure, options.model, layout), flush=True)


if __name__ == "__main__":
    main()

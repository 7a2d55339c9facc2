"""From `octavo serve` to its first token, with every cache warm, beside `import torch` alone.

    python -m benchmarks.engine.warm_start [MODEL] [--rounds 3]

The two take turns, and the medians count.
"""

import statistics
import subprocess
import sys
import time

from benchmarks.harness import (
    SMOLLM_135M,
    argument_parser,
    print_header,
    print_row,
)
from octavo import Client, SamplingParams
from tests.support.services import free_port


def import_torch() -> float:
    """The import alone: the interpreter's exit, which takes a while with torch, is cut short."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
    return time.perf_counter() - started


def first_token(model: str) -> float:
    port = free_port()
    command = [sys.executable, "-m", "octavo", "serve", model, "--device", "cpu"]
    command += ["--port", "0", "--grpc-port", str(port), "--log-level", "warning"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not any("Octavo is serving" in line for line in server.stdout or ()):
                sys.exit("The server did not start.")
            with Client(f"127.0.0.1:{port}") as client:
                client.generate("Hello", SamplingParams(max_tokens=1))
            return time.perf_counter() - started
        finally:
            server.terminate()


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM_135M)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    first_token(args.model)  # fills the caches
    rounds = [(import_torch(), first_token(args.model)) for _ in range(args.rounds)]
    imports, starts = (statistics.median(column) for column in zip(*rounds, strict=True))
    print_header("First token", "`import torch`", "Ratio")
    print_row(f"{starts:.1f} s", f"{imports:.1f} s", f"{starts / imports:.1f}")


if __name__ == "__main__":
    main()

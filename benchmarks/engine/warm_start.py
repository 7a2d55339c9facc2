"""From `octavo serve` to its first token, with every cache warm, beside `import torch` alone.

python -m benchmarks.engine.warm_start [MODEL] [--rounds 5]
"""

import argparse
import socket
import statistics
import subprocess
import sys
import time

from octavo import Client, SamplingParams


def import_torch() -> float:
    """The import alone: the interpreter's exit, which takes a while with torch, is cut short."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
    return time.perf_counter() - started


def first_token(model: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    first_token(args.model)  # fills the caches
    rounds = [(import_torch(), first_token(args.model)) for _ in range(args.rounds)]
    imports, starts = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"import torch {imports:.2f} s, first token {starts:.2f} s: {starts / imports:.2f} times")


if __name__ == "__main__":
    main()

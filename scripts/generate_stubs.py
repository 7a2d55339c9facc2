"""Regenerate octavo_core/pb from protos/, or write the stubs under another root to compare.

python scripts/generate_stubs.py [ROOT]    # or `make stubs`
"""

import sys
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = "octavo_core/pb"


def generate(out: Path) -> int:
    # Mapping protos/ onto the package makes the stubs import each other by their real names.
    outputs = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
    sources = [f"{PACKAGE}/{path.name}" for path in sorted((ROOT / "protos").glob("*.proto"))]
    return protoc.main(["protoc", f"-I{PACKAGE}={ROOT / 'protos'}", *outputs, *sources])


if __name__ == "__main__":
    sys.exit(generate(Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT))

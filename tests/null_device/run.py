"""Runs Python on the null device, which it builds first if need be.

    .venv-null-device/bin/python tests/null_device/run.py -m pytest tests/null_device

The environment must hold a CUDA 13 build of torch, and its Triton. Child processes inherit the
device.
"""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

SOURCES = Path(__file__).with_name("library")
SITE = Path(sysconfig.get_path("purelib"))
LIBRARY = "libcuda.so.1"  # the name by which PyTorch and Triton load the driver
TORCH_LIBRARIES = ("libc10_cuda.so", "libtorch_cuda.so", "libtorch_python.so")
CUDA_FUNCTION = r"\b(?:__cuda|cuda[A-Z]|cu[A-Z]|cublas)\w+"
COMPILE = [
    "g++",
    "-std=c++17",
    "-O1",
    "-fPIC",
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
    "-Werror",
]


def output_of(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def needed_functions():
    """Those that PyTorch links to, and those that it or Triton's launcher looks up by name."""
    libraries = [SITE / "torch/lib" / name for name in TORCH_LIBRARIES]
    linked = re.findall(CUDA_FUNCTION, output_of("nm", "--dynamic", "--undefined-only", *libraries))
    callers = [libraries[0], *SITE.glob("triton/backends/nvidia/driver.*")]
    named = re.findall(
        r"\bcu[A-Z]\w+", "".join(path.read_text("latin-1") for path in callers), re.A
    )
    # cuda.h renames some functions by macro.
    return {*linked, *named, *(f"{name}_v2" for name in named)}


def write_stubs(names, path):
    lines = ['extern "C" void null_unimplemented(const char*);']
    export = 'extern "C" __attribute__((visibility("default")))'
    lines += [f'{export} void {name}() {{ null_unimplemented("{name}"); }}' for name in names]
    path.write_text("\n".join(lines))


def build(target):
    # The runtime's headers come with torch. They include the compiler's, which Triton ships.
    headers = [SITE / "nvidia/cu13/include", SITE / "triton/backends/nvidia/include"]
    if not all(folder.is_dir() for folder in headers):
        sys.exit(f"{SITE} lacks Triton or a CUDA 13 build of torch; run `make test-null-device`.")
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        includes = [f"-isystem{folder}" for folder in headers]
        output_of(*COMPILE, *includes, "-c", *SOURCES.glob("*.cpp"), cwd=scratch)
        objects = list(Path(scratch).glob("*.o"))
        defined = re.findall(CUDA_FUNCTION, output_of("nm", "--defined-only", *objects))
        write_stubs(sorted(needed_functions() - set(defined)), Path(scratch, "stubs.cpp"))
        link = ["-shared", f"-Wl,-soname,{LIBRARY}", "-o", LIBRARY]
        output_of(*COMPILE, *link, *objects, "stubs.cpp", "-ldl", cwd=scratch)
        Path(scratch, LIBRARY).replace(target)


def build_folder():
    """Inside the environment, and named for all that a build depends on."""
    sources = b"".join(path.read_bytes() for path in [*sorted(SOURCES.iterdir()), Path(__file__)])
    versions = [version(package) for package in ("torch", "triton")]
    digest = hashlib.sha256(sources + repr(versions).encode()).hexdigest()
    return Path(sys.prefix, "null-device", digest[:16])


def main():
    library = build_folder() / LIBRARY
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        build(library)
    device = {"LD_PRELOAD": str(library), "TRITON_LIBCUDA_PATH": str(library.parent)}
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | device)


if __name__ == "__main__":
    main()

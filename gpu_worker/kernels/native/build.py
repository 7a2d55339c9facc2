"""Compiles the C kernels for this processor at first start, and caches the library."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_worker.platform.cache_folder import cache_folder
from octavo_core.errors import StartupError

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).with_name("csrc")
# Left to itself a compiler fuses a * b + c in some copies of a loop and not in others, and a
# row's bits would then depend on the batch.
FLAGS = ("-std=gnu11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-pthread")

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# Fastest first, with the features that each needs. On Arm the portable build uses NEON.
INSTRUCTION_SETS = {
    "amx": (*_AVX512, "avx512bf16", "amx-tile", "amx-bf16"),
    "avx512_bf16": (*_AVX512, "avx512bf16"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": (),
}
ARM_DOT_PRODUCT = "-march=armv8.2-a+dotprod"


class NativeUnavailable(StartupError):
    """The native kernels cannot be built or loaded on this machine."""


def default_compiler() -> str:
    return os.environ.get("CC") or "cc"


def supported_instruction_sets() -> list[str]:
    """Those that both the processor and the compiler have, fastest first."""
    return [
        name
        for name, features in INSTRUCTION_SETS.items()
        if all(map(_has, features)) and (name != "amx" or _may_use_amx())
    ]


def _has(feature: str) -> bool:
    return f"__{feature.upper().replace('-', '_')}__" in _predefined_macros(default_compiler())


def _may_use_amx() -> bool:
    """Linux lends the matrix unit's registers from 5.16 on, to a process that asks."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return (
        platform.system() == "Linux"
        and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0
    )


def choose_instruction_set(asked: str = "auto") -> str:
    supported = supported_instruction_sets()
    chosen = supported[0] if asked == "auto" else asked
    if chosen not in supported:
        raise StartupError(
            f"--cpu-isa is {chosen!r}, and this machine can run {', '.join(supported)}."
        )
    return chosen


def flags_for(instruction_set: str) -> list[str]:
    features = INSTRUCTION_SETS[instruction_set]
    return [*FLAGS, *(f"-m{feature}" for feature in features), *_dot_product_flags(features)]


def _dot_product_flags(features: Sequence[str]) -> list[str]:
    """Instructions for integer dot products change no result, so any build takes them if it can."""
    if features:
        vnni = "avx512vnni" if "avx512f" in features else "avxvnni"
        return [f"-m{vnni}"] if _has(vnni) else []
    cpu_info = Path("/proc/cpuinfo")  # on macOS the compiler assumes them
    if platform.machine() == "aarch64" and cpu_info.exists() and "asimddp" in cpu_info.read_text():
        return [ARM_DOT_PRODUCT]
    return []


@functools.cache
def load_library(instruction_set: str) -> ctypes.CDLL:
    compiler, flags = default_compiler(), flags_for(instruction_set)
    name = f"{instruction_set}-{_digest(compiler, flags)}.so"
    cached = cache_folder() / "kernels" / name
    try:
        if not cached.exists():
            cached.parent.mkdir(parents=True, exist_ok=True)
            logger.info("Compiling the CPU kernels, once, into %s.", cached.parent)
            compile_library(compiler, flags, cached)
        return ctypes.CDLL(str(cached))
    except OSError as error:
        logger.warning("The CPU kernels cannot be cached, so each start compiles them: %s", error)
    try:
        with tempfile.TemporaryDirectory() as folder:
            compile_library(compiler, flags, Path(folder, name))
            return ctypes.CDLL(str(Path(folder, name)))
    except OSError as error:
        raise NativeUnavailable(
            f"The native CPU kernels cannot be loaded ({error}), so set XDG_CACHE_HOME to a "
            "folder that is writable and may hold programs."
        ) from error


def compile_library(compiler: str, flags: Sequence[str], target: Path) -> None:
    """The target appears complete or not at all, so ranks that start together may all build it."""
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:

        def compile_one(source: Path) -> str:
            output = f"{folder}/{source.stem}.o"
            _run(compiler, *flags, "-c", str(source), "-o", output)
            return output

        with ThreadPoolExecutor() as pool:
            objects = list(pool.map(compile_one, sorted(SOURCES.glob("*.c"))))
        library = Path(folder, target.name)
        # Without -Bsymbolic, a name such as `store` could bind to another library's function.
        binding = ["-Wl,-Bsymbolic"] if platform.system() == "Linux" else []
        _run(compiler, *flags, "-shared", *binding, *objects, "-lm", "-o", str(library))
        library.replace(target)


def _digest(compiler: str, flags: Sequence[str]) -> str:
    sources = [path.read_text() for path in sorted(SOURCES.glob("*.[ch]"))]
    parts = [compiler, _predefined_macros(compiler), *flags, *sources]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


@functools.cache
def _predefined_macros(compiler: str) -> str:
    """They name the compiler's version, its target and, on x86, this processor's features."""
    native = ["-march=native"] if platform.machine() == "x86_64" else []
    return _run(compiler, *native, "-dM", "-E", "-x", "c", os.devnull)


def _run(compiler: str, *arguments: str) -> str:
    advice = "install gcc or clang (build-essential on Debian and Ubuntu), or set CC to one"
    try:
        done = subprocess.run([*shlex.split(compiler), *arguments], capture_output=True, text=True)
    except OSError as error:
        raise NativeUnavailable(
            f"The native CPU kernels need a C compiler and {compiler!r} cannot be run, so {advice}."
        ) from error
    if done.returncode:
        raise NativeUnavailable(
            f"{compiler!r} failed to build the native CPU kernels, so {advice}. "
            f"It said: {done.stderr.strip()[:2000]}"
        )
    return done.stdout

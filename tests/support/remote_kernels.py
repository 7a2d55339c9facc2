"""Runs the native kernels in another process: under an emulator, or under the sanitizers.

A call sends the kernel's name, its arguments and the memory of every tensor that they point to,
and gets the memory back. There each tensor has an allocation of exactly its size, so
AddressSanitizer sees a stray byte.
"""

import ctypes
import shutil
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from gpu_worker.kernels.native import build
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.native.structs import arguments_of, fill

WARNINGS = ("-Wall", "-Wextra", "-Werror")
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1")
# The fields that are arrays of `PackedWeight`, and so hold addresses.
TABLES = {
    "experts": ("gate_up", "down"),
    "head_linear": ("weights",),
    "joined_linear": ("weights",),
}


class RemoteLauncher(Launcher):
    def __init__(self, process, threads):
        self.threads = threads
        self._process = process
        self._panels = {}  # by address, since tables point to them

    def allocate_panels(self, weight):
        beside = []
        size = self._call("packed_bytes", 0, fill("PackedWeight", weight, beside), [], [])
        panels = torch.empty(size, dtype=torch.uint8)
        self._panels |= {each.data_ptr(): each for each in (panels, *beside)}
        return panels

    def launch(self, kernel, rows, /, **fields):
        used = []
        arguments = fill(arguments_of(kernel), fields, used)
        tables = [fields[name] for name in TABLES.get(kernel, ())]
        words = [word for table in tables for word in table.view(torch.int64).tolist()]
        used += [self._panels[word] for word in words if word in self._panels]
        refused = self._call(kernel, rows, arguments, used, [table.data_ptr() for table in tables])
        assert not refused, f"{kernel} got no scratch memory"

    def _call(self, function, rows, arguments, tensors, tables):
        sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
        regions = [(ctypes.addressof(arguments), ctypes.sizeof(arguments), True)]
        regions += [(address, size, address in tables) for address, size in sizes.items() if size]
        send, receive = self._process.stdin, self._process.stdout
        send.write(struct.pack("32s3q", function.encode(), rows, self.threads, len(regions)))
        send.writelines(struct.pack("3q", *region) for region in regions)
        send.writelines(ctypes.string_at(address, size) for address, size, _ in regions)
        send.flush()
        result = receive.read(8)
        assert result, f"{function} ended the kernels' process: see its stderr"
        for address, size, holds_pointers in regions:
            if not holds_pointers:
                ctypes.memmove(address, receive.read(size), size)
        return struct.unpack("q", result)[0]


@contextmanager
def remote_launcher(folder, compiler, flags, emulator=(), threads=3):
    library, program = folder / "kernels.so", folder / "remote"
    if not library.exists():
        source = Path(__file__).with_suffix(".c")
        command = [compiler, *flags, *WARNINGS, f"-I{build.SOURCES}", source, "-ldl", "-o", program]
        subprocess.run(command, check=True)
        build.compile_library(compiler, [*flags, *WARNINGS], library)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = {"ASAN_OPTIONS": "detect_leaks=0"}  # the pool and its scratch memory are never freed
    with subprocess.Popen([*emulator, program, library], env=env, **pipes) as process:
        yield RemoteLauncher(process, threads)
    assert process.returncode == 0


def sanitized(folder, instruction_set):
    flags = [*build.flags_for(instruction_set), *SANITIZERS]
    return remote_launcher(folder, build.default_compiler(), flags)


def on_arm(folder, *flags):
    compiler, emulator = shutil.which("aarch64-linux-gnu-gcc"), shutil.which("qemu-aarch64")
    if not (compiler and emulator):
        pytest.fail("This test needs: apt-get install gcc-aarch64-linux-gnu qemu-user")
    command = (emulator, "-L", "/usr/aarch64-linux-gnu")
    return remote_launcher(folder, compiler, [*build.FLAGS, *flags], command)

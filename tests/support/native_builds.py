"""Every build of the native kernels, for a fixture to go through."""

from contextlib import contextmanager

import pytest

from gpu_worker.kernels.native import build
from gpu_worker.kernels.native.ops import NativeOps
from tests.support import remote_kernels

_REMOTE = ["arm", *(f"sanitized-{name}" for name in build.INSTRUCTION_SETS)]
BUILDS = [
    *build.INSTRUCTION_SETS,
    *(pytest.param(name, marks=pytest.mark.slow) for name in _REMOTE),
]
ARM_DOT = pytest.param("arm_dot", marks=pytest.mark.slow)  # differs only in quantised products
_ARM_FLAGS = {"arm": (), "arm_dot": (build.ARM_DOT_PRODUCT,)}


@contextmanager
def native_ops(build_name, tmp_path_factory):
    """Skips the test if this processor cannot run the build."""
    sanitized, _, name = build_name.rpartition("-")
    if name not in _ARM_FLAGS and name not in build.supported_instruction_sets():
        pytest.skip(f"this processor has no {name}")
    if build_name in build.INSTRUCTION_SETS:
        yield NativeOps.build(threads=3, instruction_set=name)
        return
    folder = tmp_path_factory.getbasetemp() / build_name  # so that test files share the build
    folder.mkdir(exist_ok=True)
    if sanitized:
        remote = remote_kernels.sanitized(folder, name)
    else:
        remote = remote_kernels.on_arm(folder, *_ARM_FLAGS[name])
    with remote as launcher:
        yield NativeOps(launcher)

"""Every entry point of the native kernels, in drawn shapes, against its reference."""

import re
from unittest.mock import patch

import pytest
from hypothesis import given, note
from hypothesis import strategies as st

from gpu_worker.kernels.native import build
from gpu_worker.selfcheck.case import TOLERANCES
from tests.support.damage import cases
from tests.support.drawn_kernels import DRAWN, FLOATS
from tests.support.native_builds import native_ops

_SETS = build.supported_instruction_sets()
BUILDS = [_SETS[0], *(pytest.param(f"sanitized-{name}", marks=pytest.mark.slow) for name in _SETS)]


def test_no_entry_point_is_left_out():
    declared = re.findall(r"^void (\w+)\(", (build.SOURCES / "kernels.h").read_text(), re.MULTILINE)
    assert set(declared) == {name for names in DRAWN.values() for name in names.split()}


def worst_error(actual, expected):
    """Of a row, relative to its length. A short row may cancel, so that counts as at least 1."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = (each.float().reshape(len(each), -1) for each in (actual, expected))
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1)).max()


@pytest.fixture(scope="module", params=BUILDS)
def built(request, tmp_path_factory):
    """Compiled ahead of the cases. Each of those gets its own process, which a finding ends."""
    with native_ops(request.param, tmp_path_factory):
        return lambda: native_ops(request.param, tmp_path_factory)


@pytest.mark.parametrize("calls", DRAWN, ids=lambda calls: calls.__name__)
@cases(0.06)
@given(data=st.data())
def test_a_kernel_gives_what_its_reference_does(built, calls, data):
    with built() as ops, patch.object(ops.launcher, "launch", wraps=ops.launcher.launch) as launch:
        ops.launcher.threads = data.draw(st.integers(1, 4))
        dtype = data.draw(FLOATS)
        for case in calls(data.draw, type(ops)(ops.launcher), dtype):
            note(case.name)
            results = [
                each if isinstance(each, tuple) else (each,) for each in (case.run(), case.expected)
            ]
            for actual, expected in zip(*results, strict=True):
                assert worst_error(actual, expected) <= case.slack + TOLERANCES[dtype]
    assert {call.args[0] for call in launch.call_args_list} >= set(DRAWN[calls].split())

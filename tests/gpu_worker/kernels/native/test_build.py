import logging
import subprocess

import pytest
import torch

from gpu_worker.kernels.native import build
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.kernels.select import find_backends
from octavo_core.errors import StartupError
from tests.support.backends import fastest_ops
from tests.support.remote_kernels import WARNINGS

load = build.load_library.__wrapped__


@pytest.fixture
def source(tmp_path, monkeypatch):
    """One line of C in place of the kernels, and an empty cache."""
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "answer.c").write_text("int answer(void) { return 1; }")
    return tmp_path / "answer.c"


def test_the_kernels_compile_without_warnings():
    flags = build.flags_for(build.choose_instruction_set())
    sources = build.SOURCES.glob("*.c")
    subprocess.run(
        [build.default_compiler(), *flags, *WARNINGS, "-fsyntax-only", *sources], check=True
    )


def test_a_library_is_compiled_once_and_again_when_its_source_changes(source, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    assert load("portable").answer() == 1
    with monkeypatch.context() as patch:
        patch.setattr(build, "compile_library", None)
        assert load("portable").answer() == 1
    source.write_text("int answer(void) { return 2; }")
    assert load("portable").answer() == 2
    assert len(list((source.parent / "cache/octavo/kernels").iterdir())) == 2
    assert caplog.text.count("Compiling the CPU kernels") == 2


def test_a_cache_that_cannot_be_written_costs_only_a_warning(source, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    with caplog.at_level(logging.WARNING):
        assert load("portable").answer() == 1
    assert "cannot be cached" in caplog.text


def test_without_a_compiler_pytorch_is_left_and_the_reason_says_what_to_install(monkeypatch):
    assert isinstance(fastest_ops(torch.device("cpu")), NativeOps)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert isinstance(fastest_ops(torch.device("cpu")), TorchOps)
    reason = find_backends(torch.device("cpu")).missing
    assert "'no-such-compiler' cannot be run, so install gcc or clang" in reason


def test_a_failed_build_quotes_the_compiler_and_caches_nothing(source):
    source.write_text("#error broken on purpose")
    with pytest.raises(build.NativeUnavailable, match="broken on purpose"):
        load("portable")
    assert not list((source.parent / "cache/octavo/kernels").iterdir())


def test_an_instruction_set_can_be_forced_but_only_one_that_runs():
    assert find_backends(torch.device("cpu"), "portable").by_speed[0].name == "native portable"
    with pytest.raises(StartupError, match=r"'avx9'.*can run .*portable"):
        build.choose_instruction_set("avx9")

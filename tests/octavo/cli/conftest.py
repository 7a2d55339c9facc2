import os
from functools import cache

import pytest
import typer

from octavo.cli.main import build_app


@cache
def _command():
    return typer.main.get_command(build_app())


@pytest.fixture
def command(monkeypatch):
    """The `octavo` command, which reads no variable of this shell and leaves logging alone."""
    for name in [name for name in os.environ if name.startswith(("OCTAVO_", "VLLM_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("octavo_core.runtime.logs.configure", lambda *_: None)
    return _command()

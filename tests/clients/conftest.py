import os
import subprocess

import pytest

from tests.support.programs import ROOT

PROGRAMS = ROOT / ".venv-clients" / "bin"
# The model is in the cache by the time the server is up, so the clients need no network at all.
OFFLINE = {
    "ANTHROPIC_API_KEY": "none",
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "NO_PROXY": "127.0.0.1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENAI_API_KEY": "none",
    "WANDB_MODE": "disabled",
}


@pytest.fixture
def run_client(tmp_path):
    """Runs a program of the clients' environment in a scratch folder, and returns its output."""
    if not PROGRAMS.is_dir():
        pytest.fail("The third-party clients are not installed; run `make test-clients`.")

    def run(program, *arguments):
        caches = {name: str(tmp_path / name) for name in ("DSPY_CACHEDIR", "HF_DATASETS_CACHE")}
        environment = os.environ | OFFLINE | caches
        command = [PROGRAMS / program, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-12_000:] + done.stderr[-4000:]
        return done.stdout

    return run

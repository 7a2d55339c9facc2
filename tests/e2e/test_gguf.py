"""GGUF files through the commands."""

import subprocess

import httpx2
import pytest

from gpu_worker.checkpoint.checkpoint import open_checkpoint
from octavo_core.settings.worker import WorkerSettings
from tests.support.checkpoints import write_checkpoint
from tests.support.fake_engine import MODEL
from tests.support.gguf_files import convert, llama_cpp_convert, llama_quantize
from tests.support.services import OCTAVO
from tests.support.texts import smollm

pytestmark = pytest.mark.slow
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """SmolLM2 in Q8_0 and in Q4_K_M, as llama.cpp converts and quantises it."""
    work, folder = tmp_path_factory.mktemp("work"), tmp_path_factory.mktemp("gguf")
    (work / "model").symlink_to(open_checkpoint(MODEL, WorkerSettings()).folder)
    llama_cpp_convert({work / "model": {}})
    for type in ("Q8_0", "Q4_K_M"):
        llama_quantize(work / "model.gguf", folder / f"smollm-{type}.gguf", type, threads=0)
    (work / "model.gguf").unlink()
    return folder


def test_one_file_chats_on_two_ranks_while_another_drafts(cluster, folder):
    flags = {"device": "cpu", "num_gpu_blocks_override": 64, "tensor_parallel_size": 2}
    server = cluster.serve(f"{folder}:Q8_0", spec_model=folder / "smollm-Q4_K_M.gguf", **flags)
    url = server.ready().http_url
    body = {"messages": QUESTION, "temperature": 0, "max_tokens": 100}
    [choice] = httpx2.post(f"{url}/v1/chat/completions", json=body, timeout=120).json()["choices"]
    assert "Paris" in choice["message"]["content"] and choice["finish_reason"] == "stop"
    ids = httpx2.post(f"{url}/tokenize", json={"messages": QUESTION}).json()["tokens"]
    assert smollm().decode(ids).endswith("France?<|im_end|>\n<|im_start|>assistant\n")


def test_download_and_check_take_a_file(tmp_path):
    tiny = write_checkpoint(tmp_path / "tiny", intermediate_size=64)
    file = str(convert(tiny, tmp_path / "tiny.gguf", "Q5_0"))
    assert subprocess.check_output([*OCTAVO, "download", file], text=True).split() == [file]
    report = subprocess.check_output([*OCTAVO, "check", file, "--device", "cpu"], text=True)
    assert "int5" in report and "logits are finite" in report

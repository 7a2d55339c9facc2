"""The real model through three real processes."""

import json
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from transformers import AutoTokenizer

from octavo import Client, SamplingParams
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.fake_engine import MODEL
from tests.support.programs import find_program
from tests.support.services import wait_for


def grpcurl(*arguments):
    command = [find_program("grpcurl"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_call_that_serve_prints_streams_text_through_grpcurl(server):
    printed = wait_for(lambda: re.search(r"grpcurl (.*)", server.log))
    stream = grpcurl(*shlex.split(printed[1]))
    messages = json.loads("[" + stream.replace("}\n{", "},{") + "]")
    assert len(messages) > 1
    assert len("".join(message.get("text", "") for message in messages).split()) > 1
    sampled = sum(len(message.get("token_ids", [])) for message in messages)
    assert messages[-1]["usage"]["completion_tokens"] == sampled
    children = psutil.Process(server.process.pid).children()
    assert sorted(child.cmdline()[-1] for child in children) == ["router", "scheduler", "worker"]


def test_the_log_says_what_the_pool_holds_and_which_context_was_taken(server):
    assert "16,384 tokens" in server.log
    assert "8,192 tokens" in server.log


def test_greedy_chats_in_a_crowd_and_after_a_cache_hit_equal_transformers(server):
    questions = ["Name a fruit.", "What is 2 + 2?", "Écris « bonjour » en japonais."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    tokenizer, reference = AutoTokenizer.from_pretrained(MODEL), reference_model(MODEL)
    prompts = [tokenizer.apply_chat_template(c, add_generation_prompt=True) for c in chats]
    expected = [greedy(reference, prompt["input_ids"], 8) for prompt in prompts]
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    with Client(server.grpc_address) as client, ThreadPoolExecutor() as pool:
        for _ in range(2):
            results = list(pool.map(lambda chat: client.chat(chat, params), chats))
            assert [result.outputs[0].token_ids for result in results] == expected
    assert [result.outputs[0].text for result in results] == [
        tokenizer.decode(ids, skip_special_tokens=True) for ids in expected
    ]
    assert all(result.num_cached_tokens >= 32 for result in results)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_server_on_random_weights_equals_transformers_under_pressure(cluster, tmp_path, device):
    """Chunks of 24 tokens and a pool too small for the crowd. It needs no download."""
    folder = write_checkpoint(tmp_path, "qwen3", head_dim=64)
    limits = {"max_num_batched_tokens": 24, "num_gpu_blocks_override": 12, "max_num_seqs": 8}
    server = cluster.serve(folder, device=device, dtype="float32", kernel_check="strict", **limits)
    prompts = [[7] * 16 + list(range(i, 3 * i + 2)) for i in range(8)]
    reference = reference_model(folder)
    expected = [greedy(reference, prompt, 100) for prompt in prompts]
    params = SamplingParams(temperature=0, max_tokens=100)
    with Client(server.ready().grpc_address) as client, ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda ids: client.generate(ids, params).outputs[0], prompts))
    assert [output.token_ids for output in outputs] == expected
    assert any(output.receipt.preemptions for output in outputs)

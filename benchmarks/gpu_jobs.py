"""One job of gpu_figures.py, which describes it on standard input.

Octavo's server, its `LLM` and vLLM are timed by the same function on the same lengths, prefill
included. vLLM's Python need not have Octavo, so each engine imports its own libraries.
"""

import asyncio
import json
import os
import random
import re
import statistics
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import aclosing
from itertools import pairwise
from pathlib import Path
from typing import Any

MAX_SEQS, MAX_BATCHED_TOKENS, LONG_PROMPT = 256, 8192, 32_000
ENOUGH_SECONDS, MAX_RUNS = 3.0, 3  # a workload is repeated until it reaches either
WARM_UP_TOKENS = 16
RUNNING_STREAMS = 8
BURST = 8  # calls that are timed together, to measure the card
ANSWERS_CHECKED = 4  # of each workload, spread over its requests
DTYPE = "bfloat16"

Texts = list[list[int]]  # token ids, for each request
Lengths = list[list[int]]  # tokens in and out, for each request
# Takes prompts, their output lengths and sampling settings; gives the tokens generated.
Generate = Callable[[Texts, list[int], dict[str, Any]], Texts]


class Job:
    def __init__(self, description: dict[str, Any]) -> None:
        self.given, self.started = description, time.perf_counter()
        self._last_run: list[tuple[list[int], list[int]]] = []  # prompts, with their answers

    def record(self, name: str, value: float) -> None:
        with Path(self.given["output"]).open("a") as file:
            print(json.dumps([self.given["shape"], self.given["label"], name, value]), file=file)

    def ready(self) -> None:
        self.record(self.given["start"], time.perf_counter() - self.started)

    def scaled(self, count: int) -> int:
        return int(-(-count // self.given["divisor"]))

    def prompt(self, length: int) -> list[int]:
        """New each time, so that no prefix cache helps."""
        return random.choices(range(10, self.given["vocab_size"]), k=length)

    def time_once(self, generate: Generate, lengths: Lengths, **sampling: Any) -> float:
        prompts, outputs = [self.prompt(n) for n, _ in lengths], [n for _, n in lengths]
        start = time.perf_counter()
        generated = generate(prompts, outputs, sampling)
        seconds = time.perf_counter() - start
        if (counts := list(map(len, generated))) != outputs:
            raise RuntimeError(f"the answers have {counts} tokens, and not {outputs}")
        self._last_run = list(zip(prompts, generated, strict=True))
        return seconds

    def time_workloads(self, generate: Generate, keep_answers: bool = False) -> None:
        for name, workload in self.given["workloads"].items():
            lengths, temperature = workload["lengths"], workload["temperature"]
            brief = [[n_in, min(n_out, WARM_UP_TOKENS)] for n_in, n_out in lengths]
            self.time_once(generate, brief, temperature=temperature)
            runs: list[float] = []
            while sum(runs) < ENOUGH_SECONDS and len(runs) < MAX_RUNS:
                runs.append(self.time_once(generate, lengths, temperature=temperature))
            if keep_answers:  # first, so that no figure escapes the check
                self._keep_answers(temperature)
            self.record(name, statistics.median(runs))

    def _keep_answers(self, temperature: float) -> None:
        with Path(self.given["answers"]).open("a") as file:
            for prompt, tokens in self._last_run[:: -(-len(self._last_run) // ANSWERS_CHECKED)]:
                print(json.dumps([prompt, tokens, temperature]), file=file)

    def worker_flags(self) -> dict[str, Any]:
        os.environ["TRITON_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = self.given["cache"]
        on_cpu = {"num_gpu_blocks_override": 1024} if self.given["device"] == "cpu" else {}
        flags = {
            "dtype": DTYPE,
            "kernel_check": "strict",  # or the figures might be those of slower kernels
            "device": self.given["device"],
            "load_format": "dummy",
            "max_num_seqs": self.scaled(MAX_SEQS),
            "max_num_batched_tokens": self.scaled(MAX_BATCHED_TOKENS),
            "max_model_len": self.scaled(LONG_PROMPT + 768),
        }
        return on_cpu | flags | dict(self.given["settings"])


def run_vllm(job: Job) -> None:
    import vllm

    limits = {"max_num_seqs": MAX_SEQS, "max_num_batched_tokens": MAX_BATCHED_TOKENS}
    flags = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 8192}
    if job.given["only_starts"]:  # beside others. Its compiled code does not depend on these.
        flags |= {"gpu_memory_utilization": 0.1, "kv_cache_memory_bytes": 2**31}
    llm = vllm.LLM(job.given["folder"], **(limits | flags | job.given["settings"]))
    job.ready()
    job.time_workloads(_offline(llm, vllm.SamplingParams, detokenize=False))


def run_llm(job: Job) -> None:
    import octavo

    with octavo.LLM(job.given["folder"], **job.worker_flags()) as llm:
        job.ready()
        generate = _offline(llm, octavo.SamplingParams)
        job.time_workloads(generate)
        job.record("mixed kernels", _share_in_kernels(job, generate))


def _offline(llm: Any, params_type: Any, **fixed: Any) -> Generate:
    def generate(prompts: Texts, outputs: list[int], sampling: dict[str, Any]) -> Texts:
        params = [params_type(max_tokens=n, ignore_eos=True, **sampling, **fixed) for n in outputs]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = llm.generate(inputs, params, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    return generate


def _share_in_kernels(job: Job, generate: Generate) -> float:
    """Short requests that end at all times put a few prompts into nearly every step.

    A step that is bound by launches leaves gaps between its kernels, which only a profile sees.
    The wall time is from a run of its own, because the profiler slows the host.
    """
    from torch.profiler import ProfilerActivity, profile

    lengths = [[48, 8 + index % 32] for index in range(job.scaled(3 * MAX_SEQS))]
    seconds = job.time_once(generate, lengths, temperature=0)
    on_gpu = job.given["device"] != "cpu"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        job.time_once(generate, lengths, temperature=0)
    clock = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    return float(sum(getattr(each, clock) for each in trace.key_averages())) / 1e6 / seconds


def run_services(job: Job) -> None:
    import uvloop

    from octavo import AsyncClient
    from octavo.supervisor.layout import ServerSettings
    from octavo.supervisor.server import local_server
    from octavo_core.settings.service import ServiceSettings
    from octavo_core.settings.worker import WorkerSettings

    service = ServiceSettings(port=0, grpc_port=0)
    settings = ServerSettings(WorkerSettings(**job.worker_flags()), service=service)
    with (
        local_server(job.given["folder"], settings) as server,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop,
    ):
        job.ready()
        if not job.given["workloads"]:
            return
        client, cache = AsyncClient(server.grpc_address), Path(job.given["cache"])
        compiled = len(list(cache.rglob("*.cubin")))

        def generate(prompts: Texts, outputs: list[int], sampling: dict[str, Any]) -> Texts:
            return loop.run(_generate_all(client, prompts, outputs, sampling))

        job.time_workloads(generate, keep_answers=True)
        if not job.given["only_workloads"]:
            _time_decoding(job, generate, server.http_url)
            loop.run(_watch_a_long_prefill(job, client))
        if compiled:  # none would mean that this is not where kernels go
            job.record("compiled", len(list(cache.rglob("*.cubin"))) - compiled)
        loop.run(client.close())


async def _generate_all(
    client: Any, prompts: Texts, outputs: list[int], sampling: dict[str, Any]
) -> Texts:
    from octavo import SamplingParams

    async def one(prompt: list[int], length: int) -> list[int]:
        stream = client.generate_stream(
            prompt, SamplingParams(max_tokens=length, ignore_eos=True, **sampling)
        )
        return [token async for delta in stream for token in delta.token_ids]

    return await asyncio.gather(*map(one, prompts, outputs))


def _time_decoding(job: Job, generate: Generate, url: str) -> None:
    """Prompts of a few tokens, so that nearly all of the time is decoding."""
    batch = [[4, job.scaled(192)]] * job.scaled(MAX_SEQS)
    cases: dict[str, tuple[Lengths, dict[str, Any]]] = {
        "greedy": (batch, {"temperature": 0}),
        "truncated": (batch, {"temperature": 0.8, "top_k": 50, "top_p": 0.9}),
    }
    for name, (lengths, sampling) in [*cases.items()] * 2:
        before = _device_seconds(url)
        job.record(name, seconds := job.time_once(generate, lengths, **sampling))
        job.record(f"{name} busy", (_device_seconds(url) - before) / seconds)
    before = _device_seconds(url)
    seconds = job.time_once(generate, job.given["workloads"]["W1"]["lengths"], temperature=0)
    job.record("W1 busy", (_device_seconds(url) - before) / seconds)


def _device_seconds(url: str) -> float:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/metrics") as response:
        text = response.read().decode()
    [total] = re.findall(r"^octavo:worker_step_seconds_sum\S* (\S+)$", text, re.MULTILINE)
    return float(total)


async def _watch_a_long_prefill(job: Job, client: Any) -> None:
    """It takes at least four steps, so no stream should be silent for half of it."""
    from octavo import SamplingParams

    endless = SamplingParams(max_tokens=job.scaled(LONG_PROMPT), ignore_eos=True, temperature=0)
    running = asyncio.Barrier(RUNNING_STREAMS + 1)

    async def listen(arrivals: list[float]) -> None:
        async with aclosing(client.generate_stream(job.prompt(16), endless)) as stream:
            await anext(stream)
            await running.wait()
            async for delta in stream:
                arrivals += [time.perf_counter()] * len(delta.token_ids)

    streams: list[list[float]] = [[] for _ in range(RUNNING_STREAMS)]
    prompt = job.prompt(job.scaled(LONG_PROMPT))
    async with asyncio.TaskGroup() as group:
        listeners = [group.create_task(listen(arrivals)) for arrivals in streams]
        await running.wait()
        start = time.perf_counter()
        await client.generate(prompt, SamplingParams(max_tokens=1))
        end = time.perf_counter()
        for listener in listeners:
            listener.cancel()
    during = [[start, *(t for t in arrivals if start < t < end), end] for arrivals in streams]
    job.record("fewest tokens", min(len(times) - 2 for times in during))
    silence = max(after - before for times in during for before, after in pairwise(times))
    job.record("silence", silence / (end - start))


def check_output(job: Job) -> None:
    import torch
    from gpu_output_check import Answer, dummy_reference, greedy_shortfall, sampling_bias

    lines = Path(job.given["answers"]).read_text().splitlines()
    answers = [Answer(*json.loads(line)) for line in lines]
    device, dtype = torch.device(job.given["device"]), getattr(torch, DTYPE)
    model = dummy_reference(job.given["folder"], device, dtype)
    job.record(
        "greedy shortfall", greedy_shortfall(model, [a for a in answers if not a.temperature])
    )
    if sampled := [answer for answer in answers if answer.temperature]:
        job.record("sampling bias", sampling_bias(model, sampled))


def measure_card(job: Job) -> None:
    """The best that a plain sum and PyTorch's largest products reach."""
    import torch

    device, side = torch.device(job.given["device"]), job.scaled(8192)

    def seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(5):
            start = time.perf_counter()
            for _ in range(BURST):
                work()
            torch.get_device_module(device).synchronize()
            times.append((time.perf_counter() - start) / BURST)
        return min(times)

    ballast = torch.zeros(16 * side * side, device=device)
    job.record("bandwidth", ballast.nbytes / seconds(ballast.sum))
    a, b = torch.randn(2, side, side, device=device, dtype=getattr(torch, DTYPE))
    job.record("rate", rate := 2 * side**3 / seconds(lambda: a @ b.T))
    if device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
        a8, b8, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), ballast[:1] + 1
        rate = (
            2 * side**3 / seconds(lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=a.dtype))
        )
    job.record("rate_in_fp8", rate)


ENGINES = {"Octavo": run_services, "LLM": run_llm, "vLLM": run_vllm, "transformers": check_output}
ENGINES |= {"card": measure_card}

if __name__ == "__main__":
    this = Job(json.load(sys.stdin))
    ENGINES[this.given["engine"]](this)

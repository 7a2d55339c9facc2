"""The real planner, runner and decoder over the Triton kernels, in the interpreter or on a GPU."""

from dataclasses import replace

import pytest

from gpu_worker.forward.cuda_graph import CudaGraphCapture
from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.startup.warmup import run_dummy_steps
from octavo_core.protocol.request import Sampling
from tests.support.backends import use_backends
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.driving import (
    Driver,
    assert_same_answers,
    forbid_eager_steps,
    load,
    poison,
    random_prompts,
)
from tests.support.image_journeys import Chats, checked
from tests.support.marks import triton_only
from tests.support.tape import TapeCapture
from tests.support.vision_checkpoints import write_vision_checkpoint

pytest.importorskip("triton")

from gpu_worker.kernels.gpu.ops import TritonOps
from tests.support.triton_modes import recording

SETTINGS = {
    "max_num_seqs": 3,
    "max_num_batched_tokens": 8,
    "max_model_len": 24,
    "num_gpu_blocks_override": 16,
    "spec_method": "ngram",
    "spec_tokens": 2,
}


@triton_only
@pytest.mark.parametrize(
    "family",
    [
        "qwen3_moe",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_next", "deepseek_v3")),
    ],
)
def test_gives_the_cpus_tokens_and_compiles_nothing_after_warm_up(
    backend, tmp_path, monkeypatch, family
):
    # Head norms, one layer of experts and one dense layer: every kernel takes part.
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "num_experts": 3, "num_key_value_heads": 1}
    if family == "qwen3_next":
        kinds = ["linear_attention", "full_attention"]
        sizes |= {"layer_types": kinds, "mlp_only_layers": [1], "linear_num_value_heads": 2}
    if family == "deepseek_v3":
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 8}
    folder = write_checkpoint(tmp_path, family, head_dim=16, **sizes)
    greedy = Sampling(max_tokens=4, logprobs=2)
    samplings = [
        replace(greedy, logit_bias={5: 50.0}),  # repeats itself, so drafts are accepted
        replace(greedy, temperature=0.9, top_k=20, top_p=0.9, seed=3),
    ]
    prompts = [[5, 5, 5, 5], [9, 8, 7, 6, 5, 4, 3, 2, 1, 9, 8]]
    expected = Driver(load(folder, **SETTINGS)).generate(prompts, samplings)

    use_backends(monkeypatch, backend.ops)
    runner = load(folder, device=backend.device, enforce_eager=True, **SETTINGS)
    with recording(run=True) as variants:
        run_dummy_steps(runner)
        warm = set(variants)
        poison(runner.model_forward)
        answers = Driver(runner, drafts=[2]).generate(prompts, samplings)
        runner.capture(CudaGraphCapture() if backend.name == "cuda" else TapeCapture())
        forbid_eager_steps(runner)
        poison(runner.model_forward)
        replayed = Driver(runner, drafts=[2]).generate(prompts, samplings)

    assert_same_answers(answers, expected)
    assert_same_answers(replayed, expected)
    assert answers[0].accepted > 0
    assert set(variants) == warm
    launched = {key[0].replace("_latent", "_paged") for key in warm}
    wanted = {"_paged_prefill", "_paged_decode", "_fused_moe", "_matvec", "_sampling_cutoff"}
    assert wanted <= launched


@pytest.mark.slow
@triton_only
def test_gemma_4_with_every_option_gives_the_cpus_tokens(backend, tmp_path, monkeypatch):
    layers = {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "sliding_window": 4}
    kinds = ["sliding_attention", "full_attention", "full_attention"]
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    own = FAMILIES["gemma4"] | layers | sizes | {"hidden_size_per_layer_input": 13}
    folder = write_checkpoint(tmp_path, "gemma4_text", **own | {"layer_types": kinds})
    prompts, sampling = [[9, 8, 7, 6, 5, 4, 3]], Sampling(max_tokens=2, logprobs=2)
    expected = Driver(load(folder)).generate(prompts, sampling)
    use_backends(monkeypatch, backend.ops)
    runner = load(folder, device=backend.device, enforce_eager=True)
    poison(runner.model_forward)
    assert_same_answers(Driver(runner).generate(prompts, sampling), expected)


class UnlaunchedOps(TritonOps):
    """For launches that are only recorded, and so leave their results unwritten."""

    def apply_writes(self, *args):
        super().apply_writes(*args)
        TorchOps().apply_writes(*args)

    def build_batch(self, *args):
        super().build_batch(*args)
        TorchOps().build_batch(*args)

    def choose(self, logits, *args):
        super().choose(logits, *args)
        TorchOps().choose(logits.zero_(), *args)


@pytest.mark.parametrize("draft_context", [256, 32])
def test_warm_up_also_compiles_the_kernels_of_a_draft_model(
    tiny_folder, tmp_path, monkeypatch, draft_context
):
    """Its sizes are its own, and one row alone takes other kernels than many do."""
    sizes = {"hidden_size": 48, "num_hidden_layers": 1, "max_position_embeddings": draft_context}
    ops = UnlaunchedOps(processors=1)
    use_backends(monkeypatch, ops)
    draft = str(write_checkpoint(tmp_path, **sizes))
    runner = load(tiny_folder, spec_model=draft, max_num_batched_tokens=128)
    with recording() as variants:
        run_dummy_steps(runner)
        warm = set(variants)
        for lengths in ([9], [1, 20, 5]):
            driver = Driver(runner, drafts=[3])
            answers = driver.generate(random_prompts(lengths), Sampling(max_tokens=8))
            assert all(answer.drafted for answer in answers)
    assert set(variants) == warm


@pytest.mark.slow
@triton_only
@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_images_give_transformers_tokens_and_compile_nothing_after_warm_up(
    backend, tmp_path, monkeypatch, kind
):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    if kind == "gemma3":
        sizes["layer_types"] = ["sliding_attention", "full_attention"]
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)  # in a tower's convolution
    chats = Chats(write_vision_checkpoint(tmp_path, kind, **sizes))
    use_backends(monkeypatch, backend.ops)
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 20, "max_model_len": 64}
    runner = load(tmp_path, device=backend.device, enforce_eager=True, **limits)
    with recording(run=True) as variants:
        run_dummy_steps(runner)
        warm = set(variants)
        poison(runner.model_forward)
        checked(Driver(runner), chats.one)
    assert set(variants) == warm

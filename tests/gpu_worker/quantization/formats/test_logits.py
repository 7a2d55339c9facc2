"""A quantised checkpoint gives the logits of the weights that its own library reads from it."""

from functools import cache, partial

import pytest
import torch

from octavo import LLM, SamplingParams
from tests.support import quantizers
from tests.support.checkpoints import FAMILIES, reference_model, write_checkpoint
from tests.support.published import quantized as published
from tests.support.quantizers import (
    LEFT_AS_FLOATS,
    SIZES,
    assert_loads_exactly,
    compressed_tensors,
    scheme,
)

MOE = {"moe_intermediate_size": 96}
GROUPS = {"group_size": 32}
BY_OUTPUT = {"strategy": "channel", "group_size": None, "symmetric": False}
BLOCKS = {"weight_block_size": [32, 32]}


def compress(*groups, **options):
    return lambda source, folder: compressed_tensors(source, folder, *groups, **options)


def fp8(config, scale_dtype=None):
    return partial(quantizers.fine_grained_fp8, config=config, scale_dtype=scale_dtype)


def shuffled(layout, bits=4):
    return partial(quantizers.in_activation_order, layout=layout, bits=bits)


def as_published(config):
    return compress(*config["config_groups"].values(), ignore=[*config["ignore"], *LEFT_AS_FLOATS])


AWQ = partial(quantizers.awq, config=published.QWEN3_AWQ | GROUPS)
QUICK = {
    "AWQ": ("qwen2", AWQ),
    "GPTQ": ("qwen2", shuffled("gptq")),
    "several groups and floats": (
        "llama",
        compress(
            scheme("W4A16_ASYM", **GROUPS),
            scheme("FP8", ["re:.*[qk]_proj"]),
            scheme("W8A8", ["model.layers.1.self_attn.q_proj"]),
            scheme("NVFP4", ["re:.*(gate|up)_proj"]),
            scheme("W8A16", ["lm_head"], **GROUPS),
            ignore=["model.layers.0.self_attn.k_proj", r"re:.*1\.mlp\.down"],
        ),
    ),
    "gpt-oss": ("gpt_oss", partial(quantizers.gpt_oss_mxfp4, config=published.GPT_OSS)),
    "DeepSeek V3": ("deepseek_v3", fp8(published.DEEPSEEK_V3)),
}
PRESETS = {
    "FP8": {},
    "FP8_DYNAMIC": {},
    "FP8_BLOCK": {"block_structure": [64, 32]},
    "MXFP8": {},
    "W8A8": {},
    "W8A16": {"strategy": "group", "symmetric": False, **GROUPS},
    "W4A16": GROUPS,
    "W4A16_ASYM": GROUPS,
    "W4A8": GROUPS,
    "MXFP4A16": {},
    "NVFP4": {},
}
INT8 = scheme("W8A8")
SLOW = {
    f"{name} with experts": ("qwen3_moe", compress(scheme(name, **own)))
    for name, own in PRESETS.items()
}
SLOW |= {f"int8 in {family}": (family, compress(INT8)) for family in FAMILIES}
SLOW |= {
    "int4 by output": (
        "llama",
        compress(scheme("W4A16_ASYM", **BY_OUTPUT)),
    ),
    "int8 with zero points": ("llama", compress(scheme("W8A8", symmetric=False))),
    "float16 scales": ("llama", compress(scheme("W4A16", **GROUPS), dtype=torch.float16)),
    "routers too": ("qwen2_moe", compress(scheme("W8A16", **BY_OUTPUT), ignore=["lm_head"])),
    "fused matrices": ("phi3", compress(scheme("W4A16_ASYM", **GROUPS))),
    "a tied embedding": ("qwen2", compress(scheme("W4A16", ["Linear", "Embedding"], **GROUPS))),
    "DeepSeek V3.1": ("deepseek_v3", fp8(published.DEEPSEEK_V3_1, torch.float32)),
    "scales as exponents": ("llama", fp8(published.DEEPSEEK_V3_1 | BLOCKS)),
    "MiniMax M2": ("minimax_m2", fp8(published.MINIMAX_M2 | BLOCKS)),
    "Ministral 3": ("mistral3", fp8(published.MINISTRAL_3, torch.bfloat16)),
    "Qwen3.6": ("qwen3_5_moe", fp8(published.QWEN3_6_FP8 | BLOCKS, torch.bfloat16)),
    "stacked experts": ("gemma4", fp8(published.DEEPSEEK_V3 | BLOCKS)),
    "stacked, by tensor": ("gemma4", fp8(published.MINISTRAL_3)),
    "stacked and transposed": ("qwen3_vl_moe", fp8(published.DEEPSEEK_V3 | BLOCKS)),
    "AWQ with experts": ("mixtral", AWQ),
    "AWQ with fused matrices": ("phi3", AWQ),
    "GPTQ v2 with experts": ("mixtral", shuffled("gptq_v2")),
    "GPTQ in 8 bits": ("phi3", shuffled("gptq", bits=8)),
    "compressed-tensors in activation order": ("llama", shuffled("compressed-tensors")),
    "Kimi K2.6": ("kimi_k25", as_published(published.KIMI_K2_6)),
    "Gemma 4 by Red Hat": ("gemma4", as_published(published.REDHAT_GEMMA_4_FP8)),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def write(family):
        own = FAMILIES[family]
        sizes = SIZES | {key: MOE[key] for key in own.keys() & MOE.keys()}
        if own.keys() & {"layer_types", "mlp_layer_types", "mlp_only_layers", "n_routed_experts"}:
            del sizes["num_hidden_layers"]
        return write_checkpoint(tmp_path_factory.mktemp(family), family, **sizes)

    return write


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW)])
def test_logits_are_those_of_the_dequantised_model(source, tmp_path, name):
    family, quantise = (QUICK | SLOW)[name]
    pair = quantise(source(family), tmp_path)
    assert_loads_exactly(pair)
    if not name.startswith("int8 in"):
        assert_loads_exactly(pair, ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_an_engine_serves_it_on_its_fastest_kernels_and_with_random_weights(source, tmp_path, name):
    """Those kernels may round activations to 8 bits. The start-up check runs too."""
    family, quantise = QUICK[name]
    pair, prompt = quantise(source(family), tmp_path), list(range(3, 43))
    params = SamplingParams(max_tokens=2, prompt_logprobs=0)

    def logprobs(**settings):
        with LLM(str(pair.quantised), device="cpu", num_gpu_blocks_override=32, **settings) as llm:
            [result] = llm.generate([prompt], params)
        found = zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
        return torch.tensor([each[token].logprob for token, each in found])

    logits = reference_model(pair.dequantised)(torch.tensor([prompt])).logits[0].detach()
    expected = logits.log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
    assert (logprobs() - expected).abs().median() < 0.1 * expected.std()
    assert logprobs(load_format="dummy", kernel_check="off").isfinite().all()
